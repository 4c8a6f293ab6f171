"""Moves masked channels that are constant but not zero, as after an unmasked BatchNorm, into their consumers."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from qpipe.ir.layers import (
    get_bias,
    get_channel_axis,
    get_group_count,
    is_stored_layer,
    reshape_for_broadcast,
    to_filter_layout,
)
from qpipe.ir.model import Model
from qpipe.ir.operators import aten, get_arguments, get_first_input, get_module_name, get_operator_name, insert_after
from qpipe.passes.constant_folding import find_constant_nodes
from qpipe.pruning.groups import ChannelGraph
from qpipe.pruning.tracker import RULES, BoolArray, Layout

BIAS_MAP_NAME = "removed_channels"  # of a layer's stored map of what its removed input channels contributed


@torch.no_grad()
def absorb_constant_channels(channel_graph: ChannelGraph, is_candidate: BoolArray) -> tuple[BoolArray, bool]:
    """Add the contribution of constant channels to the biases of the layers that read them, in place.

    Args:
        channel_graph: The channels of the masked model.
        is_candidate: Whether each unit is masked and prunable.

    Returns:
        Whether each unit can now be removed, and whether the graph may have changed.
    """
    consumers = channel_graph.tracker.consumers
    is_read_candidate = {
        layer: _find_read_channels(channel_graph.model, layer) & is_candidate[channel_graph.get_units(layout.ids)]
        for layer, layout in consumers
    }
    if not any(is_read.any() for is_read in is_read_candidate.values()):
        return is_candidate, False

    constant_inputs = _propagate_constants(channel_graph)
    is_removable = is_candidate.copy()
    for layer, (axis, ids) in consumers:
        is_variable = constant_inputs[layer].isnan().movedim(axis, 0).reshape(len(ids), -1).any(1).cpu().numpy()
        is_removable[channel_graph.get_units(ids[is_variable & is_read_candidate[layer]])] = False

    contributions = {
        layer: _compute_contribution(channel_graph, layer, layout, constant_inputs[layer], is_removable)
        for layer, layout in consumers
    }
    for layer, contribution in contributions.items():
        if contribution.any():
            _add_to_output(channel_graph.model, layer, contribution)
    return is_removable, True


def _find_read_channels(model: Model, layer: fx.Node) -> BoolArray:
    """Return whether each input channel of `layer` meets a non-zero weight."""
    if not is_stored_layer(layer):
        return np.array(True)
    filters = to_filter_layout(layer, model.get_operand(layer, "weight"))
    weights_by_input = filters.unflatten(0, (get_group_count(layer), -1)).transpose(1, 2).flatten(0, 1)
    return weights_by_input.flatten(1).any(1).cpu().numpy()


def _propagate_constants(channel_graph: ChannelGraph) -> dict[fx.Node, Tensor]:
    """Return each consumer's input for one sample, with NaN wherever it depends on the model's inputs."""
    model = channel_graph.model
    constants = find_constant_nodes(model)
    values: dict[fx.Node, Any] = {}

    def replace_value(node: fx.Node, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point() and node not in constants:
            value = _mark_variable_elements(channel_graph, node, value, values, constants)
        values[node] = value
        return value

    model.run(model.create_sample_inputs(1), replace_value)
    return {layer: values[get_first_input(layer)] for layer, _ in channel_graph.tracker.consumers}


def _mark_variable_elements(
    channel_graph: ChannelGraph, node: fx.Node, value: Tensor, values: dict[fx.Node, Any], constants: set[fx.Node]
) -> Tensor:
    """Correct the NaNs in a node's `value`: zero times NaN must be zero, and a comparison must not drop a NaN."""
    model = channel_graph.model
    operator_name = get_operator_name(node)
    operands = [values[source] for source in node.all_input_nodes if source not in constants]
    has_integer_operand = any(isinstance(operand, Tensor) and not operand.is_floating_point() for operand in operands)
    has_rule = operator_name in RULES or channel_graph.tracker.get_layout(node)
    if node.op == "placeholder" or has_integer_operand or not has_rule:
        return torch.full_like(value, math.nan)

    if is_stored_layer(node):
        x = values[get_first_input(node)]
        weight = model.get_operand(node, "weight")
        variable_input_counts = _call_without_bias(node, x.isnan().to(x.dtype), (weight != 0).to(x.dtype))
        bias = reshape_for_broadcast(get_bias(model, node), get_channel_axis(node, value.dim()), value.dim())
        output = _call_without_bias(node, x.nan_to_num(0), weight) + bias
        return output.masked_fill(variable_input_counts > 0.5, math.nan)
    if operator_name == "batch_norm":
        arguments = get_arguments(node)
        if arguments["weight"] and arguments["bias"]:
            scale = reshape_for_broadcast(values[arguments["weight"]], 1, value.dim())
            shift = reshape_for_broadcast(values[arguments["bias"]], 1, value.dim())
            return torch.where(scale == 0, shift, value)
    if operator_name == "mul":
        for source in node.all_input_nodes:
            if isinstance(values[source], Tensor):
                value = value.masked_fill(values[source] == 0, 0)
    return value


def _call_without_bias(layer: fx.Node, x: Tensor, weight: Tensor) -> Tensor:
    return layer.target(x, weight, None, *layer.args[3:])  # type: ignore[operator]


def _compute_contribution(
    channel_graph: ChannelGraph, layer: fx.Node, layout: Layout, x: Tensor, is_removable: BoolArray
) -> Tensor:
    """Return what the removable channels of `x` add to the output of `layer`."""
    channel_mask = torch.from_numpy(is_removable[channel_graph.get_units(layout.ids)]).to(x.device)
    if not channel_mask.any():
        return x.new_zeros(1)
    removable_input = x.nan_to_num(0) * reshape_for_broadcast(channel_mask, layout.axis, x.dim())
    return _call_without_bias(layer, removable_input, channel_graph.model.get_operand(layer, "weight"))


def _add_to_output(model: Model, layer: fx.Node, contribution: Tensor) -> None:
    axis = get_channel_axis(layer, contribution.dim())
    by_channel = contribution.movedim(axis, 0).reshape(contribution.shape[axis], -1)
    if torch.allclose(by_channel, by_channel[:, :1], rtol=1e-5, atol=1e-6 * float(contribution.abs().max())):
        model.set_operand(layer, "bias", get_bias(model, layer) + by_channel[:, 0])
        return
    # Zero padding makes the borders differ, so one bias for each channel is not enough.
    users = list(layer.users)
    bias_map = model.add_tensor(f"{get_module_name(layer)}.{BIAS_MAP_NAME}", contribution)
    addition = insert_after(layer, aten.add.Tensor, layer, bias_map)
    for user in users:
        user.replace_input_with(layer, addition)
