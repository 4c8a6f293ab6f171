"""A file's layers one by one: whether each runs in integers and why not, and its width, error and latency."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from qpipe.hardware.runtimes import Kernel
from qpipe.ir import quantizers
from qpipe.ir.decoding import find_decoding_tail
from qpipe.ir.equivalence import compute_relative_error
from qpipe.ir.layers import get_channel_axis, is_stored_layer
from qpipe.ir.model import Model
from qpipe.ir.operators import LAYERS, get_module_name
from qpipe.ir.shapes import trace_shapes
from qpipe.onnx.profiles import group_kernels_by_layer


@torch.no_grad()
def describe_layers(
    model: Model, original: Model, inputs: Sequence[Tensor], kernels: Sequence[Kernel], has_float_regions: bool
) -> list[dict[str, Any]]:
    """Return one row of the report's table for each convolution and linear layer.

    Args:
        model: The model that the file was exported from.
        original: The model that the pipeline started with.
        inputs: A batch to measure each layer's quantization error on.
        kernels: The runtime's profile of the file. It is empty if the file was not timed.
        has_float_regions: Whether export left regions in float because they measured faster.
    """
    target = model.history.target
    decoding_nodes = find_decoding_tail(model)
    kernels_by_layer = group_kernels_by_layer(model, kernels)
    original_widths = {get_module_name(layer): width for layer, width in _get_layer_widths(original).items()}
    errors = _measure_layer_errors(model, inputs) if target else {}

    rows = []
    for layer, width in _get_layer_widths(model).items():
        name = get_module_name(layer)
        layer_kernels = kernels_by_layer[layer]
        reason = None
        if target:
            reason = _find_float_reason(layer, target, decoding_nodes, layer_kernels, has_float_regions)
        row: dict[str, Any] = {
            "name": name,
            "precision": "integers" if target and not reason else "float",
            "float_because": reason,
            "width": width,
            "width_before": original_widths.get(name),
        }
        if layer.name in errors:
            row["error"] = errors[layer.name]
        if layer_kernels:
            row["ms"] = sum(kernel.milliseconds for kernel in layer_kernels)
        rows.append(row)
    return rows


def _find_float_reason(
    layer: fx.Node, target: str, decoding_nodes: Collection[fx.Node], kernels: Sequence[Kernel], has_float_regions: bool
) -> str | None:
    """Return why `layer` of a quantized model runs in float, or None if it runs in integers."""
    if layer in decoding_nodes:
        return "it decodes predictions"
    if "integer" not in layer.meta:
        default_reason = "it is excluded" if is_stored_layer(layer) else "its weights are computed from the input"
        return str(layer.meta.get("float_because", default_reason))
    if not layer.meta["integer"]:
        return f"{target} has no integer kernel for it"
    has_float_kernel = any(kernel.is_integer is False for kernel in kernels)
    has_integer_kernel = any(kernel.is_integer for kernel in kernels)
    if has_float_kernel and not has_integer_kernel:
        return "it measured faster in float" if has_float_regions else "the runtime did not fuse it"
    return None


def _get_layer_widths(model: Model) -> dict[fx.Node, int]:
    shapes = trace_shapes(model, batch_size=1)
    return {node: shape[get_channel_axis(node, len(shape))] for node, shape in shapes.items() if node.target in LAYERS}


def _measure_layer_errors(model: Model, inputs: Sequence[Tensor]) -> dict[str, float]:
    """Return each layer's relative error against the same model with its quantizers disabled, by node name."""
    reference = model.copy(share_tensors=True)
    for node in reference.graph.nodes:
        if node.target in (quantizers.fake_quantize, quantizers.round_weight):
            quantizers.disable_quantizer(node)
    expected_outputs: dict[str, Tensor] = {}
    errors: dict[str, float] = {}

    def store_output(node: fx.Node, output: Any) -> None:
        if node.target in LAYERS:
            expected_outputs[node.name] = output

    def compare_output(node: fx.Node, output: Any) -> None:
        if node.name in expected_outputs:
            errors[node.name] = compute_relative_error([expected_outputs.pop(node.name)], [output])

    reference.run(inputs, store_output)
    model.run(inputs, compare_output)
    return errors
