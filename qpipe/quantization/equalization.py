"""Evens out the channels of an activation, which share one scale, by moving a factor for each between two layers.

See Nagel et al., "Data-Free Quantization Through Weight Equalization and Bias Correction", 2019. The factors come from
activations, as in Xiao et al., "SmoothQuant", 2023.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from qpipe.ir.layers import (
    get_channel_axis,
    get_layer_kind,
    is_stored_layer,
    rescale_inputs,
    rescale_outputs,
    reshape_for_broadcast,
    to_filter_layout,
)
from qpipe.ir.model import Model
from qpipe.ir.operators import (
    ACTIVATIONS,
    aten,
    get_arguments,
    get_first_input,
    get_module_name,
    get_operator_name,
    insert_after,
)
from qpipe.passes.graph_pass import graph_pass


class _GainRule(NamedTuple):
    """A channel's gain is its unused range to the power `exponent`, up to `max_gain`."""

    exponent: float
    max_gain: float


class _ChannelPeaks(NamedTuple):
    magnitudes: Tensor
    rank: int  # of the activation


# A gain trades the precision of the consumer's weights for that of its input. A depthwise filter has its own scale,
# so it loses none.
_DEPTHWISE_RULE = _GainRule(exponent=0.75, max_gain=256.0)
_DENSE_RULE = _GainRule(exponent=0.5, max_gain=16.0)
_HEADROOM = 1.5  # on new data, a channel may exceed the peak of a few batches
_HOMOGENEOUS_OPERATORS = frozenset({"relu", "leaky_relu", "max_pool2d", "dropout"})  # f(s * x) = s * f(x) for s > 0


@graph_pass
def equalize_channels(
    model: Model, layers: set[fx.Node], batches: Iterable[Sequence[Tensor]], may_insert_gain: bool
) -> None:
    """Amplify the channels with a small range in the inputs of `layers`, and divide their weights to match.

    Requires: the model is in eval mode, with its BatchNorms folded.
    Ensures: the outputs are unchanged, and there is no dead code.

    Args:
        model: The float model to edit.
        layers: The layers whose input will be quantized.
        batches: The inputs on which to measure each channel's range.
        may_insert_gain: Whether a gain that cannot be folded back through an activation becomes a product after it,
            which costs nothing on a runtime that fuses both into the layer.
    """
    producers: dict[fx.Node, fx.Node | None] = {}
    for value in {get_first_input(layer) for layer in layers}:
        if not layers.issuperset(value.users) or len({_is_linear(user) for user in value.users}) != 1:
            continue
        producer = _find_producer(value)
        if producer or (may_insert_gain and get_operator_name(value) in ACTIVATIONS):
            producers[value] = producer

    peaks = _measure_peaks(model, producers, batches) if producers else {}
    for value, channel_peaks in peaks.items():
        consumers = list(value.users)
        gain = _compute_gain(model, channel_peaks.magnitudes, consumers)
        producer = producers[value]
        if producer is None:
            _insert_gain(model, value, gain, channel_peaks.rank)
        else:
            _fold_gain(model, producer, gain)
        for consumer in consumers:
            rescale_inputs(model, consumer, 1 / gain)
    model.remove_dead_code()


def _measure_peaks(
    model: Model, values: Collection[fx.Node], batches: Iterable[Sequence[Tensor]]
) -> dict[fx.Node, _ChannelPeaks]:
    """Return the largest magnitude in each channel of `values`, in the graph's order."""
    peaks: dict[fx.Node, _ChannelPeaks] = {}

    def record_peaks(node: fx.Node, value: Any) -> None:
        if node not in values or value.dim() < 2:
            return
        channel_axis = get_channel_axis(next(iter(node.users)), value.dim())
        other_axes = [axis for axis in range(value.dim()) if axis != channel_axis]
        magnitudes = value.amax(other_axes).maximum(-value.amin(other_axes))
        if node in peaks:
            magnitudes = magnitudes.maximum(peaks[node].magnitudes)
        peaks[node] = _ChannelPeaks(magnitudes, value.dim())

    for inputs in batches:
        model.run(inputs, record_peaks)
    return peaks


def _compute_gain(model: Model, magnitudes: Tensor, consumers: Sequence[fx.Node]) -> Tensor:
    filters = [to_filter_layout(consumer, model.get_operand(consumer, "weight")) for consumer in consumers]
    rule = _DEPTHWISE_RULE if all(weight.shape[1] == 1 for weight in filters) else _DENSE_RULE
    unused_range = (magnitudes.max() / (_HEADROOM * magnitudes)).nan_to_num(1, 1).clamp_min(1)
    return (unused_range**rule.exponent).clamp_max(rule.max_gain)


def _insert_gain(model: Model, value: fx.Node, gain: Tensor, rank: int) -> None:
    consumers = list(value.users)
    gain = reshape_for_broadcast(gain, get_channel_axis(consumers[0], rank), rank)
    gain_node = model.add_tensor(f"{get_module_name(value)}.gain", gain)
    scaled_value = insert_after(value, aten.mul.Tensor, value, gain_node)
    for consumer in consumers:
        consumer.replace_input_with(value, scaled_value)


def _fold_gain(model: Model, producer: fx.Node, gain: Tensor) -> None:
    if is_stored_layer(producer):
        rescale_outputs(model, producer, gain)
        return
    for name in ("weight", "bias"):  # of a LayerNorm
        if get_arguments(producer)[name]:
            model.set_operand(producer, name, model.get_operand(producer, name) * gain)


def _find_producer(value: fx.Node) -> fx.Node | None:
    """Return the layer or LayerNorm that scales each channel of `value` in proportion, and changes nothing else."""
    has_channels_last = _is_linear(next(iter(value.users)))
    node = value
    while get_operator_name(node) in _HOMOGENEOUS_OPERATORS:
        node = get_first_input(node)
        if len(node.users) > 1:
            return None
    if node.target is aten.layer_norm.default and has_channels_last:
        arguments = get_arguments(node)
        has_stored_affine = arguments["weight"] and all(source.op == "get_attr" for source in node.all_input_nodes[1:])
        return node if has_stored_affine and len(arguments["normalized_shape"]) == 1 else None
    return node if is_stored_layer(node) and _is_linear(node) == has_channels_last else None


def _is_linear(layer: fx.Node) -> bool:
    return get_layer_kind(layer) == "linear"
