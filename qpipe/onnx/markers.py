"""Replaces a model's quantizers with markers: placeholder nodes that lowering turns into integer or float operators.

One translation then gives many files in milliseconds, which lets export time the alternatives.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor, fx

from qpipe.ir import quantizers
from qpipe.ir.model import Model
from qpipe.ir.onnx_builder import OnnxBuilder
from qpipe.ir.operators import aten, get_arguments, get_first_input, insert_before, set_arguments
from qpipe.onnx.translation import RULES

MARKER_DOMAIN = "qpipe"
ACTIVATION_QUANTIZERS = (quantizers.fake_quantize, quantizers.mark_on_grid)
_STORAGE_TYPES = {4: torch.int8, 8: torch.int8, 16: torch.int16, 32: torch.int32}
_BITS_BY_MAX_INTEGER = {7: 4, 32767: 16}  # every other range is held in 8 bits


@dataclass
class ActivationMarker:
    """The quantizer of an activation."""

    node_name: str
    scale: float
    zero_point: int
    bits: int
    # The bounds of the ReLU or clamp that the quantizer has absorbed.
    floor: float | None
    ceiling: float | None


@dataclass
class ParameterMarker:
    """A quantized weight or bias, whose value is `integers` times `scale` along `axis`."""

    node_name: str  # of the layer
    integers: NDArray[np.signedinteger[Any]]
    scale: NDArray[np.float32]
    axis: int
    bits: int
    has_integer_kernel: bool


Marker = ActivationMarker | ParameterMarker


@torch.no_grad()
def insert_markers(model: Model) -> list[Marker]:
    """Replace the quantizers of `model` with marker nodes, each of which holds its index in the returned list."""
    inserter = _MarkerInserter(model)
    for node in list(model.graph.nodes):
        if node.target in ACTIVATION_QUANTIZERS:
            inserter.mark_activation(node)
        elif node in inserter.layer_ranks:
            inserter.mark_layer(node)
    model.remove_dead_code()
    return inserter.markers


class _MarkerInserter:
    def __init__(self, model: Model) -> None:
        self.markers: list[Marker] = []
        self.layer_ranks: dict[fx.Node, int] = {}  # the number of axes of each quantized layer's output
        self._model = model
        self._parameter_values: dict[Any, Tensor] = {}
        if model.history.target:
            model.run(model.create_sample_inputs(1), self._record_value)

    def mark_activation(self, node: fx.Node) -> None:
        arguments: Any = node.args
        activation, grid, *bounds = arguments
        floor, ceiling = bounds or (None, None)
        scale, min_integer, _ = self._parameter_values[grid].tolist()
        bits = grid.args[1]
        self.markers.append(ActivationMarker(node.name, scale, round(-min_integer), bits, floor, ceiling))
        node.target = _run_marker
        node.args = (activation, len(self.markers) - 1, None)

    def mark_layer(self, layer: fx.Node) -> None:
        arguments = get_arguments(layer)
        weight = self._parameter_values[arguments["weight"]]
        _, scale_node = arguments["weight"].args
        scale = self._parameter_values[scale_node]
        bits = _BITS_BY_MAX_INTEGER.get(scale_node.args[2], 8)
        bias_node = arguments["bias"]
        bias = self._parameter_values[bias_node]

        if layer.target is aten.linear.default and self.layer_ranks[layer] != 2:
            # ONNX has only MatMul for this, and a Transpose of the weights would prevent its fusion.
            weight_marker = self._mark_parameter(layer, weight.T, scale.T, 1, bits)
            product = insert_before(layer, aten.matmul.default, get_first_input(layer), weight_marker)
            layer.target = aten.add.Tensor
            layer.args = (product, self._model.add_tensor(f"{layer.name}_bias", bias))
            return
        # A transposed convolution's output channels are on axis 1.
        scale_axis = 0 if len(scale) == scale.numel() else 1
        set_arguments(layer, weight=self._mark_parameter(layer, weight, scale, scale_axis, bits))
        if bias_node.target is quantizers.round_bias:
            input_scale = self._parameter_values[bias_node.args[2]][0]
            set_arguments(layer, bias=self._mark_parameter(layer, bias, scale.flatten() * input_scale, 0, 32))

    def _mark_parameter(self, layer: fx.Node, value: Tensor, scale: Tensor, axis: int, bits: int) -> fx.Node:
        # float32 cannot hold every int32.
        unrounded = value.double() / scale.double() if bits == 32 else value / scale
        integers = unrounded.round_().to(_STORAGE_TYPES[bits]).contiguous().numpy()
        marker = ParameterMarker(layer.name, integers, scale.flatten().numpy(), axis, bits, layer.meta["integer"])
        self.markers.append(marker)
        return insert_before(layer, _run_marker, None, len(self.markers) - 1, list(value.shape))

    def _record_value(self, node: fx.Node, value: Any) -> None:
        if "integer" in node.meta:
            self.layer_ranks[node] = value.dim()
        elif node.op == "get_attr" or node.target in quantizers.PARAMETER_FUNCTIONS:
            self._parameter_values[node] = value


def _run_marker(activation: Tensor | None, index: int, shape: list[int] | None) -> Tensor:
    """Return a tensor of the marker's shape. It only runs on fake tensors, to propagate shapes."""
    return torch.empty(shape or []) if activation is None else activation


def _translate_marker(builder: OnnxBuilder, node: fx.Node, arguments: Sequence[Any]) -> ir.Value:
    activation, index, _ = arguments
    inputs = [] if activation is None else [activation]
    value = builder.add_node("Marker", *inputs, index=index)
    value.producer().domain = MARKER_DOMAIN  # type: ignore[union-attr]
    return value


RULES[_run_marker] = _translate_marker
