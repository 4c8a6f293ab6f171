"""The geometry of 2-d convolutions and pools."""

from torch import fx

from qpipe.ir.layers import get_group_count, is_stored_layer
from qpipe.ir.model import Model
from qpipe.ir.operators import aten, get_arguments


def get_size_pair(node: fx.Node, argument: str) -> list[int]:
    """Return a size `argument` of `node` as [height, width]. PyTorch also accepts one number for both."""
    value = get_arguments(node)[argument]
    sizes = [value] if isinstance(value, int) else list(value)
    return sizes * 2 if len(sizes) == 1 else sizes


def is_plain_convolution(node: fx.Node) -> bool:
    """Return whether `node` is a 2-d convolution with stored weights and no dilation."""
    return node.target is aten.conv2d.default and is_stored_layer(node) and get_size_pair(node, "dilation") == [1, 1]


def is_pointwise(model: Model, node: fx.Node) -> bool:
    """Return whether `node` is a convolution that is one matrix product for each pixel."""
    if not is_plain_convolution(node) or get_group_count(node) != 1:
        return False
    kernel_size = list(model.get_operand(node, "weight").shape[2:])
    return kernel_size == get_size_pair(node, "stride") == [1, 1] and get_size_pair(node, "padding") == [0, 0]
