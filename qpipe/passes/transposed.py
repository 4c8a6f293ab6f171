"""A transposed convolution whose windows do not overlap becomes a sub-pixel convolution (Shi et al., 2016)."""

from torch import fx

from qpipe.ir.convolutions import get_size_pair
from qpipe.ir.layers import get_bias, get_group_count, is_stored_layer
from qpipe.ir.model import Model
from qpipe.ir.operators import ACTIVATIONS, aten, get_arguments, get_operator_name, insert_after
from qpipe.passes.graph_pass import graph_pass


@graph_pass
def replace_transposed_convolutions(model: Model) -> None:
    """Replace each ungrouped transposed convolution whose stride is its kernel size with a pointwise one and a shuffle.

    Requires: no sparsity pattern has to be kept.
    Ensures: the outputs are unchanged. An activation that directly followed the layer still does, so that it fuses.
    """
    for layer in model.graph.find_nodes(op="call_function", target=aten.conv_transpose2d.input):
        if not is_stored_layer(layer) or get_group_count(layer) > 1:
            continue
        weight = model.get_operand(layer, "weight")
        input_count, output_count, height, width = weight.shape
        geometry = [get_size_pair(layer, name) for name in ("stride", "padding", "output_padding", "dilation")]
        if geometry != [[height, width], [0, 0], [0, 0], [1, 1]]:
            continue
        model.set_operand(layer, "bias", get_bias(model, layer).repeat(height * width))
        model.set_operand(layer, "weight", weight.permute(2, 3, 1, 0).reshape(-1, input_count, 1, 1))
        arguments = get_arguments(layer)
        layer.target = aten.conv2d.default
        layer.args = (arguments["input"], arguments["weight"], arguments["bias"])
        layer.kwargs = {}

        first_user, *other_users = layer.users
        has_fused_activation = not other_users and get_operator_name(first_user) in ACTIVATIONS
        _insert_pixel_shuffle(first_user if has_fused_activation else layer, height, width, output_count)


def _insert_pixel_shuffle(source: fx.Node, height: int, width: int, channel_count: int) -> None:
    """Make the users of `source` read its channels as windows of `height` x `width` pixels."""
    users = list(source.users)
    # With channels last, as integer kernels keep them, the shuffle moves whole rows of a window at once.
    value = insert_after(source, aten.permute.default, source, [0, 2, 3, 1])
    value = insert_after(value, aten.unflatten.int, value, 3, [height, width * channel_count])
    value = insert_after(value, aten.transpose.int, value, 2, 3)
    value = insert_after(value, aten.flatten.using_ints, value, 1, 2)
    value = insert_after(value, aten.unflatten.int, value, 3, [width, channel_count])
    value = insert_after(value, aten.flatten.using_ints, value, 2, 3)
    value = insert_after(value, aten.permute.default, value, [0, 3, 1, 2])
    for user in users:
        user.replace_input_with(source, value)
