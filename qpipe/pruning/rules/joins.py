"""Concatenation, splits and slices."""

import math

import numpy as np
from torch import fx

from qpipe.ir.operators import aten, get_arguments, get_first_input, set_arguments
from qpipe.pruning.rules.elementwise import tie_broadcast_operands
from qpipe.pruning.tracker import (
    BoolArray,
    ChannelTracker,
    IntArray,
    Layout,
    NoRuleError,
    ResultLayouts,
    describe_node,
    register_rule,
)


@register_rule("cat", "concat", "concatenate")
def track_concatenation(tracker: ChannelTracker, node: fx.Node) -> Layout | None:
    arguments = get_arguments(node)
    parts = arguments["tensors"]
    rank = tracker.get_rank(node)
    axis = arguments["dim"] % rank
    if any(tracker.get_rank(part) != rank for part in parts):
        raise NoRuleError
    if any(layout and layout.axis == axis for layout in map(tracker.get_layout, parts)):
        return Layout(axis, np.concatenate([_resolve_part_channels(tracker, node, part, axis) for part in parts]))
    return tie_broadcast_operands(tracker, node, node.all_input_nodes, rank)


def _resolve_part_channels(tracker: ChannelTracker, node: fx.Node, part: fx.Node, axis: int) -> IntArray:
    if part in tracker.constants and not tracker.get_layout(part):
        # No filter computes these channels, so they have no importance to be ranked by.
        return tracker.allocate_channels(tracker.shapes[part][axis], f"{describe_node(node)} adds stored channels")
    return tracker.resolve_channels(node, part, axis)


@register_rule("stack")
def track_stack(tracker: ChannelTracker, node: fx.Node) -> Layout | None:
    rank = tracker.get_rank(node)
    layout = tie_broadcast_operands(tracker, node, node.all_input_nodes, rank - 1)
    if layout and get_arguments(node)["dim"] % rank <= layout.axis:
        return Layout(layout.axis + 1, layout.ids)
    return layout


@register_rule("chunk", "split", "split_with_sizes")
def track_split(tracker: ChannelTracker, node: fx.Node) -> list[Layout | None]:
    source = get_first_input(node)
    if node.all_input_nodes != [source]:
        raise NoRuleError
    arguments = get_arguments(node)
    axis = arguments["dim"] % tracker.get_rank(source)
    total_size = tracker.shapes[source][axis]
    if "chunks" in arguments:
        part_sizes = math.ceil(total_size / arguments["chunks"])
    else:
        part_sizes = arguments.get("split_size", arguments.get("split_sizes"))
    has_one_size = isinstance(part_sizes, int)
    boundaries = range(part_sizes, total_size, part_sizes) if has_one_size else np.cumsum(part_sizes)[:-1].tolist()

    layout = tracker.get_layout(source)
    if layout is None or layout.axis != axis:
        return [layout] * (len(boundaries) + 1)
    parts = np.split(layout.ids, boundaries)
    if len({len(ids) for ids in parts}) == 1:
        tracker.equal_splits.append(parts)

    def set_part_sizes(is_kept: BoolArray) -> None:
        node.target = aten.split_with_sizes.default
        node.args = (node.args[0], [int(is_kept[ids].sum()) for ids in parts], axis)
        node.kwargs = {}

    tracker.size_edits.append(set_part_sizes)
    return [Layout(axis, ids) for ids in parts]


@register_rule("getitem")
def track_getitem(tracker: ChannelTracker, node: fx.Node) -> Layout | None:
    layouts = tracker.layouts.get(get_first_input(node))
    _, index = node.args
    return layouts[index] if isinstance(layouts, list) and isinstance(index, int) else None


@register_rule("slice", "narrow")
def track_slice(tracker: ChannelTracker, node: fx.Node) -> Layout | None:
    source = get_first_input(node)
    arguments = get_arguments(node)
    layout = tracker.get_layout(source)
    if layout is None or layout.axis != arguments["dim"] % tracker.get_rank(source):
        return layout
    if node.all_input_nodes != [source] or arguments.get("step", 1) != 1:
        raise NoRuleError
    start, _, _ = slice(arguments["start"], None).indices(len(layout.ids))
    skipped_ids = layout.ids[:start]
    selected_ids = layout.ids[start : start + tracker.shapes[node][layout.axis]]

    def set_bounds(is_kept: BoolArray) -> None:
        new_start = int(is_kept[skipped_ids].sum())
        new_length = int(is_kept[selected_ids].sum())
        if "length" in arguments:
            set_arguments(node, start=new_start, length=new_length)
        else:
            set_arguments(node, start=new_start, end=new_start + new_length)

    tracker.size_edits.append(set_bounds)
    return Layout(layout.axis, selected_ids)


@register_rule("select", "unbind")
def track_axis_removal(tracker: ChannelTracker, node: fx.Node) -> ResultLayouts:
    source = get_first_input(node)
    axis = get_arguments(node)["dim"] % tracker.get_rank(source)
    layout = tracker.get_layout(source)
    if layout and layout.axis == axis:
        raise NoRuleError
    if layout and layout.axis > axis:
        layout = Layout(layout.axis - 1, layout.ids)
    return layout if node in tracker.shapes else [layout] * tracker.shapes[source][axis]
