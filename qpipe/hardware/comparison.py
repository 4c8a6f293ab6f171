"""Estimates latencies and their ratios, with 95% intervals, from interleaved turns.

Two kinds of noise are handled apart. Contention for a CPU slows long runs far more than short ones, so it biases a
ratio: the timing loop bounds it, and disturbed turns are discarded. A host whose speed changes in bursts of seconds
makes neighbouring turns correlated. Bursts can be faster or slower than the usual state, so the estimate is the median.
Its interval comes from a bootstrap over blocks of consecutive turns (Carlstein 1986,
"The Use of Subseries Values for Estimating the Variance of a General Statistic from a Stationary Sequence").
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from qpipe.hardware.timing_loop import Turn

# Without undisturbed turns, this quantile gives the bounds. A lower one is tighter, but rests on fewer turns.
_BOUND_QUANTILE = 0.25
# A turn is discarded if contention may explain more than this fraction of it. Less would discard turns on idle hosts.
_MAX_DISTURBANCE = 0.03
_MIN_CLEAN_TURN_COUNT = 5
# Fewer blocks are longer, and so span longer bursts, but they widen the t quantile.
_BLOCK_COUNT = 8
_RESAMPLE_COUNT = 200
# Intervals of this relative half-width keep ten measurements within 5% of one another.
_MAX_HALF_WIDTH = 0.02
# Loading a file again changes its memory layout and its speed slightly, which no number of turns can show.
_MIN_HALF_WIDTH = 0.005
# The threads' delays can add up to more than the wall time. A lower bound is then this fraction of the observed time.
_MIN_BOUND_FRACTION = 0.05


class Interval(NamedTuple):
    """An estimate with its 95% confidence interval."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class _Series:
    """The usable turns of one file."""

    latencies_ms: NDArray[np.float64]  # in the order of time
    bounds: Interval  # the latency, with the range that contention leaves open
    is_reliable: bool


class LatencyComparison:
    """The latencies of several files that were timed together.

    Attributes:
        latencies_ms: The estimated milliseconds of one run of each file.
    """

    def __init__(self, rounds: Sequence[Sequence[Turn]]) -> None:
        self._series = [_select_turns(turns) for turns in zip(*rounds, strict=True)]
        self.latencies_ms = [series.bounds.estimate for series in self._series]

    @property
    def converged(self) -> bool:
        """Whether each file had enough undisturbed turns, and each ratio to the first has a narrow interval."""
        if not all(series.is_reliable for series in self._series):
            return False
        speedups = [self.get_speedup(index, 0) for index in range(1, len(self._series))]
        intervals = speedups or [self.get_latency(0)]
        return all(interval.high <= interval.estimate * (1 + _MAX_HALF_WIDTH) for interval in intervals)

    def get_latency(self, index: int) -> Interval:
        """Return the milliseconds of one run of the file at `index`."""
        series = self._series[index]
        return _add_sampling_error(series.bounds, [series])

    def get_speedup(self, index: int, baseline_index: int) -> Interval:
        """Return the latency of the file at `baseline_index` divided by that of the file at `index`."""
        candidate = self._series[index]
        baseline = self._series[baseline_index]
        if candidate is baseline:
            return Interval(1.0, 1.0, 1.0)
        bounds = Interval(
            baseline.bounds.estimate / candidate.bounds.estimate,
            baseline.bounds.low / candidate.bounds.high,
            baseline.bounds.high / candidate.bounds.low,
        )
        return _add_sampling_error(bounds, [baseline, candidate])


def _select_turns(turns: Sequence[Turn]) -> _Series:
    """Return the undisturbed turns if there are enough, or else all turns with the bounds that they allow."""
    latencies = np.array([turn.latency_ms for turn in turns])
    disturbances = np.array([turn.disturbance_ms for turn in turns])
    clean_latencies = latencies[disturbances <= _MAX_DISTURBANCE * latencies]
    if len(clean_latencies) >= min(_MIN_CLEAN_TURN_COUNT, len(turns)):
        latency = float(np.median(clean_latencies))
        is_reliable = len(clean_latencies) >= _MIN_CLEAN_TURN_COUNT
        return _Series(clean_latencies, Interval(latency, latency, latency), is_reliable)

    high = float(np.quantile(latencies, _BOUND_QUANTILE))
    low = max(float(np.quantile(latencies - disturbances, _BOUND_QUANTILE)), _MIN_BOUND_FRACTION * high)
    estimate = float(np.median(clean_latencies)) if len(clean_latencies) else (low + high) / 2
    return _Series(latencies, Interval(estimate, min(low, estimate), max(high, estimate)), is_reliable=False)


def _add_sampling_error(bounds: Interval, terms: Sequence[_Series]) -> Interval:
    """Widen `bounds` by the sampling error of one latency, or of the ratio of two."""
    block_count = min(_BLOCK_COUNT, *(len(series.latencies_ms) for series in terms))
    if block_count < 2:
        return Interval(bounds.estimate, bounds.low * _MIN_BOUND_FRACTION, bounds.high / _MIN_BOUND_FRACTION)
    # Both terms of a ratio draw the same blocks, so a slowdown that they share cancels.
    draws = np.random.default_rng(0).integers(block_count, size=(_RESAMPLE_COUNT, block_count))
    log_latencies = [_resample_log_latency(series.latencies_ms, draws) for series in terms]
    log_values = log_latencies[0] - sum(log_latencies[1:])
    standard_error = float(np.std(log_values)) * math.sqrt(block_count / (block_count - 1))
    half_width = max(float(stdtrit(block_count - 1, 0.975)) * standard_error, _MIN_HALF_WIDTH)
    factor = math.exp(half_width)
    return Interval(bounds.estimate, bounds.low / factor, bounds.high * factor)


def _resample_log_latency(latencies_ms: NDArray[np.float64], draws: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the logarithm of the estimate for each row of block indices in `draws`."""
    blocks = np.array_split(latencies_ms, draws.shape[1])
    resamples = (np.concatenate([blocks[index] for index in row]) for row in draws)
    return np.log([np.median(resample) for resample in resamples])
