"""Samples of the input patches from which a layer computes one output position.

Sampling is seeded, so tensors of the same shape give the same positions.
"""

import torch
from torch import Tensor, fx
from torch.nn import functional

from qpipe.ir.convolutions import get_size_pair
from qpipe.ir.operators import aten


def has_patches(layer: fx.Node) -> bool:
    """Return whether `sample_patches` supports the layer's operator."""
    return layer.target in (aten.linear.default, aten.conv2d.default)


def sample_patches(layer: fx.Node, x: Tensor, weight: Tensor, count: int) -> Tensor:
    """Return up to `count` patches of the layer's input `x`, as [rows, kernel positions, input channels]."""
    if layer.target is aten.linear.default:
        return _sample_positions(x[..., None, :], count, row_rank=2)
    vertical_padding, horizontal_padding = get_size_pair(layer, "padding")
    windows = functional.pad(x, (horizontal_padding, horizontal_padding, vertical_padding, vertical_padding))
    strides = get_size_pair(layer, "stride")
    dilations = get_size_pair(layer, "dilation")
    for axis, stride, dilation in zip((2, 3), strides, dilations, strict=True):
        window_size = (weight.shape[axis] - 1) * dilation + 1
        windows = windows.unfold(axis, window_size, stride)[..., ::dilation]
    channels_last_windows = windows.permute(0, 2, 3, 4, 5, 1)
    return _sample_positions(channels_last_windows, count, row_rank=3).flatten(1, 2)


def sample_responses(layer: fx.Node, y: Tensor, count: int) -> Tensor:
    """Return the layer's output `y` at the positions of `sample_patches`, as [rows, output channels]."""
    channels_last_output = y if layer.target is aten.linear.default else y.movedim(1, -1)
    return _sample_positions(channels_last_output, count, row_rank=1)


def _sample_positions(values: Tensor, count: int, row_rank: int) -> Tensor:
    """Return up to `count` rows of `values`, whose last `row_rank` axes form a row."""
    values = values[None]  # so that a single row has a position too
    position_shape = values.shape[:-row_rank]
    generator = torch.Generator().manual_seed(0)
    flat_indices = torch.randperm(position_shape.numel(), generator=generator)[:count]
    return values[torch.unravel_index(flat_indices, position_shape)]
