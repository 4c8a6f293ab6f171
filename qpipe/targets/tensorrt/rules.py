"""Checks a graph against TensorRT's documented rules for explicit int8 quantization, without TensorRT."""

import numpy as np
import onnx_ir as ir

from qpipe.ir.onnx_builder import get_constant_input


def find_violations(model: ir.Model) -> list[str]:
    """Return one message for each node that TensorRT would refuse."""
    violations = []
    for node in model.graph:
        if violation := _find_node_violation(node):
            violations.append(f"{node.op_type} '{node.name}': {violation}")
    return violations


def _find_node_violation(node: ir.Node) -> str | None:
    if node.op_type.startswith("QLinear") or node.op_type.endswith("Integer"):
        return "quantization must be written as QuantizeLinear and DequantizeLinear"
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return None
    scale = get_constant_input(node, 1)
    zero_point = get_constant_input(node, 2)
    if scale is None or not (np.isfinite(scale) & (scale > 0)).all():
        return "the scale must be a positive constant"
    if zero_point is None or zero_point.dtype != np.int8 or zero_point.any():
        return "the zero point must be an int8 constant of 0"
    if scale.size == 1:
        return None
    if get_constant_input(node, 0) is None:
        return "an activation must have one scale"
    scale_axis = node.attributes.get_int("axis", 1)
    if any(scale_axis != _get_output_channel_axis(layer) for layer in node.outputs[0].consumers()):
        return "weights must be scaled along their output channels"
    return None


def _get_output_channel_axis(layer: ir.Node) -> int:
    """Return the axis of the layer's weights that indexes its output channels."""
    if layer.op_type == "Gemm":
        return 0 if layer.attributes.get_int("transB", 0) else 1
    return 1 if layer.op_type in ("ConvTranspose", "MatMul") else 0
