"""Chooses the units to keep, within a budget and at widths that the target runs fast."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qpipe._utils.errors import QpipeError
from qpipe.pruning.costs import CostMetric, CostModel
from qpipe.pruning.groups import ChannelGraph, ChannelGroup
from qpipe.pruning.importance import Scores
from qpipe.pruning.settings import PruneSettings
from qpipe.pruning.tracker import BoolArray
from qpipe.targets.target import Target

# A narrow layer's alignment is halved until it has this many widths to choose from, at some cost in kernel speed.
_MIN_STEPS_PER_LAYER = 4
_MIN_ALIGNMENT = 8
# The fraction of each layer that a global ranking keeps. Lower values free more budget, but create bottlenecks.
_MIN_GLOBAL_FRACTION = 0.2
_BISECTION_STEPS = 12  # resolves the ratio to 1/4096, which is less than one channel of most layers

# Maps a pruning ratio to the number of units that each group keeps.
_Allocator = Callable[[float], list[int]]


@dataclass
class Ranking:
    """The units of one group, from the most important to the least."""

    group: ChannelGroup
    scores: Scores  # in the order of `group.units`, and relative to their mean
    step: int  # the number of units that makes an aligned number of channels

    @property
    def unit_count(self) -> int:
        return len(self.scores)

    def align_count(self, count: float) -> int:
        """Return the multiple of `step`, or the full count, that is nearest to `count`. Ties go to the larger."""
        candidates = [*range(self.step, self.unit_count, self.step), self.unit_count]
        return min(reversed(candidates), key=lambda candidate: abs(candidate - count))


def rank_groups(channel_graph: ChannelGraph, scores: Scores, settings: PruneSettings, target: Target) -> list[Ranking]:
    """Return a ranking by `scores` for each prunable group."""
    return [_rank_group(group, scores, settings.align, target) for group in channel_graph.find_groups()]


def select_top_units(channel_graph: ChannelGraph, rankings: Sequence[Ranking], counts: Sequence[int]) -> BoolArray:
    """Return whether each unit is kept if each ranking keeps its entry of `counts`. Unranked units are kept."""
    is_kept = np.ones(channel_graph.unit_count, bool)
    for ranking, count in zip(rankings, counts, strict=True):
        is_kept[ranking.group.units[count:]] = False
    return is_kept


def select_units_for_budget(
    channel_graph: ChannelGraph, rankings: list[Ranking], settings: PruneSettings, removed_fraction: float
) -> BoolArray:
    """Return whether each unit is kept when `removed_fraction` of the channels, MACs or parameters is removed."""
    is_global = settings.scope == "global" and rankings
    allocate = _create_global_allocator(rankings) if is_global else _create_uniform_allocator(rankings)
    if settings.macs or settings.parameters:
        metric: CostMetric = "macs" if settings.macs else "parameters"
        counts = _search_counts(channel_graph, rankings, allocate, metric, 1 - removed_fraction)
    else:
        counts = allocate(removed_fraction)
    return select_top_units(channel_graph, rankings, counts)


def _search_counts(
    channel_graph: ChannelGraph, rankings: list[Ranking], allocate: _Allocator, metric: CostMetric, budget: float
) -> list[int]:
    """Return the largest unit counts that keep at most the fraction `budget` of `metric`."""
    cost_model = CostModel(channel_graph, metric)

    def predict_cost(counts: list[int]) -> float:
        return cost_model.predict_fraction(select_top_units(channel_graph, rankings, counts))

    min_cost = predict_cost(allocate(1.0))
    if min_cost > budget:
        raise QpipeError(f"{metric}={budget:g} cannot be met: the smallest pruned model has {metric}={min_cost:.3f}.")

    infeasible_ratio = 0.0
    feasible_ratio = 1.0
    for _ in range(_BISECTION_STEPS):
        ratio = (infeasible_ratio + feasible_ratio) / 2
        if predict_cost(allocate(ratio)) <= budget:
            feasible_ratio = ratio
        else:
            infeasible_ratio = ratio

    # Many groups lose a step at the same ratio, so some can have theirs back, the most important first.
    counts = allocate(feasible_ratio)
    wider_counts = allocate(infeasible_ratio)
    narrowed_indices = [index for index, count in enumerate(counts) if count < wider_counts[index]]
    narrowed_indices.sort(key=lambda index: -rankings[index].scores[counts[index]])
    for index in narrowed_indices:
        trial_counts = counts.copy()
        trial_counts[index] = wider_counts[index]
        if predict_cost(trial_counts) <= budget:
            counts = trial_counts
    return counts


def _rank_group(group: ChannelGroup, scores: Scores, alignment: int | None, target: Target) -> Ranking:
    if alignment is None:
        alignment = target.alignment
        width = len(group.units) * group.channels_per_unit
        while alignment > _MIN_ALIGNMENT and alignment * _MIN_STEPS_PER_LAYER > width:
            alignment //= 2
    sorted_units = group.units[np.argsort(-scores[group.units], kind="stable")]
    relative_scores = scores[sorted_units] / max(scores[sorted_units].mean(), 1e-300)
    step = alignment // math.gcd(alignment, group.channels_per_unit)
    return Ranking(ChannelGroup(sorted_units, group.channels_per_unit), relative_scores, step)


def _create_uniform_allocator(rankings: list[Ranking]) -> _Allocator:
    """Every group loses the same fraction."""
    return lambda ratio: [ranking.align_count((1 - ratio) * ranking.unit_count) for ranking in rankings]


def _create_global_allocator(rankings: list[Ranking]) -> _Allocator:
    """Every group loses the units whose relative score is below one threshold."""
    channel_scores = [ranking.scores.repeat(ranking.group.channels_per_unit) for ranking in rankings]
    sorted_scores = np.sort(np.concatenate(channel_scores))

    def allocate(ratio: float) -> list[int]:
        threshold = sorted_scores[min(int(ratio * len(sorted_scores)), len(sorted_scores) - 1)]
        min_fraction = min(_MIN_GLOBAL_FRACTION, 1 - ratio)
        counts = []
        for ranking in rankings:
            count_above_threshold = int((ranking.scores >= threshold).sum())
            counts.append(ranking.align_count(max(count_above_threshold, min_fraction * ranking.unit_count)))
        return counts

    return allocate
