"""Running statistics of activations, in constant memory."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from qpipe.ir.kernels.fake_quantize import get_memory_order

_BIN_COUNT = 4096  # at least four bins for each 8-bit code, however the range has doubled
_SAMPLE_SIZE = 2**16  # values counted from one tensor, which bounds the time; its extremes are always exact
_INITIAL_BOUND = 2.0**-20
_MIN_RELATIVE_VARIANCE = 1e-5  # of the mean square; below it, the rounding of the float32 sums dominates


class Histogram:
    """Counts over [-bound, bound], where the bound is a power of two that doubles as needed.

    Attributes:
        low: The smallest value added.
        high: The largest value added.
        is_finite: False once a tensor with NaN or infinity was added, which is not counted.
    """

    def __init__(self) -> None:
        self.counts = torch.zeros(_BIN_COUNT, dtype=torch.float64)
        self.bound = _INITIAL_BOUND
        self.low = math.inf
        self.high = -math.inf
        self.is_finite = True

    def add(self, values: Tensor) -> None:
        """Count the elements of `values`, or an even sample of them if there are many."""
        flat_values = values.permute(get_memory_order(values)).reshape(-1)
        if not len(flat_values):
            return
        low, high = (extreme.item() for extreme in flat_values.aminmax())
        if not math.isfinite(high - low):
            self.is_finite = False
            return
        self._extend_range(low, high)
        stride = _find_coprime_stride(len(flat_values) // _SAMPLE_SIZE, values.shape)
        sample = flat_values[::stride].float()
        bins_per_unit = _BIN_COUNT / 2 / self.bound
        bin_indices = (sample * bins_per_unit + _BIN_COUNT / 2).long().clamp_(0, _BIN_COUNT - 1)
        counts = torch.bincount(bin_indices, minlength=_BIN_COUNT).cpu()
        counts[_BIN_COUNT // 2] -= int((sample == 0).sum())  # every grid represents zero exactly
        self.counts += counts * stride

    def get_occupied_bins(self) -> tuple[Tensor, Tensor]:
        """Return the centres and counts of the bins that are not empty, preceded by `low` and followed by `high`."""
        bin_width = 2 * self.bound / _BIN_COUNT
        centres = (torch.arange(_BIN_COUNT) + 0.5 - _BIN_COUNT / 2) * bin_width
        is_occupied = self.counts > 0
        one = torch.ones(1)
        values = torch.cat([one * self.low, centres[is_occupied].clamp(self.low, self.high), one * self.high])
        counts = torch.cat([one, self.counts[is_occupied].float(), one])
        return values, counts

    def _extend_range(self, low: float, high: float) -> None:
        self.low = min(self.low, low)
        self.high = max(self.high, high)
        while self.bound < max(-self.low, self.high):
            merged_counts = self.counts.view(-1, 2).sum(1)
            self.counts = functional.pad(merged_counts, (_BIN_COUNT // 4, _BIN_COUNT // 4))
            self.bound *= 2


class Moments:
    """Each channel's mean and standard deviation.

    Attributes:
        count: The number of values added to each channel.
    """

    def __init__(self) -> None:
        self.count = 0
        self._sums = torch.zeros((), dtype=torch.float64)  # becomes [2, channels]: of the values and of their squares

    def add(self, values: Tensor, axis: int) -> Moments:
        """Add `values`, whose channels lie on `axis`, and return this object."""
        rows = values.movedim(axis, -1).reshape(-1, values.shape[axis])
        self.count += len(rows)
        self._sums = self._sums + torch.stack([rows.sum(0), rows.square().sum(0)]).double()
        return self

    @property
    def mean(self) -> Tensor:
        return (self._sums[0] / self.count).float()

    @property
    def standard_deviation(self) -> Tensor:
        """The standard deviation."""
        mean, mean_square = self._sums / self.count
        variance = (mean_square - mean**2).maximum(_MIN_RELATIVE_VARIANCE * mean_square)
        return variance.sqrt().float()


def _find_coprime_stride(min_stride: int, shape: torch.Size) -> int:
    """Return 1, or the first prime from `min_stride` that divides no size, so that it visits every channel."""
    stride = max(min_stride, 1)
    while stride > 1:
        is_prime = all(stride % divisor for divisor in range(2, stride))
        if is_prime and all(size % stride for size in shape):
            break
        stride += 1
    return stride
