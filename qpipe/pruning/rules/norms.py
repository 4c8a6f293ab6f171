"""Normalization, and other operators with a stored value for each channel."""

from torch import fx

from qpipe.ir.operators import get_arguments, get_first_input
from qpipe.pruning.tracker import ChannelTracker, Layout, TensorRole, describe_node, register_rule

_ROLE_BY_ARGUMENT: dict[str, TensorRole] = {
    "weight": "scale",
    "bias": "shift",
    "running_mean": "entry",
    "running_var": "entry",
}


@register_rule("batch_norm", "instance_norm")
def track_channel_norm(tracker: ChannelTracker, node: fx.Node) -> Layout:
    ids = tracker.resolve_channels(node, get_first_input(node), 1)
    arguments = get_arguments(node)
    for name, role in _ROLE_BY_ARGUMENT.items():
        tracker.bind_tensor(node, arguments.get(name), 0, ids, role)
    return Layout(1, ids)


@register_rule("group_norm")
def track_group_norm(tracker: ChannelTracker, node: fx.Node) -> Layout:
    """A group's statistics depend on all of its channels, so only whole groups are removed."""
    layout = track_channel_norm(tracker, node)
    ids_by_group = layout.ids.reshape(get_arguments(node)["num_groups"], -1)
    tracker.tie_channels(ids_by_group[:, :1], ids_by_group)
    tracker.bind_size_argument(node, "num_groups", ids_by_group[:, 0])
    if len(ids_by_group) == 1:
        tracker.pin_channels(layout.ids, f"{describe_node(node)} takes its statistics over all channels")
    return layout


@register_rule("layer_norm", "rms_norm")
def track_layer_norm(tracker: ChannelTracker, node: fx.Node) -> Layout | None:
    source = get_first_input(node)
    layout = tracker.get_layout(source)
    first_normalized_axis = tracker.get_rank(node) - len(get_arguments(node)["normalized_shape"])
    if layout and layout.axis >= first_normalized_axis:
        tracker.pin_value(source, f"{describe_node(node)} takes its statistics over all channels")
    for operand in node.all_input_nodes[1:]:
        tracker.pin_value(operand, f"{describe_node(node)} has computed weights")
    return layout


@register_rule("prelu")
def track_prelu(tracker: ChannelTracker, node: fx.Node) -> Layout | None:
    source = get_first_input(node)
    slopes = get_arguments(node)["weight"]
    if tracker.shapes[slopes].numel() == 1:
        return tracker.get_layout(source)
    ids = tracker.resolve_channels(node, source, 1)
    tracker.bind_tensor(node, slopes, 0, ids, "entry")
    return Layout(1, ids)
