"""BatchNorm folding: Jacob et al., "Quantization and Training of Neural Networks", 2018, section 3.2."""

from collections.abc import Callable

import torch
from torch import Tensor, fx

from qpipe.ir.layers import get_channel_axis, is_stored_layer, rescale_outputs
from qpipe.ir.model import Model
from qpipe.ir.operators import aten, get_arguments, get_first_input
from qpipe.ir.shapes import Shapes, trace_shapes
from qpipe.passes.graph_pass import graph_pass

_ARITHMETIC_OPERATORS = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}
_COMMUTATIVE_OPERATORS = {aten.add.Tensor, aten.mul.Tensor}


@graph_pass
def fold_batch_norms(model: Model, layer_filter: Callable[[fx.Node], bool] | None = None) -> None:
    """Merge each BatchNorm, or other per-channel scale and shift, into the layer whose only user it is.

    Requires: the model is in eval mode. A computed scale or shift folds only after `fold_constants`.
    Ensures: the outputs are unchanged in eval mode, and there is no dead code. A layer that is called several times
        has its own copy of the weights at each call that was folded.

    Args:
        model: The model to edit.
        layer_filter: Selects the layers to fold into. By default, all.
    """
    shapes = trace_shapes(model)
    layers = [node for node in model.graph.nodes if is_stored_layer(node)]
    for layer in filter(layer_filter, layers):
        while len(layer.users) == 1:
            (consumer,) = layer.users
            affine = _match_channel_affine(model, layer, consumer, shapes)
            if affine is None:
                break
            rescale_outputs(model, layer, *affine)
            if "annotations" in consumer.meta:
                layer.meta["annotations"] = consumer.meta["annotations"] | layer.meta.get("annotations", {})
            consumer.replace_all_uses_with(layer)
            model.graph.erase_node(consumer)
    model.remove_dead_code()


def get_batch_norm_affine(model: Model, norm: fx.Node) -> tuple[Tensor, Tensor]:
    """Return the scale and shift that a BatchNorm applies in eval mode, in float64."""
    arguments = get_arguments(norm)
    variance = model.get_tensor(arguments["running_var"]).double()
    scale = (variance + arguments["eps"]).rsqrt()
    if arguments["weight"]:
        scale = scale * model.get_tensor(arguments["weight"])
    shift = -model.get_tensor(arguments["running_mean"]) * scale
    if arguments["bias"]:
        shift = shift + model.get_tensor(arguments["bias"])
    return scale, shift


def _match_channel_affine(
    model: Model, layer: fx.Node, consumer: fx.Node, shapes: Shapes
) -> tuple[Tensor, Tensor] | None:
    """Return the per-channel scale and shift that `consumer` applies to `layer`, if that is all it does."""
    if any(source.op != "get_attr" for source in consumer.all_input_nodes if source is not layer):
        return None
    shape = shapes[layer]
    channel_axis = get_channel_axis(layer, len(shape))
    if consumer.target is aten.batch_norm.default:
        has_running_statistics = get_arguments(consumer)["running_var"] is not None
        if channel_axis == 1 and has_running_statistics and get_first_input(consumer) is layer:
            return get_batch_norm_affine(model, consumer)
        return None

    if consumer.target not in _ARITHMETIC_OPERATORS or consumer.kwargs or shapes[consumer] != shape:
        return None
    left, right = consumer.args
    if left is right or (right is layer and consumer.target not in _COMMUTATIVE_OPERATORS):
        return None
    other = right if left is layer else left
    ones = torch.ones(shape[channel_axis], dtype=torch.float64, device=model.device)
    operand = model.get_tensor(other) if isinstance(other, fx.Node) else ones.new_tensor(other)
    broadcast_shape = [1] * (len(shape) - operand.dim()) + list(operand.shape)
    if operand.numel() != broadcast_shape[channel_axis]:
        return None

    values = operand.flatten() * ones
    if consumer.target is aten.mul.Tensor:
        return values, torch.zeros_like(ones)
    if consumer.target is aten.div.Tensor:
        return 1 / values, torch.zeros_like(ones)
    return ones, values if consumer.target is aten.add.Tensor else -values
