"""Replaces a skeleton's markers with standard ONNX nodes."""

from collections.abc import Set

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from qpipe.ir.onnx_builder import OnnxBuilder, get_constant_input, get_dequantizer
from qpipe.onnx.markers import MARKER_DOMAIN, ActivationMarker, ParameterMarker
from qpipe.onnx.skeleton import Skeleton

_SIGNED_TYPES = {4: ir.DataType.INT4, 8: ir.DataType.INT8, 16: ir.DataType.INT16, 32: ir.DataType.INT32}
# 4-bit activations are held in bytes, on which every runtime can compute.
_UNSIGNED_TYPES = {4: ir.DataType.UINT8, 8: ir.DataType.UINT8, 16: ir.DataType.UINT16}
_MAX_UINT4 = 15


def lower_skeleton(skeleton: Skeleton, float_names: Set[str] = frozenset()) -> ir.Model:
    """Return a standard ONNX graph, with the rewrites of the skeleton's target applied.

    Args:
        skeleton: The translated model, which is not modified.
        float_names: The layers and quantizers that compute in float. Their weights are still stored as integers.
    """
    model = skeleton.model.clone()
    builder = OnnxBuilder(model.graph, "q")
    for node in list(model.graph):
        if node.domain != MARKER_DOMAIN:
            continue
        builder.anchor = node
        marker = skeleton.markers[node.attributes["index"].as_int()]
        is_float = marker.node_name in float_names
        if isinstance(marker, ParameterMarker):
            is_integer = marker.has_integer_kernel and not is_float
            value = _add_integer_parameter(builder, marker) if is_integer else _add_float_parameter(builder, marker)
        else:
            activation = node.inputs[0]
            assert activation is not None
            if is_float:
                value = _clip_activation(builder, marker, activation)
            else:
                value = _quantize_activation(builder, marker, activation, skeleton.target.signed)
        builder.replace_anchor(value)

    for node in list(model.graph):
        if node.op_type == "Mul":
            _fold_factor_into_scale(builder, node)
    builder.anchor = None
    skeleton.target.rewrite_onnx(builder)
    model.opset_imports.pop(MARKER_DOMAIN, None)
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    return model


def _clip_activation(builder: OnnxBuilder, marker: ActivationMarker, activation: ir.Value) -> ir.Value:
    """Apply the ReLU or clamp that the quantizer had absorbed."""
    if marker.ceiling is not None:
        floor = builder.add_constant(marker.floor)
        return builder.add_node("Clip", activation, floor, builder.add_constant(marker.ceiling))
    return activation if marker.floor is None else builder.add_node("Relu", activation)


def _quantize_activation(
    builder: OnnxBuilder, marker: ActivationMarker, activation: ir.Value, is_signed: bool
) -> ir.Value:
    if marker.bits == 4:
        max_value = builder.add_constant((_MAX_UINT4 - marker.zero_point) * marker.scale)
        activation = builder.add_node("Min", activation, max_value)
    if is_signed:
        zero_point = builder.add_constant(0, _SIGNED_TYPES[marker.bits])
    else:
        zero_point = builder.add_constant(marker.zero_point, _UNSIGNED_TYPES[marker.bits])
    scale = builder.add_constant(marker.scale)
    quantized = builder.add_node("QuantizeLinear", activation, scale, zero_point)
    return builder.add_node("DequantizeLinear", quantized, scale, zero_point)


def _add_float_parameter(builder: OnnxBuilder, marker: ParameterMarker) -> ir.Value:
    if marker.bits == 32:
        return builder.add_constant(marker.integers * marker.scale)
    # Runtimes fold Cast and Mul when they load the file, whereas DequantizeLinear would run on every call.
    integers = builder.add_constant(marker.integers, _SIGNED_TYPES[marker.bits])
    unscaled = builder.add_node("Cast", integers, to=ir.DataType.FLOAT)
    scale_shape = [-1 if axis == marker.axis else 1 for axis in range(marker.integers.ndim)]
    return builder.add_node("Mul", unscaled, builder.add_constant(marker.scale.reshape(scale_shape)))


def _add_integer_parameter(builder: OnnxBuilder, marker: ParameterMarker) -> ir.Value:
    integers = builder.add_constant(marker.integers, _SIGNED_TYPES[marker.bits])
    if marker.bits == 4:
        integers = builder.add_node("Cast", integers, to=ir.DataType.INT8)
    scale = marker.scale.squeeze()
    if marker.bits == 32:
        return builder.add_node("DequantizeLinear", integers, builder.add_constant(scale), axis=marker.axis)
    # Each layer has its own zero points, although they are equal: a runtime may not fuse layers that share them.
    zero_point = builder.add_constant(np.zeros_like(scale), _SIGNED_TYPES[max(marker.bits, 8)])
    return builder.add_node("DequantizeLinear", integers, builder.add_constant(scale), zero_point, axis=marker.axis)


def _fold_factor_into_scale(builder: OnnxBuilder, multiplication: ir.Node) -> None:
    """Fold a positive scalar factor into the scale of a quantized operand, so that the next operator reads integers."""
    for index in (0, 1):
        dequantizer = get_dequantizer(multiplication, index)
        factor = get_constant_input(multiplication, 1 - index)
        is_positive_scalar = factor is not None and factor.size == 1 and factor.ndim < 2 and factor.item() > 0
        if dequantizer is None or not is_positive_scalar:
            continue
        scale = get_constant_input(dequantizer, 1)
        if scale.size == 1:
            builder.anchor = multiplication
            integers, _, *zero_point = dequantizer.inputs
            folded_scale = builder.add_constant(scale * factor.item())
            builder.replace_anchor(builder.add_node("DequantizeLinear", integers, folded_scale, *zero_point))
        return
