"""Corrects a quantized model layer by layer, in one forward pass, so that each layer compensates for those before it.

Bias correction: Nagel et al., "Data-Free Quantization Through Weight Equalization and Bias Correction", 2019.
BatchNorm re-estimation: Hubara et al., "Accurate Post Training Quantization With Small Calibration Sets", 2021.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from qpipe.ir import quantizers
from qpipe.ir.layers import get_channel_axis, reshape_for_broadcast, to_filter_layout
from qpipe.ir.model import Model
from qpipe.ir.operators import get_arguments, get_first_input
from qpipe.ir.patches import has_patches
from qpipe.quantization.observers import Moments
from qpipe.quantization.rounding import learn_rounding
from qpipe.quantization.settings import QuantizeSettings

# Values in each channel. A statistic of fewer would add more noise than it removes.
_MIN_COUNT_FOR_MEAN = 16
_MIN_COUNT_FOR_DEVIATION = 256
_MAX_GAIN = 1.25  # a channel that needs more has lost its signal, and a gain would amplify its noise
_MAX_AUTO_FILTER_SIZE = 600  # weights; the time to learn the rounding grows with the square of this


class _QuantizedWeight(NamedTuple):
    weight: Tensor
    scale: Tensor
    max_code: int
    pair_axis: int | None


@torch.no_grad()
def correct_layers(
    model: Model, inputs: Sequence[Tensor], float_moments: Mapping[str, Moments], settings: QuantizeSettings
) -> None:
    """Learn each layer's rounding, then restore the mean and standard deviation of its output channels, in place.

    Args:
        model: A quantized model in eval mode.
        inputs: One batch of calibration data.
        float_moments: The float model's moments on `inputs`, by layer name. Layers without any keep their bias.
        settings: Selects the corrections, by `rounding` and `correction`.
    """
    layers = {node for node in model.graph.nodes if "integer" in node.meta}
    learning_layers = {layer for layer in layers if _learns_rounding(model, layer, settings)}
    pending_inputs: dict[fx.Node, Tensor] = {}

    def correct_node(node: fx.Node, value: Any) -> Tensor | None:
        for user in node.users:
            if user in learning_layers and get_first_input(user) is node:
                pending_inputs[user] = value
        if node.target is quantizers.round_weight:
            layer = next(iter(node.users))
            if layer in pending_inputs:
                return _apply_learned_rounding(model, layer, pending_inputs.pop(layer))
        moments = float_moments.get(node.name) if node in layers else None
        if moments is not None and moments.count >= _MIN_COUNT_FOR_MEAN:
            return _restore_moments(model, node, value, moments, settings.correction == "batchnorm")
        return None

    if learning_layers or float_moments:
        model.run(inputs, correct_node)


def _learns_rounding(model: Model, layer: fx.Node, settings: QuantizeSettings) -> bool:
    if not has_patches(layer):
        return False
    if settings.rounding == "auto":
        first_filter = _get_quantized_weight(model, layer).weight[0]
        return first_filter.numel() <= _MAX_AUTO_FILTER_SIZE
    return settings.rounding == "learned"


def _get_quantized_weight(model: Model, layer: fx.Node) -> _QuantizedWeight:
    _, scale_node = get_arguments(layer)["weight"].args
    weight, stored_scale, max_code, pair_axis = scale_node.args
    return _QuantizedWeight(model.get_tensor(weight), model.get_tensor(stored_scale), max_code, pair_axis)


def _apply_learned_rounding(model: Model, layer: fx.Node, layer_input: Tensor) -> Tensor:
    weight, scale, max_code, pair_axis = _get_quantized_weight(model, layer)
    rounded = learn_rounding(layer, layer_input, weight, scale, max_code, limit_pairs=pair_axis is not None)
    return weight.copy_(rounded)


def _restore_moments(
    model: Model, layer: fx.Node, output: Tensor, expected: Moments, restore_deviation: bool
) -> Tensor:
    """Edit the layer's tensors so that its `output` has the `expected` moments, and return that output."""
    channel_axis = get_channel_axis(layer, output.dim())
    actual = Moments().add(output, channel_axis)
    actual_mean = actual.mean
    bias_node = get_arguments(layer)["bias"]
    if bias_node.target is quantizers.round_bias:
        bias_node = get_first_input(bias_node)
    bias = model.get_tensor(bias_node)
    weight, scale, _, _ = _get_quantized_weight(model, layer)

    # A gain leaves the codes unchanged only where each filter has its own scale to absorb it.
    has_scale_per_filter = scale.numel() == len(to_filter_layout(layer, weight))
    if restore_deviation and has_scale_per_filter and actual.count >= _MIN_COUNT_FOR_DEVIATION:
        gain = (
            (expected.standard_deviation / actual.standard_deviation).nan_to_num(1, 1).clamp(1 / _MAX_GAIN, _MAX_GAIN)
        )
        weight.mul_(gain.reshape(scale.shape))
        scale.mul_(gain.reshape(scale.shape))
        bias.mul_(gain)
        output.mul_(reshape_for_broadcast(gain, channel_axis, output.dim()))
        actual_mean = actual_mean * gain

    shift = expected.mean - actual_mean
    bias.add_(shift)
    return output.add_(reshape_for_broadcast(shift, channel_axis, output.dim()))
