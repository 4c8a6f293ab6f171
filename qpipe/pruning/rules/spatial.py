"""Operators that work along some axes and leave the others unchanged: pooling, padding, resizing and reductions."""

from collections.abc import Iterable

from torch import fx

from qpipe.ir.operators import get_arguments, get_first_input, get_operator_name
from qpipe.pruning.tracker import ChannelTracker, Layout, NoRuleError, ResultLayouts, describe_node, register_rule

_WINDOW_OPERATORS = (
    "max_pool",
    "avg_pool",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "reflection_pad",
    "replication_pad",
)
_UPSAMPLING_MODES = ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d")


@register_rule(*(f"{name}{rank}d" for name in _WINDOW_OPERATORS for rank in (1, 2, 3)))
@register_rule(*(f"upsample_{mode}" for mode in _UPSAMPLING_MODES))
def track_spatial_operator(tracker: ChannelTracker, node: fx.Node) -> ResultLayouts:
    spatial_rank = int(get_operator_name(node)[-2])  # the names end in 1d, 2d or 3d
    layout = _propagate_layout(tracker, node, range(-spatial_rank, 0))
    return _repeat_for_results(tracker, node, layout)


@register_rule("pad", "constant_pad_nd")
def track_padding(tracker: ChannelTracker, node: fx.Node) -> Layout | None:
    # `pad` holds two sizes for each axis, starting from the last axis.
    padded_axes = [-1 - index // 2 for index, size in enumerate(get_arguments(node)["pad"]) if size]
    return _propagate_layout(tracker, node, padded_axes)


@register_rule("softmax", "_softmax", "log_softmax", "cumsum", "flip", "roll", "index_select")
def track_axis_operator(tracker: ChannelTracker, node: fx.Node) -> Layout | None:
    return _propagate_layout(tracker, node, _get_operator_axes(tracker, node))


@register_rule("mean", "sum", "amax", "amin", "max", "min", "var", "std", "var_mean", "linalg_vector_norm", "logsumexp")
def track_reduction(tracker: ChannelTracker, node: fx.Node) -> ResultLayouts:
    reduced_axes = _get_operator_axes(tracker, node)
    layout = _propagate_layout(tracker, node, reduced_axes)
    if layout and not get_arguments(node).get("keepdim"):
        layout = Layout(layout.axis - sum(axis < layout.axis for axis in reduced_axes), layout.ids)
    return _repeat_for_results(tracker, node, layout)


@register_rule("sym_size")
def track_size_query(tracker: ChannelTracker, node: fx.Node) -> None:
    _propagate_layout(tracker, node, [get_arguments(node)["dim"]])


def _propagate_layout(tracker: ChannelTracker, node: fx.Node, operator_axes: Iterable[int]) -> Layout | None:
    """Return the layout of the node's input, or pin its channels if their axis is among `operator_axes`."""
    source = get_first_input(node)
    if any(tracker.layouts.get(operand) for operand in node.all_input_nodes[1:]):
        raise NoRuleError
    layout = tracker.get_layout(source)
    if layout and layout.axis in {axis % tracker.get_rank(source) for axis in operator_axes}:
        tracker.pin_value(source, f"{describe_node(node)} mixes channels")
        return None
    return layout


def _repeat_for_results(tracker: ChannelTracker, node: fx.Node, layout: Layout | None) -> ResultLayouts:
    """An operator that returns a tuple gives values and their indices, or a variance and a mean."""
    return layout if node in tracker.shapes else [layout, layout]


def _get_operator_axes(tracker: ChannelTracker, node: fx.Node) -> list[int]:
    """Return the non-negative axes in the node's `dim` or `dims`, or all axes if it names none."""
    arguments = get_arguments(node)
    rank = tracker.get_rank(get_first_input(node))
    axes = arguments.get("dim", arguments.get("dims"))
    if isinstance(axes, int):
        axes = [axes]
    return [axis % max(rank, 1) for axis in axes or range(rank)]
