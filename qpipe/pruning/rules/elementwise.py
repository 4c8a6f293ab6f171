"""Elementwise operators: activations, residual additions and gates."""

from collections.abc import Sequence

from torch import fx

from qpipe.ir.operators import ACTIVATIONS, get_arguments
from qpipe.pruning.tracker import ChannelTracker, Layout, NoRuleError, describe_node, register_rule


def tie_broadcast_operands(
    tracker: ChannelTracker, node: fx.Node, operands: Sequence[fx.Node], rank: int
) -> Layout | None:
    """Tie the channels of `operands`, which broadcast to `rank` axes, and return the layout of the result."""
    tracked_operands = []
    for operand in operands:
        layout = tracker.get_layout(operand)
        if layout and len(layout.ids) > 1:
            tracked_operands.append((operand, layout))
        elif layout and len(layout.ids) == 1:
            tracker.pin_value(operand, f"{describe_node(node)} broadcasts this one channel")
    if not tracked_operands:
        return None

    first_operand, first_layout = tracked_operands[0]
    negative_axis = first_layout.axis - tracker.get_rank(first_operand)  # broadcasting aligns the last axes
    for operand in operands:
        axis = tracker.get_rank(operand) + negative_axis
        if axis >= 0 and tracker.shapes[operand][axis] > 1:
            tracker.tie_channels(first_layout.ids, tracker.resolve_channels(node, operand, axis))
        else:
            tracker.pin_value(operand, f"{describe_node(node)} works along another axis")
    return Layout(rank + negative_axis, first_layout.ids)


@register_rule(*ACTIVATIONS, "dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
@register_rule("_to_copy", "alias", "detach", "expand_as", "masked_fill", "ones_like", "to", "where", "zeros_like")
def track_elementwise(tracker: ChannelTracker, node: fx.Node) -> Layout | None:
    """Also the rule of every operator that PyTorch tags as pointwise."""
    if node not in tracker.shapes:
        raise NoRuleError
    tensor_operands = [operand for operand in node.all_input_nodes if operand in tracker.shapes]
    return tie_broadcast_operands(tracker, node, tensor_operands, tracker.get_rank(node))


@register_rule("type_as")
def track_cast(tracker: ChannelTracker, node: fx.Node) -> Layout | None:
    return tracker.get_layout(node.args[0])


@register_rule("expand")
def track_expand(tracker: ChannelTracker, node: fx.Node) -> Layout | None:
    layout = tie_broadcast_operands(tracker, node, node.all_input_nodes[:1], tracker.get_rank(node))
    if layout and get_arguments(node)["size"][layout.axis] != -1:
        tracker.bind_size_argument(node, "size", layout.ids, layout.axis)
    return layout
