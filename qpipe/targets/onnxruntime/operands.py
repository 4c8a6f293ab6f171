"""Reads and rebuilds the quantized operands of a lowered graph's convolutions."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from qpipe.ir.onnx_builder import OnnxBuilder, get_constant_input

TO_CHANNELS_LAST = [0, 2, 3, 1]
TO_CHANNELS_FIRST = [0, 3, 1, 2]


def get_int8_weights(dequantizer: ir.Node) -> NDArray[np.int8] | None:
    """Return the int8 weights of a 2D convolution that `dequantizer` reads, or None if it reads anything else."""
    weights: NDArray[Any] | None = get_constant_input(dequantizer, 0)
    if weights is None or weights.dtype != np.int8 or weights.ndim != 4:
        return None
    return weights


def dequantize_like(builder: OnnxBuilder, dequantizer: ir.Node, integers: ir.Value, axis: int = 0) -> ir.Value:
    """Return `integers`, dequantized with the scale and zero point of `dequantizer`."""
    return builder.add_node("DequantizeLinear", integers, *dequantizer.inputs[1:], axis=axis)
