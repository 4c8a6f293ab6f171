"""Chooses an activation's range from its histogram.

For minmax, percentile and entropy, see Wu et al., "Integer Quantization for Deep Learning Inference", 2020. For mse,
see Nagel et al., "A White Paper on Neural Network Quantization", 2021.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qpipe.ir.quantizers import GridKind
from qpipe.quantization.observers import Histogram
from qpipe.quantization.settings import Method

# Clipping error counts this many times as much as rounding error. Large values are rare but decisive, as a
# detector's objects are, so a higher weight keeps them at the cost of a coarser scale for the rest.
_CLIPPING_WEIGHT = 4.0
# Outputs of the next activation that differ by less than this fraction of its range, an eighth of a step, are equal.
_SATURATION_TOLERANCE = 1 / 2048
# The candidates shrink each end of the range to 1/16, in steps of 6%.
_MAX_SHRINK_EXPONENT = 4
_CANDIDATE_COUNT = 49
# The entropy method must keep this fraction of the values, since a nearly empty range matches its few bins perfectly.
_MIN_UNCLIPPED_FRACTION = 0.99


@dataclass
class RangeSearch:
    """The settings of one search.

    Attributes:
        next_activation: The function that is applied to the quantized value, if that is its only use.
    """

    method: Method
    percentile: float
    bits: int
    kind: GridKind
    next_activation: Callable[[Tensor], Tensor] | None = None

    def choose_range(self, histogram: Histogram) -> tuple[float, float]:
        """Return the lowest and the highest value to represent."""
        values, counts = histogram.get_occupied_bins()
        values = self._clamp_to_unsaturated(values)
        low = min(float(values[0]), 0.0)
        high = max(float(values[-1]), 0.0)
        if self.method == "minmax" or low == high:
            return low, high
        if self.method == "percentile":
            return self._find_percentiles(values, counts)

        compute_cost = self._compute_squared_error if self.method == "mse" else self._compute_divergence
        factors = 2 ** -torch.linspace(0, _MAX_SHRINK_EXPONENT, _CANDIDATE_COUNT)[:, None]
        lows = factors * low
        highs = factors * high
        # A symmetric range shrinks at both ends at once. Otherwise the high end is searched first, then the low end.
        initial_lows = lows if self.kind == "symmetric" else lows[:1]
        high_index = int(compute_cost(values, counts, initial_lows, highs).argmin())
        low_index = high_index
        if self.kind == "asymmetric" and low < 0:
            best_high = highs[high_index : high_index + 1]
            low_index = int(compute_cost(values, counts, lows, best_high).argmin())
        return float(lows[low_index]), float(highs[high_index])

    def _find_percentiles(self, values: Tensor, counts: Tensor) -> tuple[float, float]:
        cumulative_fractions = counts.double().cumsum(0) / counts.sum()
        quantiles = cumulative_fractions.new_tensor([1 - self.percentile / 100, self.percentile / 100])
        indices = torch.searchsorted(cumulative_fractions, quantiles).clamp_max(len(values) - 1)
        low, high = values[indices].tolist()
        return low, high

    def _clamp_to_unsaturated(self, values: Tensor) -> Tensor:
        """Return the sorted `values`, clamped to the interval in which the next activation still varies."""
        if self.next_activation is None:
            return values
        outputs = self.next_activation(values)
        tolerance = (outputs.max() - outputs.min()) * _SATURATION_TOLERANCE
        differs_from_first = (outputs - outputs[0]).abs() > tolerance
        differs_from_last = (outputs - outputs[-1]).abs() > tolerance
        if not (differs_from_first.any() and differs_from_last.any()):
            return values
        low_index = max(int(differs_from_first.nonzero()[0]) - 1, 0)
        high_index = min(int(differs_from_last.nonzero()[-1]) + 1, len(values) - 1)
        return values.clamp(values[low_index], values[high_index])

    def _compute_grids(self, lows: Tensor, highs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the bounds and the scale of each candidate, as columns."""
        lows, highs = torch.broadcast_tensors(lows, highs)
        if self.kind == "symmetric":
            highs = highs.maximum(-lows)
            lows = -highs
        scales = (highs - lows) / (2**self.bits - 1)
        return lows, highs, scales

    def _compute_squared_error(self, values: Tensor, counts: Tensor, lows: Tensor, highs: Tensor) -> Tensor:
        """Return each candidate's clipping error plus rounding noise, after the next activation."""
        lows, highs, scales = self._compute_grids(lows, highs)
        activation = self.next_activation or (lambda x: x)
        clipping_error = (activation(values.clamp(lows, highs)) - activation(values)).square()
        output_step = activation(values + scales / 2) - activation(values - scales / 2)
        rounding_error = output_step.square() / 12  # the variance of a uniform distribution
        return (_CLIPPING_WEIGHT * clipping_error + rounding_error) @ counts

    def _compute_divergence(self, values: Tensor, counts: Tensor, lows: Tensor, highs: Tensor) -> Tensor:
        """Return each candidate's KL divergence between the clipped histogram and one that is uniform in each code."""
        lows, highs, scales = self._compute_grids(lows, highs)
        is_inside = (values >= lows) & (values <= highs)
        inside_counts = counts * is_inside
        codes = ((values.clamp(lows, highs) - lows) / scales).round().long()

        def sum_by_code(bin_values: Tensor) -> Tensor:
            sums = counts.new_zeros(len(codes), 2**self.bits + 1).scatter_add(1, codes, bin_values)
            return sums.gather(1, codes)

        mean_code_counts = sum_by_code(inside_counts) / sum_by_code(is_inside.float()).clamp_min(1)
        quantized = (mean_code_counts * is_inside).clamp_min(1e-6)

        # Clipping moves each outlier into the nearest bin that is inside.
        first_inside = is_inside.int().argmax(1, keepdim=True)
        last_inside = is_inside.cumsum(1).argmax(1, keepdim=True)
        nearest_bins = torch.arange(len(values)).expand_as(codes).clamp(first_inside, last_inside)
        clipped = torch.zeros_like(quantized).scatter_add(1, nearest_bins, counts.expand_as(quantized)) / counts.sum()

        divergence = torch.xlogy(clipped, clipped * quantized.sum(1, keepdim=True) / quantized).sum(1)
        clips_too_much = inside_counts.sum(1) < _MIN_UNCLIPPED_FRACTION * counts.sum()
        return divergence.masked_fill(clips_too_much, math.inf)
