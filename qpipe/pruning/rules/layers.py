"""Convolutions and linear layers, which consume channels and create new ones."""

from torch import fx

from qpipe.ir.layers import get_channel_axis, get_group_count, get_layer_kind
from qpipe.ir.operators import get_arguments, get_first_input
from qpipe.pruning.tracker import ChannelTracker, Layout, register_rule

# Removing whole groups keeps the others at a width that their kernel runs fast, but with fewer it is too coarse.
_MIN_GROUP_COUNT_FOR_GROUP_REMOVAL = 4


@register_rule("linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def track_layer(tracker: ChannelTracker, node: fx.Node) -> Layout:
    arguments = get_arguments(node)
    weight = arguments["weight"]
    group_count = get_group_count(node)
    is_transposed = get_layer_kind(node) == "transposed"
    axis = get_channel_axis(node, tracker.get_rank(node))
    input_ids = tracker.resolve_channels(node, get_first_input(node), axis)
    output_ids = tracker.allocate_channels(tracker.shapes[node][axis])
    input_ids_by_group = input_ids.reshape(group_count, -1)
    output_ids_by_group = output_ids.reshape(group_count, -1)
    tracker.bind_tensor(node, arguments["bias"], 0, output_ids, "shift")

    is_depthwise = 1 < group_count == len(input_ids)
    if is_depthwise or group_count >= _MIN_GROUP_COUNT_FOR_GROUP_REMOVAL:
        # Whole groups are removed, each with its inputs and outputs.
        tracker.tie_channels(input_ids_by_group[:, :1], input_ids_by_group)
        tracker.tie_channels(input_ids_by_group[:, :1], output_ids_by_group)
        tracker.bind_tensor(node, weight, 0, input_ids if is_transposed else output_ids, "filter")
        tracker.bind_size_argument(node, "groups", input_ids_by_group[:, 0])
        return Layout(axis, output_ids)

    # Every group loses the same indices.
    tracker.tie_channels(input_ids_by_group[:1], input_ids_by_group)
    tracker.tie_channels(output_ids_by_group[:1], output_ids_by_group)
    if is_transposed:
        tracker.bind_tensor(node, weight, 1, output_ids_by_group[0], "filter")
        tracker.bind_tensor(node, weight, 0, input_ids, "column")
    else:
        tracker.bind_tensor(node, weight, 0, output_ids, "filter")
        tracker.bind_tensor(node, weight, 1, input_ids_by_group[0], "column")
    tracker.consumers.append((node, Layout(axis, input_ids)))
    return Layout(axis, output_ids)
