"""Operators that rearrange axes: permutations, reshapes and shuffles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import fx

from qpipe.ir.operators import aten, get_arguments, get_first_input, get_operator_name
from qpipe.pruning.tracker import BoolArray, ChannelTracker, Layout, NoRuleError, register_rule

_ATTENTION_OPERATORS = frozenset({"scaled_dot_product_attention", "matmul", "bmm"})
_OPERATORS_BEFORE_ATTENTION = frozenset(
    {"add", "cat", "chunk", "div", "expand", "getitem", "layer_norm", "mul", "permute", "reshape", "select", "slice"}
    | {"split", "split_with_sizes", "transpose", "type_as", "unbind"}
)
# Long enough to pass a rotary embedding. A longer search takes unrelated reshapes for attention heads.
_MAX_DISTANCE_TO_ATTENTION = 8


class _Factor(NamedTuple):
    """The part of the channel axis that a reshape puts on `axis`, as a range of strides in the flattened tensor."""

    axis: int
    min_stride: int
    max_stride: int

    @property
    def size(self) -> int:
        return self.max_stride // self.min_stride


@register_rule("permute", "transpose", "movedim", "t", "mT")
def track_permutation(tracker: ChannelTracker, node: fx.Node) -> Layout | None:
    layout = tracker.get_layout(get_first_input(node))
    if layout is None:
        return None
    # Only the channel axis of the probe has size 2, which shows where the operator moves that axis.
    probe = aten.empty([2 if axis == layout.axis else 1 for axis in range(tracker.get_rank(node))])
    permuted_probe = node.target(probe, *node.args[1:], **node.kwargs)  # type: ignore[operator]
    return Layout(permuted_probe.shape.index(2), layout.ids)


@register_rule("reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
def track_reshape(tracker: ChannelTracker, node: fx.Node) -> Layout | None:
    """If the channel axis is split into several factors, one of them shrinks and channels are tied along the rest."""
    source = get_first_input(node)
    layout = tracker.get_layout(source)
    if layout is None:
        return None
    shape = tracker.shapes[node]
    min_stride = math.prod(tracker.shapes[source][layout.axis + 1 :])
    max_stride = min_stride * len(layout.ids)
    factors = _factorize_axis(min_stride, max_stride, shape)
    if len(factors) > 1 and _reaches_attention(node, _MAX_DISTANCE_TO_ATTENTION):
        factor = factors[-2]  # the heads, in [..., heads, head width]
    else:
        factor = max(reversed(factors), key=lambda candidate: candidate.size)

    ids_by_factor = layout.ids.reshape(max_stride // factor.max_stride, factor.size, factor.min_stride // min_stride)
    representative_ids = ids_by_factor[:1, :, :1]
    tracker.tie_channels(representative_ids, ids_by_factor)

    # The result's axis may also hold parts of the source's other axes, outside or inside the factor.
    axis_stride = math.prod(shape[factor.axis + 1 :])
    outer_size = axis_stride * shape[factor.axis] // factor.max_stride
    inner_size = factor.min_stride // axis_stride
    ids = np.broadcast_to(representative_ids, (outer_size, factor.size, inner_size)).ravel()
    result_layout = Layout(factor.axis, ids)
    if get_operator_name(node) == "squeeze":
        _bind_squeezed_axes(tracker, node)
    elif get_operator_name(node) in ("reshape", "unflatten"):
        _bind_target_size(tracker, node, result_layout)
    return result_layout


def _factorize_axis(min_stride: int, max_stride: int, shape: Sequence[int]) -> list[_Factor]:
    """Return the overlaps of a range of strides with the axes of `shape`. Each must divide both evenly."""
    factors = []
    for axis, size in enumerate(shape):
        axis_stride = math.prod(shape[axis + 1 :])
        start = max(min_stride, axis_stride)
        end = min(max_stride, axis_stride * size)
        if start >= end:
            continue
        divides_source_axis = start % min_stride == 0 and max_stride % end == 0
        divides_result_axis = start % axis_stride == 0 and axis_stride * size % end == 0
        if end % start or not (divides_source_axis and divides_result_axis):
            raise NoRuleError
        factors.append(_Factor(axis, start, end))
    if not factors:
        raise NoRuleError
    return factors


def _reaches_attention(node: fx.Node, max_distance: int) -> bool:
    if max_distance == 0:
        return False
    for user in node.users:
        operator_name = get_operator_name(user)
        if operator_name in _ATTENTION_OPERATORS:
            return True
        if operator_name in _OPERATORS_BEFORE_ATTENTION and _reaches_attention(user, max_distance - 1):
            return True
    return False


def _bind_squeezed_axes(tracker: ChannelTracker, node: fx.Node) -> None:
    """List the axes explicitly, or an axis that shrinks to one channel would be squeezed too."""
    source_shape = tracker.shapes[get_first_input(node)]
    requested_axes = get_arguments(node).get("dim", range(len(source_shape)))
    if isinstance(requested_axes, int):
        requested_axes = [requested_axes]
    squeezed_axes = [axis for axis in requested_axes if source_shape[axis] == 1]

    def set_squeezed_axes(_: BoolArray) -> None:
        node.target = aten.squeeze.dims
        node.args = (node.args[0], squeezed_axes)
        node.kwargs = {}

    tracker.size_edits.append(set_squeezed_axes)


def _bind_target_size(tracker: ChannelTracker, node: fx.Node, layout: Layout) -> None:
    arguments = get_arguments(node)
    argument_name = "shape"
    index = layout.axis
    if get_operator_name(node) == "unflatten":
        argument_name = "sizes"
        index -= arguments["dim"] % tracker.get_rank(get_first_input(node))
    sizes = arguments[argument_name]
    if not 0 <= index < len(sizes) or sizes[index] == -1:
        return
    if isinstance(sizes[index], fx.Node):  # it depends on the batch size
        raise NoRuleError
    tracker.bind_size_argument(node, argument_name, layout.ids, index)


@register_rule("channel_shuffle")
def track_channel_shuffle(tracker: ChannelTracker, node: fx.Node) -> Layout:
    ids = tracker.resolve_channels(node, get_first_input(node), 1)
    ids_by_offset = ids.reshape(get_arguments(node)["groups"], -1).T
    tracker.tie_channels(ids_by_offset[:, :1], ids_by_offset)
    return Layout(1, ids_by_offset.ravel())


@register_rule("pixel_shuffle")
def track_pixel_shuffle(tracker: ChannelTracker, node: fx.Node) -> Layout:
    axis = tracker.get_rank(node) - 3
    ids = tracker.resolve_channels(node, get_first_input(node), axis)
    ids_by_output = ids.reshape(-1, get_arguments(node)["upscale_factor"] ** 2)
    tracker.tie_channels(ids_by_output[:, :1], ids_by_output)
    return Layout(axis, ids_by_output[:, 0])


@register_rule("pixel_unshuffle")
def track_pixel_unshuffle(tracker: ChannelTracker, node: fx.Node) -> Layout:
    axis = tracker.get_rank(node) - 3
    ids = tracker.resolve_channels(node, get_first_input(node), axis)
    return Layout(axis, ids.repeat(get_arguments(node)["downscale_factor"] ** 2))
