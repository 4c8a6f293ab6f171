"""`speedup`: remove the masked channels, and verify that the model's outputs are unchanged."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from qpipe.ir.equivalence import assert_equivalent, create_output_measure
from qpipe.ir.history import ChannelIndices
from qpipe.ir.layers import get_channel_axis
from qpipe.ir.model import Model, require_float
from qpipe.ir.operators import LAYERS, get_module_name
from qpipe.ir.shapes import Shapes, trace_shapes
from qpipe.pruning.constants import absorb_constant_channels
from qpipe.pruning.costs import count_macs, count_parameters
from qpipe.pruning.folding import fold_computed_weights
from qpipe.pruning.groups import ChannelGraph
from qpipe.pruning.masks import create_masks, find_masked_units
from qpipe.pruning.nni import apply_nni_masks
from qpipe.pruning.tracker import BoolArray

_VERIFICATION_BATCH_SIZE = 3  # differs from the batch size that shapes are traced with


@torch.no_grad()
def speedup(model: nn.Module, masks: Mapping[str, Any] | str | Path | None = None) -> Model:
    """Remove the masked channels from a model's tensors.

    Args:
        model: A model from `prune`, or any captured float model if there are `masks`. It is not modified.
        masks: Masks in NNI's format, or the path of a file that holds them.

    Returns:
        A smaller copy with the same outputs. Its `report` gives `parameters`, `macs` and each layer's `widths`, before
        and after.
    """
    masked_model = require_float(model, "speedup").copy(share_tensors=masks is None)
    channel_masks = masked_model.history.masks
    if masks is not None:
        channel_masks = channel_masks | apply_nni_masks(masked_model, masks)
    shrunk_model = masked_model.copy()
    if masks is not None:
        fold_computed_weights(shrunk_model)

    channel_graph = ChannelGraph(shrunk_model)
    macs_before = count_macs(shrunk_model, channel_graph.tracker.shapes)
    widths_before = _get_layer_widths(shrunk_model, channel_graph.tracker.shapes)
    pin_reasons = _remove_masked_channels(channel_graph, channel_masks)
    output_error = assert_equivalent(
        masked_model.run,
        shrunk_model.run,
        [masked_model.create_sample_inputs(_VERIFICATION_BATCH_SIZE)],
        failure="The shrunk model does not compute what the masked one did",
        measure=create_output_measure(masked_model.signature),
    )

    # A latency budget removes whole layers in `prune`, and the sizes before pruning include those.
    fractions = masked_model.history.fractions_after_layer_removal
    macs_before /= fractions.get("macs", 1)
    parameters_before = count_parameters(masked_model) / fractions.get("parameters", 1)
    shapes = trace_shapes(shrunk_model)
    widths_after = _get_layer_widths(shrunk_model, shapes)
    shrunk_model.history = shrunk_model.history.replace(masks={}, fractions_after_layer_removal={})
    shrunk_model.report = {
        "output_error": output_error,
        "parameters": [round(parameters_before), count_parameters(shrunk_model)],
        "macs": [round(macs_before), round(count_macs(shrunk_model, shapes))],
        "widths": {name: [width, widths_after[name]] for name, width in widths_before.items()},
        "kept_whole": pin_reasons,
    }
    return shrunk_model


def _remove_masked_channels(channel_graph: ChannelGraph, masks: ChannelIndices) -> dict[str, str]:
    """Shrink the model in place, and return the reason for each layer that has pinned filters."""
    is_masked = find_masked_units(channel_graph, masks)
    is_removable, has_changed = absorb_constant_channels(channel_graph, is_masked & channel_graph.is_prunable)
    channel_graph.pin_units(np.flatnonzero(is_masked & ~is_removable), "its masked channels still carry a signal")
    pin_reasons = channel_graph.get_pin_reasons()
    if has_changed:
        # New biases and bias maps have channels too, so the model is tracked again.
        removable_masks = create_masks(channel_graph, ~is_removable)
        channel_graph = ChannelGraph(channel_graph.model)
        is_removable = find_masked_units(channel_graph, removable_masks)
    remove_units(channel_graph, ~is_removable)
    return pin_reasons


def _get_layer_widths(model: Model, shapes: Shapes) -> dict[str, int]:
    layers = [node for node in model.graph.nodes if node.target in LAYERS]
    return {get_module_name(layer): shapes[layer][get_channel_axis(layer, len(shapes[layer]))] for layer in layers}


def remove_units(channel_graph: ChannelGraph, is_kept: BoolArray) -> None:
    """Slice the model's tensors and rewrite the sizes in its graph, in place, and record the kept channels.

    Args:
        channel_graph: The model's channels. It no longer describes the model afterwards.
        is_kept: Whether each unit is kept.
    """
    model = channel_graph.model
    tracker = channel_graph.tracker
    is_kept = is_kept.copy()
    for ids in channel_graph.list_channel_axes():
        units = channel_graph.get_units(ids)
        if len(units) and not is_kept[units].any():  # no operator accepts an empty axis
            is_kept[units[0]] = True
    is_channel_kept = is_kept[channel_graph.get_units(np.arange(tracker.channel_count))]

    kept_channels: ChannelIndices = defaultdict(dict)
    binding_by_axis = {(binding.tensor, binding.axis): binding for binding in tracker.bindings}
    for binding in binding_by_axis.values():
        indices = np.flatnonzero(is_channel_kept[binding.ids])
        if len(indices) == len(binding.ids):
            continue
        tensor = model.get_tensor(binding.tensor)
        sliced_tensor = tensor.index_select(binding.axis, torch.from_numpy(indices).to(tensor.device))
        if isinstance(tensor, nn.Parameter):
            sliced_tensor = nn.Parameter(sliced_tensor, tensor.requires_grad)
        model.set_tensor(binding.tensor_name, sliced_tensor)
        kept_channels[binding.tensor_name][binding.axis] = indices.tolist()
    for edit_sizes in tracker.size_edits:
        edit_sizes(is_channel_kept)
    model.history = model.history.replace(kept_channels=_compose_indices(model.history.kept_channels, kept_channels))


def _compose_indices(earlier: ChannelIndices, later: ChannelIndices) -> ChannelIndices:
    """Return the indices in the source's tensors that remain after two rounds of pruning."""
    composed = {name: dict(indices_by_axis) for name, indices_by_axis in earlier.items()}
    for name, indices_by_axis in later.items():
        composed_axes = composed.setdefault(name, {})
        for axis, indices in indices_by_axis.items():
            source_indices = composed_axes.get(axis)
            composed_axes[axis] = [source_indices[index] for index in indices] if source_indices else indices
    return composed
