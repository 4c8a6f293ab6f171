"""Widens an integer convolution that has too few channels or filters for ONNX Runtime's fast kernel.

Three input channels or eight filters take several times as long as sixteen. The rewrite packs the input into pixels
with more channels, and fills the larger filters with zeros, so no bit of the output changes. A packed pixel holds
several neighbouring pixels, which moves no data in the NHWC layout. Where that is impossible, it holds one pixel and
a padding channel.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from qpipe.ir.onnx_builder import OnnxBuilder, get_constant_input, get_dequantizer
from qpipe.targets.onnxruntime.operands import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, dequantize_like, get_int8_weights

# The fast kernel reads this many input channels, and applies this many filters, at once.
_CHANNEL_ALIGNMENT = 4
_FILTER_ALIGNMENT = 16
# The overhead of the slow kernel in multiplications, for each kernel element and for each output pixel. Packing must
# add fewer multiplications by zero than that. The values are low, so that it also pays on processors without VNNI.
_OVERHEAD_PER_KERNEL_ELEMENT = 96
_OVERHEAD_PER_PIXEL = 384
# With more kernel elements, a padding channel costs more time than the fast kernel saves.
_MAX_PADDED_KERNEL_AREA = 9


@dataclass(frozen=True)
class _Packing:
    """How a convolution's pixels are packed along the width."""

    input_pixel_count: int  # in one packed input pixel
    output_pixel_count: int  # in one packed output pixel
    kernel_width: int  # in packed pixels
    left_padding: int  # in packed pixels
    padding_channel_count: int = 0


class _Convolution:
    """An ungrouped 2D Conv node, with its int8 weights and its geometry."""

    def __init__(self, node: ir.Node, input_dequantizer: ir.Node, weights: NDArray[np.int8]) -> None:
        self.node = node
        self.input_dequantizer = input_dequantizer
        self.bias_dequantizer = get_dequantizer(node, 2)
        self.weights = weights
        self.filter_count, self.channel_count, self.kernel_height, self.kernel_width = weights.shape
        self.vertical_stride, self.stride = node.attributes.get_ints("strides", (1, 1))
        padding = node.attributes.get_ints("pads", (0, 0, 0, 0))
        self.top_padding, self.left_padding, self.bottom_padding, self.right_padding = padding
        self.is_dilated = set(node.attributes.get_ints("dilations", (1,))) != {1}
        # Unaligned channels are those of an image, which arrives in the NCHW layout.
        self.is_planar = self.channel_count % _CHANNEL_ALIGNMENT != 0

        input_shape = input_dequantizer.outputs[0].shape or ()
        static_sizes = [size for size in input_shape[1:] if isinstance(size, int)]
        self.has_static_size = len(static_sizes) == 3
        self.height, self.width = static_sizes[1:] if self.has_static_size else (0, 0)


def widen_convolution(
    builder: OnnxBuilder, node: ir.Node, input_dequantizer: ir.Node, weight_dequantizer: ir.Node
) -> None:
    """Rewrite the Conv `node`, whose output is quantized, if a packing makes it faster."""
    weights = get_int8_weights(weight_dequantizer)
    if weights is None:
        return
    convolution = _Convolution(node, input_dequantizer, weights)
    packing = _plan_pixel_packing(convolution) or _plan_channel_padding(convolution)
    if packing is None:
        return
    node.replace_input_with(0, _pack_input(builder, convolution, packing))
    packed_weights = _pack_weights(convolution, packing)
    node.replace_input_with(1, _dequantize_tiled(builder, weight_dequantizer, packed_weights, packing))
    if packing.output_pixel_count > 1:
        _pack_bias_and_attributes(builder, convolution, packing)
        _unpack_output(builder, convolution)


def _plan_pixel_packing(convolution: _Convolution) -> _Packing | None:
    """Return the smallest packing of several pixels that aligns both channels and filters, if it pays."""
    is_aligned = not convolution.is_planar and convolution.filter_count % _FILTER_ALIGNMENT == 0
    if is_aligned or convolution.is_dilated or not convolution.has_static_size or convolution.bias_dequantizer is None:
        return None
    stride = convolution.stride
    padded_width = convolution.width + convolution.left_padding + convolution.right_padding
    output_width = (padded_width - convolution.kernel_width) // stride + 1
    output_pixel_count = max(
        2,
        _FILTER_ALIGNMENT // math.gcd(_FILTER_ALIGNMENT, convolution.filter_count),
        _CHANNEL_ALIGNMENT // math.gcd(_CHANNEL_ALIGNMENT, convolution.channel_count * stride),
    )
    input_pixel_count = output_pixel_count * stride
    if output_width * stride != convolution.width or convolution.width % input_pixel_count:
        return None

    left_padding = math.ceil(convolution.left_padding / input_pixel_count)
    last_offset = stride * (output_pixel_count - 1) + convolution.kernel_width - 1 - convolution.left_padding
    kernel_width = left_padding + max(0, last_offset) // input_pixel_count + 1
    zero_column_count = kernel_width * input_pixel_count - convolution.kernel_width
    zero_count = convolution.filter_count * convolution.channel_count * convolution.kernel_height * zero_column_count
    kernel_area = convolution.kernel_height * convolution.kernel_width
    if zero_count > _OVERHEAD_PER_KERNEL_ELEMENT * kernel_area + _OVERHEAD_PER_PIXEL:
        return None
    return _Packing(input_pixel_count, output_pixel_count, kernel_width, left_padding)


def _plan_channel_padding(convolution: _Convolution) -> _Packing | None:
    """Return the packing that adds a fourth channel to three, if it pays. It suits any input size."""
    kernel_area = convolution.kernel_height * convolution.kernel_width
    if convolution.channel_count != _CHANNEL_ALIGNMENT - 1 or kernel_area > _MAX_PADDED_KERNEL_AREA:
        return None
    return _Packing(1, 1, convolution.kernel_width, convolution.left_padding, padding_channel_count=1)


def _pack_input(builder: OnnxBuilder, convolution: _Convolution, packing: _Packing) -> ir.Value:
    value = convolution.input_dequantizer.inputs[0]
    assert value is not None
    if packing.padding_channel_count:
        # The padding channels' weights are zero, so they can be copies of the first channels.
        bounds = [builder.add_integers(bound) for bound in (0, packing.padding_channel_count)]
        padding = builder.add_node("Slice", value, *bounds, builder.add_integers(1))
        value = builder.add_node("Concat", value, padding, axis=1)
    pixel_count = packing.input_pixel_count
    if pixel_count > 1:
        packed_width = convolution.width // pixel_count
        if convolution.is_planar:
            # Transposing runs of pixels is far faster than transposing single bytes.
            runs_shape = (-1, convolution.channel_count, convolution.height * packed_width, pixel_count)
            value = builder.add_node("Reshape", value, builder.add_integers(*runs_shape))
            value = builder.add_node("Transpose", value, perm=[0, 2, 1, 3])
        else:
            value = builder.add_node("Transpose", value, perm=TO_CHANNELS_LAST)
        packed_shape = (-1, convolution.height, packed_width, pixel_count * convolution.channel_count)
        value = builder.add_node("Reshape", value, builder.add_integers(*packed_shape))
        value = builder.add_node("Transpose", value, perm=TO_CHANNELS_FIRST)
    return dequantize_like(builder, convolution.input_dequantizer, value)


def _pack_weights(convolution: _Convolution, packing: _Packing) -> NDArray[np.int8]:
    """Return one shifted copy of the filters for each output pixel, laid out for the packed input."""
    channel_count = convolution.channel_count + packing.padding_channel_count
    filter_count = packing.output_pixel_count * convolution.filter_count
    column_count = packing.kernel_width * packing.input_pixel_count
    shifted = np.zeros((filter_count, channel_count, convolution.kernel_height, column_count), np.int8)
    first_column = packing.left_padding * packing.input_pixel_count - convolution.left_padding
    for pixel_index, filters in enumerate(np.split(shifted, packing.output_pixel_count)):
        start = first_column + pixel_index * convolution.stride
        filters[:, : convolution.channel_count, :, start : start + convolution.kernel_width] = convolution.weights

    # The axes are now filter, channel, row, packed column and pixel. The pixel axis joins the channel axis.
    shifted = shifted.reshape(*shifted.shape[:3], packing.kernel_width, packing.input_pixel_count)
    packed = shifted.transpose((0, 1, 4, 2, 3) if convolution.is_planar else (0, 4, 1, 2, 3))
    return packed.reshape(filter_count, -1, convolution.kernel_height, packing.kernel_width)


def _pack_bias_and_attributes(builder: OnnxBuilder, convolution: _Convolution, packing: _Packing) -> None:
    assert convolution.bias_dequantizer is not None
    node = convolution.node
    bias = np.tile(get_constant_input(convolution.bias_dequantizer, 0), packing.output_pixel_count)
    node.replace_input_with(2, _dequantize_tiled(builder, convolution.bias_dequantizer, bias, packing))
    right_padding = packing.kernel_width - packing.left_padding - 1
    padding = [convolution.top_padding, packing.left_padding, convolution.bottom_padding, right_padding]
    node.attributes.pop("kernel_shape", None)
    node.attributes.add(ir.AttrInt64s("strides", [convolution.vertical_stride, 1]))
    node.attributes.add(ir.AttrInt64s("pads", padding))


def _unpack_output(builder: OnnxBuilder, convolution: _Convolution) -> None:
    """Restore the original shape after the QuantizeLinear node that follows the convolution."""
    output = convolution.node.outputs[0]
    (quantized_output,) = output.consumers()[0].outputs
    output.shape = None
    quantized_output.shape = None
    consumers = quantized_output.consumers()
    builder.anchor = consumers[0]

    padded_height = convolution.height + convolution.top_padding + convolution.bottom_padding
    output_height = (padded_height - convolution.kernel_height) // convolution.vertical_stride + 1
    shape = builder.add_integers(-1, output_height, convolution.width // convolution.stride, convolution.filter_count)
    value = builder.add_node("Transpose", quantized_output, perm=TO_CHANNELS_LAST)
    value = builder.add_node("Reshape", value, shape)
    value = builder.add_node("Transpose", value, perm=TO_CHANNELS_FIRST)
    for consumer in consumers:
        consumer.replace_input_with(0, value)


def _dequantize_tiled(
    builder: OnnxBuilder, dequantizer: ir.Node, integers: NDArray[Any], packing: _Packing
) -> ir.Value:
    """Return `integers`, dequantized with the per-filter parameters of `dequantizer` once for each output pixel."""
    arrays = [integers]
    for index in range(1, len(dequantizer.inputs)):
        parameter = get_constant_input(dequantizer, index)
        arrays.append(np.tile(parameter, packing.output_pixel_count) if parameter.ndim else parameter)
    constants = [builder.add_constant(array, ir.DataType.from_numpy(array.dtype)) for array in arrays]
    return builder.add_node("DequantizeLinear", *constants, axis=0)
