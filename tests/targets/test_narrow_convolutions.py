"""ONNX Runtime's rewrite of convolutions with few channels or filters."""

import numpy as np
import pytest
import torch
from torch import nn

import qpipe
from qpipe.hardware.runtimes import convert_to_arrays, open_session
from qpipe.targets.onnxruntime import channels_last
from tests.helpers import create_chain, read_initializers


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize(
    ("filter_count", "kernel_size", "stride", "padding", "expected_shape"),
    [
        pytest.param(8, 3, 2, 1, (16, 12, 3, 2), id="strided"),
        pytest.param(16, 6, 2, 2, (32, 12, 6, 3), id="large kernel"),
        pytest.param(4, 1, 1, 0, (16, 12, 1, 1), id="pointwise"),
        pytest.param(8, 3, 1, 1, (32, 12, 3, 3), id="unstrided"),
        pytest.param(8, 4, 4, 0, (16, 24, 4, 1), id="patches"),
        pytest.param(8, (1, 5), (1, 2), (0, 2), (16, 12, 1, 3), id="one row"),
        pytest.param(8, 3, 2, 0, (8, 4, 3, 3), id="padding channel"),
    ],
)
def test_widening_changes_no_bit(filter_count, kernel_size, stride, padding, expected_shape, per_channel, monkeypatch):
    stem = nn.Conv2d(3, filter_count, kernel_size, stride, padding)
    module = create_chain(stem, nn.ReLU(), nn.Conv2d(filter_count, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 2, 1))
    inputs = torch.randn(3, 3, 12, 32)
    model = qpipe.quantize(qpipe.capture(module, inputs), [inputs], per_channel=per_channel, max_damage=None)
    qpipe.export(model, "widened.onnx", float_where_slower=False)
    monkeypatch.setattr(channels_last, "widen_convolution", lambda *args: None)
    qpipe.export(model, "plain.onnx", float_where_slower=False)

    assert expected_shape in [array.shape for array in read_initializers("widened.onnx")]
    arrays = convert_to_arrays([inputs])
    session = open_session("onnxruntime", "widened.onnx")
    assert [kernel.operator for kernel in session.profile(arrays)].count("QLinearConv") == 2
    assert np.array_equal(session.run(arrays), open_session("onnxruntime", "plain.onnx").run(arrays))
