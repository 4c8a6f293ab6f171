"""Convolutions and linear layers: their channel axes, and edits of their weights."""

import torch
from torch import Tensor, fx

from qpipe.ir.model import Model
from qpipe.ir.operators import LAYERS, TRANSPOSED_CONVOLUTIONS, aten, get_arguments


def is_stored_layer(node: fx.Node) -> bool:
    """Return whether `node` is a layer whose weight and bias are stored, not computed."""
    if node.target not in LAYERS:
        return False
    arguments = get_arguments(node)
    return all(arguments[name] is None or arguments[name].op == "get_attr" for name in ("weight", "bias"))


def get_layer_kind(layer: fx.Node) -> str:
    """Return `linear`, `transposed` or `convolution`."""
    if layer.target is aten.linear.default:
        return "linear"
    return "transposed" if layer.target in TRANSPOSED_CONVOLUTIONS else "convolution"


def get_group_count(layer: fx.Node) -> int:
    """Return a convolution's `groups`, or 1 for a linear layer."""
    return int(get_arguments(layer).get("groups", 1))


def get_channel_axis(layer: fx.Node, rank: int) -> int:
    """Return the axis of the channels in the layer's input and output, which have `rank` axes."""
    return rank - 1 if layer.target is aten.linear.default else 1


def to_filter_layout(layer: fx.Node, weight: Tensor) -> Tensor:
    """Return `weight` as [outputs, inputs / groups, ...]. The function is its own inverse."""
    if layer.target not in TRANSPOSED_CONVOLUTIONS:
        return weight
    return weight.unflatten(0, (get_group_count(layer), -1)).transpose(1, 2).flatten(0, 1)


def reshape_for_broadcast(values: Tensor, axis: int, rank: int) -> Tensor:
    """Return the vector `values` shaped to broadcast along `axis` of a tensor with `rank` axes."""
    return values.reshape([-1 if index == axis else 1 for index in range(rank)])


def get_bias(model: Model, layer: fx.Node) -> Tensor:
    """Return the layer's bias, or zeros if it has none."""
    if get_arguments(layer)["bias"]:
        return model.get_operand(layer, "bias")
    filters = _get_filters(model, layer)
    return filters.new_zeros(len(filters))


@torch.no_grad()
def rescale_outputs(model: Model, layer: fx.Node, scale: Tensor, shift: Tensor | float = 0.0) -> None:
    """Make the layer compute `scale * output + shift`, per channel."""
    filters = _get_filters(model, layer)
    scaled_filters = filters * reshape_for_broadcast(scale, 0, filters.dim())
    scaled_bias = get_bias(model, layer) * scale + shift
    model.set_operand(layer, "weight", to_filter_layout(layer, scaled_filters).to(filters.dtype))
    model.set_operand(layer, "bias", scaled_bias.to(filters.dtype))


@torch.no_grad()
def rescale_inputs(model: Model, layer: fx.Node, scale: Tensor) -> None:
    """Make the layer compute on `scale * input`, per channel."""
    filters = _get_filters(model, layer)
    group_count = get_group_count(layer)
    spatial_ones = [1] * (filters.dim() - 2)
    grouped_filters = filters.unflatten(0, (group_count, -1))
    grouped_scale = scale.reshape(group_count, 1, -1, *spatial_ones)
    scaled_filters = (grouped_filters * grouped_scale).flatten(0, 1)
    model.set_operand(layer, "weight", to_filter_layout(layer, scaled_filters).to(filters.dtype))


def to_channels_last(model: Model) -> Model:
    """Convert the model's 4-d parameters to the channels-last memory format in place, and return the model."""
    for parameter in model.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    return model


def compute_weight_sparsity(model: Model) -> float:
    """Return the fraction of the weights that are zero. Biases and other vectors do not count."""
    weights = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    nonzero_count = sum(int(weight.count_nonzero()) for weight in weights)
    total_count = sum(weight.numel() for weight in weights)
    return 1 - nonzero_count / total_count


def _get_filters(model: Model, layer: fx.Node) -> Tensor:
    return to_filter_layout(layer, model.get_operand(layer, "weight"))
