"""One pruning step: score the channels, select among them, and mask the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import fx

from qpipe._utils.errors import QpipeError
from qpipe.ir.decoding import find_decoding_tail
from qpipe.ir.layers import compute_weight_sparsity, is_stored_layer
from qpipe.ir.model import Model
from qpipe.ir.names import select_nodes
from qpipe.ir.operators import get_module_name
from qpipe.pruning.blocks import find_residual_blocks, remove_blocks, select_empty_blocks
from qpipe.pruning.costs import CostModel, record_layer_removal
from qpipe.pruning.groups import ChannelGraph
from qpipe.pruning.importance import LossFunction, Scores, compute_unit_scores
from qpipe.pruning.masks import apply_masks, create_masks, find_masked_units
from qpipe.pruning.selection import rank_groups, select_top_units, select_units_for_budget
from qpipe.pruning.settings import PruneSettings
from qpipe.pruning.sparsity import sparsify_layers
from qpipe.targets.target import get_target


def mask_model(
    model: Model,
    settings: PruneSettings,
    target: str,
    progress: float,
    losses: LossFunction,
    final_counts: Sequence[int] | None = None,
) -> None:
    """Mask channels or weights in place, and set the model's report. What is masked already stays masked.

    Args:
        model: A model in eval mode.
        settings: The budget and the criterion.
        target: The name of the target whose alignment applies.
        progress: The fraction of the budget to apply, from 0 to 1.
        losses: The losses for Taylor importance.
        final_counts: For a latency budget, the number of units that each group keeps at a `progress` of 1.
    """
    if settings.pattern != "channels":
        _mask_weights(model, settings, progress, losses)
        return

    channel_graph = _create_channel_graph(model, settings)
    scores = _score_units(channel_graph, settings, losses)
    rankings = rank_groups(channel_graph, scores, settings, get_target(target))
    if final_counts:
        counts = [
            round(ranking.unit_count + progress * (final_count - ranking.unit_count))
            for ranking, final_count in zip(rankings, final_counts, strict=True)
        ]
        is_kept = select_top_units(channel_graph, rankings, counts)
    else:
        is_kept = select_units_for_budget(channel_graph, rankings, settings, progress * settings.removed_fraction)
    is_kept &= ~find_masked_units(channel_graph, model.history.masks)

    model.history = model.history.replace(masks=create_masks(channel_graph, is_kept))
    apply_masks(model, model.history.masks)
    model.report = {}
    for metric in ("macs", "parameters"):
        layer_fraction = model.history.fractions_after_layer_removal.get(metric, 1.0)
        model.report[f"{metric}_kept"] = layer_fraction * CostModel(channel_graph, metric).predict_fraction(is_kept)
    model.report["kept_whole"] = channel_graph.get_pin_reasons()


def plan_latency_budget(
    model: Model, settings: PruneSettings, target: str, losses: LossFunction, baseline: Model
) -> tuple[list[int], dict[str, Any]]:
    """Choose the widths that meet a latency budget, and remove the blocks that it has no time for, in place.

    Args:
        model: A model in eval mode.
        settings: The budget and the criterion.
        target: The name of the target to measure on.
        losses: The losses for Taylor importance.
        baseline: The model whose float file `settings.speedup` counts from.

    Returns:
        The `final_counts` for `mask_model`, and entries for the report.
    """
    from qpipe.pruning.budget import search_unit_counts  # loads the exporter, which no other budget needs

    target_spec = get_target(target)
    channel_graph = _create_channel_graph(model, settings)
    scores = _score_units(channel_graph, settings, losses)
    rankings = rank_groups(channel_graph, scores, settings, target_spec)
    blocks = []
    if settings.remove_blocks and not settings.include:  # every name in `include` must still match a layer afterwards
        blocks = find_residual_blocks(channel_graph, rankings, select_prunable_layers(model, settings))
    counts, measurement = search_unit_counts(channel_graph, rankings, blocks, scores, settings, target_spec, baseline)
    removed_blocks = select_empty_blocks(blocks, counts)
    if not removed_blocks:
        return counts, measurement

    planned_masks = create_masks(channel_graph, select_top_units(channel_graph, rankings, counts))
    with record_layer_removal(model):
        remove_blocks(model, removed_blocks)
    remaining_tensors = dict(model.named_tensors())
    remaining_masks = {name: mask for name, mask in model.history.masks.items() if name in remaining_tensors}
    model.history = model.history.replace(masks=remaining_masks)

    # Removing blocks renumbers the groups, so the counts are read back from the masks.
    channel_graph = _create_channel_graph(model, settings)
    is_kept = ~find_masked_units(channel_graph, planned_masks)
    counts = [int(is_kept[group.units].sum()) for group in channel_graph.find_groups()]
    report = {
        **measurement,
        "blocks_removed": float(len(removed_blocks)),
        "layers_removed": [name for block in removed_blocks for name in block.layer_names],
    }
    return counts, report


def select_prunable_layers(model: Model, settings: PruneSettings) -> set[fx.Node]:
    """Return the layers that are included and not excluded. Raise QpipeError for a name that matches no layer."""
    included_layers, excluded_layers = _match_layers(model, settings)
    return included_layers - excluded_layers


def _match_layers(model: Model, settings: PruneSettings) -> tuple[set[fx.Node], set[fx.Node]]:
    """Return the layers that `include` matches, and those that `exclude` matches."""
    layers = list(filter(is_stored_layer, model.graph.nodes))
    if not layers:
        raise QpipeError("The model has no convolution or linear layer to prune.")
    included_layers = select_nodes(layers, settings.include, "include") if settings.include else set(layers)
    return included_layers, select_nodes(layers, settings.exclude, "exclude")


def _mask_weights(model: Model, settings: PruneSettings, progress: float, losses: LossFunction) -> None:
    layers = sorted(select_prunable_layers(model, settings) - find_decoding_tail(model))
    removed_fraction = 0.5 if settings.pattern == "2:4" else settings.removed_fraction
    sparsify_layers(model, layers, settings, progress * removed_fraction, losses)
    model.history = model.history.replace(sparse=True)
    model.report = {"sparsity": compute_weight_sparsity(model)}


def _create_channel_graph(model: Model, settings: PruneSettings) -> ChannelGraph:
    """Track the model's channels, and pin those that `include` and `exclude` protect."""
    included_layers, excluded_layers = _match_layers(model, settings)
    channel_graph = ChannelGraph(model)
    is_included = np.zeros(channel_graph.unit_count, bool)
    for binding in channel_graph.filter_bindings:
        units = channel_graph.get_units(binding.ids)
        if binding.user in included_layers:
            is_included[units] = True
        if binding.user in excluded_layers:
            channel_graph.pin_units(units, f"'{get_module_name(binding.user)}' is excluded")
    channel_graph.pin_units(np.flatnonzero(~is_included), "it is not included")
    return channel_graph


def _score_units(channel_graph: ChannelGraph, settings: PruneSettings, losses: LossFunction) -> Scores:
    """Units that are masked already score 0 and all others more, so those are removed first."""
    is_masked = find_masked_units(channel_graph, channel_graph.model.history.masks)
    scores = compute_unit_scores(channel_graph, settings.importance or "magnitude", losses)
    return np.where(is_masked, 0, scores + 1e-30)
