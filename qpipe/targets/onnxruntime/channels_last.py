"""Exact rewrites for ONNX Runtime's NHWC integer kernels. Its layout optimizer cancels the transposes that they add.

They would slow float kernels down, so they run on the lowered graph, and only on nodes that compute in integers.
"""

import onnx_ir as ir

from qpipe.ir.onnx_builder import OnnxBuilder, get_constant_input, get_dequantizer
from qpipe.targets.onnxruntime.narrow_convolutions import widen_convolution
from qpipe.targets.onnxruntime.operands import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, dequantize_like, get_int8_weights

_NEAREST_RESIZE_ATTRIBUTES = {
    "mode": "nearest",
    "coordinate_transformation_mode": "asymmetric",
    "nearest_mode": "floor",
}


def rewrite_for_channels_last(builder: OnnxBuilder) -> None:
    """Rewrite each Conv and Resize node with a quantized input that has a faster equivalent."""
    for node in list(builder.graph):
        input_dequantizer = get_dequantizer(node, 0)
        if input_dequantizer is None:
            continue
        builder.anchor = node
        has_quantized_output = [consumer.op_type for consumer in node.outputs[0].consumers()] == ["QuantizeLinear"]
        if node.op_type == "Resize" and has_quantized_output:
            _replace_resize_with_expand(builder, node, input_dequantizer)
        elif node.op_type == "Conv" and node.attributes.get_int("group", 1) == 1:
            weight_dequantizer = get_dequantizer(node, 1)
            if weight_dequantizer is None:
                continue
            rewrite = widen_convolution if has_quantized_output else _replace_convolution_with_matmul
            rewrite(builder, node, input_dequantizer, weight_dequantizer)


def _replace_convolution_with_matmul(
    builder: OnnxBuilder, convolution: ir.Node, input_dequantizer: ir.Node, weight_dequantizer: ir.Node
) -> None:
    """An integer Conv must quantize its output, but an integer MatMul need not. This applies to 1 x 1 kernels."""
    weights = get_int8_weights(weight_dequantizer)
    is_padded = any(convolution.attributes.get_ints("pads", ()))
    is_strided = set(convolution.attributes.get_ints("strides", (1,))) != {1}
    if weights is None or weights.shape[2:] != (1, 1) or is_padded or is_strided:
        return
    transposed_input = builder.add_node("Transpose", input_dequantizer.inputs[0], perm=TO_CHANNELS_LAST)
    pixels = dequantize_like(builder, input_dequantizer, transposed_input)
    integer_matrix = builder.add_constant(weights[:, :, 0, 0].T, ir.DataType.INT8)
    matrix = dequantize_like(builder, weight_dequantizer, integer_matrix, axis=1)

    bias = convolution.inputs[2]
    if bias_dequantizer := get_dequantizer(convolution, 2):
        unscaled_bias = builder.add_node("Cast", bias_dequantizer.inputs[0], to=ir.DataType.FLOAT)
        bias = builder.add_node("Mul", unscaled_bias, bias_dequantizer.inputs[1])
    input_shape = input_dequantizer.outputs[0].shape
    width = input_shape[3] if input_shape else None
    if isinstance(width, int):
        # Add has an overhead for each repetition of a broadcast operand, so make the operand a whole row.
        bias = builder.add_node("Expand", bias, builder.add_integers(width, len(weights)))
    output = builder.add_node("Add", builder.add_node("MatMul", pixels, matrix), bias)
    builder.replace_anchor(builder.add_node("Transpose", output, perm=TO_CHANNELS_FIRST))


def _replace_resize_with_expand(builder: OnnxBuilder, resize: ir.Node, input_dequantizer: ir.Node) -> None:
    """Nearest-neighbour Resize copies one byte at a time, whereas Expand copies whole pixels and rows."""
    if any(resize.attributes.get_string(name) != value for name, value in _NEAREST_RESIZE_ATTRIBUTES.items()):
        return
    input_shape = input_dequantizer.outputs[0].shape
    output_shape = resize.outputs[0].shape
    if input_shape is None or output_shape is None or len(input_shape) != 4:
        return
    static_sizes = [size for size in (*input_shape[1:], *output_shape[2:]) if isinstance(size, int)]
    scales = get_constant_input(resize, 2)
    has_fractional_scale = scales is not None and (scales % 1).any()
    if len(static_sizes) != 5 or has_fractional_scale:
        return
    channel_count, height, width, output_height, output_width = static_sizes
    if output_height % height or output_width % width:
        return
    value = builder.add_node("Transpose", input_dequantizer.inputs[0], perm=TO_CHANNELS_LAST)
    value = builder.add_node("Reshape", value, builder.add_integers(-1, 1, width, 1, channel_count))
    repeats = builder.add_integers(1, output_height // height, 1, output_width // width, 1)
    value = builder.add_node("Expand", value, repeats)
    value = builder.add_node("Reshape", value, builder.add_integers(-1, output_height, output_width, channel_count))
    value = builder.add_node("Transpose", value, perm=TO_CHANNELS_FIRST)
    builder.replace_anchor(dequantize_like(builder, input_dequantizer, value))
