"""Meets a latency budget by removing what has least importance per millisecond, and confirms it on the int8 file."""

import math
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qpipe._utils.errors import BudgetError
from qpipe.hardware.timing import measure_latencies
from qpipe.ir.model import Model
from qpipe.pruning.blocks import ResidualBlock, select_empty_blocks
from qpipe.pruning.groups import ChannelGraph
from qpipe.pruning.importance import Scores
from qpipe.pruning.latency import BenchmarkSession, LatencyModel, SessionFactory
from qpipe.pruning.selection import Ranking
from qpipe.pruning.settings import PruneSettings
from qpipe.pruning.tracker import IntArray
from qpipe.targets.target import Target

Measurement = dict[str, float]  # `latency_ms` and `speedup`

# Aim below the budget, since the calibrated file differs a little from the one that is timed here.
_TARGET_BUDGET_USAGE = 0.96
# The search stops at this usage or after this many files. Searching longer gains few channels for a file's export.
_MIN_BUDGET_USAGE = 0.93
_MAX_TRIAL_COUNT = 6
# Time a candidate again for 5 s if its latency is within 15% of the budget, to reduce noise.
_SHORT_TIMING_SECONDS = 1
_LONG_TIMING_SECONDS = 5
_LONG_TIMING_MARGIN = 0.15


def search_unit_counts(
    channel_graph: ChannelGraph,
    rankings: Sequence[Ranking],
    blocks: Sequence[ResidualBlock],
    scores: Scores,
    settings: PruneSettings,
    target: Target,
    baseline: Model,
) -> tuple[list[int], Measurement]:
    """Find the widest model that meets `settings.latency_ms` or `settings.speedup`.

    Args:
        channel_graph: The channels of the model to prune.
        rankings: Its prunable groups.
        blocks: The residual blocks that may be removed.
        scores: The importance of each unit.
        settings: The budget and the alignment.
        target: The runtime to measure on.
        baseline: The model whose float file `speedup` counts from.

    Returns:
        The number of units that each group keeps, which is 0 inside a removed block, and the file's measurement.

    Raises:
        BudgetError: If the smallest model exceeds the budget.
    """
    if not rankings:
        raise BudgetError("No channel of this model can be pruned, so a latency budget cannot be met by pruning.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        session_factory = SessionFactory(target, Path(temporary_directory))
        latency_model = LatencyModel(channel_graph, rankings, blocks, session_factory)
        path = _compute_greedy_path(rankings, blocks, scores, latency_model, settings.align or target.alignment)
        baseline_session = session_factory.open_model(baseline)

        @cache
        def measure_candidate(index: int) -> Measurement:
            counts = path[index].tolist()
            removed_blocks = select_empty_blocks(blocks, counts)
            session = session_factory.open_pruned_model(channel_graph, rankings, counts, removed_blocks)
            return _measure_against_baseline(session, baseline_session, settings)

        best_index = _search_path(
            latency_model.predict_latencies(path),
            lambda index: _compute_budget_usage(measure_candidate(index), settings),
        )
        measurement = measure_candidate(best_index)

    if _compute_budget_usage(measurement, settings) > 1:
        budget = f"latency_ms={settings.latency_ms:g}" if settings.latency_ms else f"speedup={settings.speedup:g}"
        remedy = "Increase latency_ms" if settings.latency_ms else "Decrease speedup"
        raise BudgetError(
            f"{budget} cannot be met. The int8 file of the smallest pruned model takes "
            f"{measurement['latency_ms']:.3g} ms, a speedup of {measurement['speedup']:.3g}. "
            f"{remedy}, or decrease the input size."
        )
    return path[best_index].tolist(), measurement


def _compute_budget_usage(measurement: Measurement, settings: PruneSettings) -> float:
    """Return the measured latency as a fraction of the highest that the budget allows."""
    if settings.latency_ms:
        return measurement["latency_ms"] / settings.latency_ms
    return (settings.speedup or 1) / measurement["speedup"]


def _measure_against_baseline(
    candidate: BenchmarkSession, baseline: BenchmarkSession, settings: PruneSettings
) -> Measurement:
    sessions = [candidate.session, baseline.session]
    inputs = [candidate.inputs, baseline.inputs]
    for seconds in (_SHORT_TIMING_SECONDS, _LONG_TIMING_SECONDS):
        latency_ms, baseline_latency_ms = measure_latencies(sessions, inputs, seconds)
        measurement = {"latency_ms": latency_ms, "speedup": baseline_latency_ms / latency_ms}
        if abs(_compute_budget_usage(measurement, settings) - 1) > _LONG_TIMING_MARGIN:
            break
    return measurement


def _search_path(predicted_latencies: NDArray[np.float64], measure_usage: Callable[[int], float]) -> int:
    """Return the index of the slowest candidate that was measured within the budget, or else the last index."""
    candidate_count = len(predicted_latencies)
    last_slow_index = -1
    first_fast_index = candidate_count
    index = 0
    for _ in range(_MAX_TRIAL_COUNT):
        usage = measure_usage(index)
        if usage > 1:
            last_slow_index = index
        else:
            first_fast_index = index
        if _MIN_BUDGET_USAGE <= usage <= 1 or first_fast_index - last_slow_index == 1:
            break
        # Rescale the predictions by this measurement. They decrease along the path.
        target_prediction = predicted_latencies[index] * _TARGET_BUDGET_USAGE / usage
        estimated_index = np.searchsorted(-predicted_latencies, -target_prediction)
        index = int(np.clip(estimated_index, last_slow_index + 1, first_fast_index - 1))
    return min(first_fast_index, candidate_count - 1)


def _compute_greedy_path(
    rankings: Sequence[Ranking],
    blocks: Sequence[ResidualBlock],
    scores: Scores,
    latency_model: LatencyModel,
    alignment: int,
) -> IntArray:
    """Return rows of unit counts, from the full model to the smallest.

    Each row narrows one group or removes one block, whichever loses least importance per millisecond saved.
    """
    full_counts = np.array([ranking.unit_count for ranking in rankings])
    min_counts = np.array([ranking.step for ranking in rankings])
    aligned_steps = [alignment // math.gcd(alignment, ranking.group.channels_per_unit) for ranking in rankings]
    steps = np.lcm(min_counts, aligned_steps)
    cumulative_scores = [np.concatenate([[0], scores[ranking.group.units].cumsum()]) for ranking in rankings]

    def estimate_loss(group_index: int, old_count: int, new_count: int) -> float:
        removed_score = cumulative_scores[group_index][old_count] - cumulative_scores[group_index][new_count]
        # First-order scores underestimate the loss when few channels remain to compensate. A removed block has its
        # skip connection for that.
        scarcity = full_counts[group_index] / new_count if new_count else 1
        return float(removed_score * scarcity)

    path = [full_counts]
    while True:
        counts = path[-1]
        candidates = []
        candidate_losses = []
        narrower_counts = np.maximum((counts - 1) // steps * steps, min_counts)
        for group_index in np.flatnonzero(counts > min_counts).tolist():
            candidate = counts.copy()
            candidate[group_index] = narrower_counts[group_index]
            candidates.append(candidate)
            candidate_losses.append(estimate_loss(group_index, counts[group_index], candidate[group_index]))
        for block in blocks:
            group_losses = [estimate_loss(index, counts[index], 0) for index in block.group_indices if counts[index]]
            if group_losses:
                candidate = counts.copy()
                candidate[block.group_indices] = 0
                candidates.append(candidate)
                candidate_losses.append(max(group_losses))
        if not candidates:
            return np.array(path)
        saved_ms = latency_model.predict_latencies(counts[None]) - latency_model.predict_latencies(np.array(candidates))
        path.append(candidates[np.argmin(np.array(candidate_losses) / np.maximum(saved_ms, 1e-9))])
