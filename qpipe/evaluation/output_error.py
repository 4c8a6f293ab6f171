"""The error of a model's outputs against its baseline's, over a whole dataset. It needs no labels."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qpipe.ir.signature import ModelSignature
from qpipe.tasks.loading import Batch
from qpipe.tasks.registry import get_comparable_outputs, get_task, map_outputs_by_role
from qpipe.tasks.user_batches import count_rows

# Smaller groups reveal fewer bad examples, but an output that happens to be near 0 then has a huge relative error.
_ROWS_PER_GROUP = 8
_MIN_SQUARED_NORM = 1e-60


class OutputError:
    """Accumulates the error batch by batch. The result does not depend on how the examples are batched."""

    def __init__(self, signature: ModelSignature, baseline_signature: ModelSignature) -> None:
        self._signature = signature
        self._baseline_signature = baseline_signature
        self._is_comparable = True
        self._squared_norms: list[NDArray[np.float64]] = []  # [outputs, difference or baseline, rows] for each batch
        self._unmatched_count = 0
        self._prediction_count = 0

    def add_batch(
        self, outputs: Sequence[Tensor], batch: Batch, baseline_outputs: Sequence[Tensor], baseline_batch: Batch
    ) -> None:
        """Add both models' flat outputs for the same examples."""
        if self._signature.suppression or self._baseline_signature.suppression:
            self._count_unmatched_predictions(outputs, baseline_outputs, len(batch.samples))
            return
        actual = [select_rows(tensor, batch) for tensor in get_comparable_outputs(self._signature, outputs)]
        expected = [
            select_rows(tensor, baseline_batch)
            for tensor in get_comparable_outputs(self._baseline_signature, baseline_outputs)
        ]
        if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
            self._is_comparable = False
            return
        row_count = len(batch.samples)
        self._squared_norms.append(
            np.stack([_compute_squared_norms(*pair, row_count) for pair in zip(actual, expected, strict=True)])
        )

    def compute_error(self) -> float:
        """Return the largest relative error of any output, or the fraction of final predictions that differ.

        It is infinite if the two models' outputs differ in shape.
        """
        if not self._is_comparable:
            return math.inf
        if not self._squared_norms:
            return self._unmatched_count / max(1, self._prediction_count)
        squared_norms = np.concatenate(self._squared_norms, axis=2)
        return float(np.max([_compute_relative_error(*output_norms) for output_norms in squared_norms]))

    def _count_unmatched_predictions(
        self, outputs: Sequence[Tensor], baseline_outputs: Sequence[Tensor], image_count: int
    ) -> None:
        counts = get_task(self._baseline_signature).count_unmatched_predictions(
            map_outputs_by_role(self._baseline_signature, baseline_outputs),
            get_task(self._signature),
            map_outputs_by_role(self._signature, outputs),
            image_count,
        )
        for unmatched_count, prediction_count in counts:
            self._unmatched_count += unmatched_count
            self._prediction_count += prediction_count


def select_rows(output: Tensor, batch: Batch) -> Tensor:
    """Return the rows of `output` that are not padding. An output without a batch axis becomes a single row."""
    if output.shape[:1] == (count_rows(batch.inputs),):
        return output[: len(batch.samples)]
    return output[None]


def _compute_squared_norms(actual: Tensor, expected: Tensor, row_count: int) -> NDArray[np.float64]:
    """Return the squared norms of the difference and of `expected`, [2, row_count]."""
    expected_rows = expected.double().reshape(len(expected), expected[0].numel())
    difference_rows = actual.double().reshape_as(expected_rows) - expected_rows
    norms = torch.stack([torch.linalg.vector_norm(rows, dim=1) for rows in (difference_rows, expected_rows)])
    # A single row that stands for the whole batch is spread over its examples.
    return (norms.square().expand(2, row_count) * len(expected_rows) / row_count).numpy()


def _compute_relative_error(squared_differences: NDArray[np.float64], squared_norms: NDArray[np.float64]) -> float:
    """Return the larger of the relative L2 error of all rows together, and its root mean square over groups of rows.

    The first alone would hide examples with small outputs, and the second alone those with large ones.
    """
    if not np.isfinite([squared_differences, squared_norms]).all():
        return math.nan
    total_ratio = squared_differences.sum() / max(squared_norms.sum(), _MIN_SQUARED_NORM)
    row_count = len(squared_norms)
    group_count = max(1, row_count // _ROWS_PER_GROUP)
    groups = np.arange(row_count) * group_count // row_count
    group_norms = np.bincount(groups, squared_norms).clip(_MIN_SQUARED_NORM)
    group_ratios = (np.bincount(groups, squared_differences) / group_norms).clip(max=1)
    return math.sqrt(max(total_ratio, np.average(group_ratios, weights=np.bincount(groups))))
