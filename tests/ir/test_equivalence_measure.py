import pytest
import torch

from qpipe.ir.equivalence import create_output_measure
from qpipe.ir.signature import ModelSignature


@pytest.mark.parametrize(("second_role", "ignores_order"), [("candidates", True), ("unused", False)])
def test_selected_rows_are_judged_by_their_candidates(second_role, ignores_order):
    outputs = [{"name": "rows", "role": "selected_boxes"}, {"name": "dense", "role": second_role}]
    measure = create_output_measure(
        ModelSignature(inputs=(), outputs=outputs, arguments={}, positional=(), results=None)
    )
    rows = torch.rand(1, 5, 6)
    candidates = torch.rand(1, 6, 20)
    assert (measure([rows, candidates], [rows.flip(1), candidates]) == 0) == ignores_order
    assert measure([rows, candidates], [rows, 2 * candidates]) == pytest.approx(1)
