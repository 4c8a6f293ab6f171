"""Stores the weights of pointwise convolutions that compute in float as float.

OpenVINO takes int8 weights behind a Cast and a Mul for weight compression, and turns such a convolution into a matrix
product. That pass raises "Default output not supported" if the input is one of several outputs of a node. Earlier
passes also merge Slice nodes into such a Split, so the ONNX graph does not show which convolutions are affected.
"""

from qpipe.ir.onnx_builder import OnnxBuilder, get_constant_input


def fold_pointwise_weights(builder: OnnxBuilder) -> None:
    """Replace Mul(Cast(integers), scale) with its value, wherever it is the weight of a 1x1 convolution."""
    for node in list(builder.graph):
        weight = node.inputs[1] if node.op_type == "Conv" else None
        multiplication = weight.producer() if weight else None
        if multiplication is None or multiplication.op_type != "Mul":
            continue
        unscaled = multiplication.inputs[0]
        cast = unscaled.producer() if unscaled else None
        if cast is None or cast.op_type != "Cast":
            continue
        integers = get_constant_input(cast, 0)
        scale = get_constant_input(multiplication, 1)
        if integers is not None and scale is not None and set(integers.shape[2:]) == {1}:
            builder.anchor = multiplication
            builder.replace_anchor(builder.add_constant(integers.astype(scale.dtype) * scale))
