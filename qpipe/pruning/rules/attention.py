"""Matrix products and attention. Heads lie on a batch axis of these operators, and are tied across the operands."""

from torch import fx

from qpipe.ir.operators import get_arguments
from qpipe.pruning.rules.elementwise import tie_broadcast_operands
from qpipe.pruning.tracker import ChannelTracker, Layout, NoRuleError, describe_node, register_rule


@register_rule("matmul", "bmm", "mm", "scaled_dot_product_attention")
def track_matrix_product(tracker: ChannelTracker, node: fx.Node) -> Layout | None:
    operands = node.all_input_nodes
    arguments = get_arguments(node)
    rank = tracker.get_rank(node)
    if any(tracker.get_rank(operand) < 2 for operand in operands) or arguments.get("enable_gqa"):
        raise NoRuleError
    layouts = {operand: layout for operand in operands if (layout := tracker.get_layout(operand))}
    if all(layout.axis < tracker.get_rank(operand) - 2 for operand, layout in layouts.items()):
        return tie_broadcast_operands(tracker, node, operands, rank)

    # The last operand's columns become the result's columns. Every other matrix axis is summed over or shared.
    last_operand = node.args[2 if "value" in arguments else 1]
    result_layout = None
    for operand, layout in layouts.items():
        is_column_axis = layout.axis == tracker.get_rank(operand) - 1
        if operand is last_operand and node.args.count(operand) == 1 and is_column_axis:
            result_layout = Layout(rank - 1, layout.ids)
        else:
            tracker.pin_value(operand, f"{describe_node(node)} sums over these channels")
    return result_layout
