"""A mean over the image becomes a global average pool. ONNX's ReduceMean has no integer kernel."""

from qpipe.ir.model import Model
from qpipe.ir.operators import aten, get_arguments, get_first_input, insert_before
from qpipe.ir.shapes import trace_shapes
from qpipe.passes.graph_pass import graph_pass


@graph_pass
def replace_spatial_means(model: Model) -> None:
    """Replace each mean over the height and width of a 4-d tensor with `adaptive_avg_pool2d`.

    Requires: the model is in eval mode.
    Ensures: the outputs are unchanged, and no such mean remains.
    """
    nodes = model.graph.find_nodes(op="call_function", target=aten.mean.dim)
    shapes = trace_shapes(model) if nodes else {}
    for node in nodes:
        source = get_first_input(node)
        input_rank = len(shapes[source])
        reduced_axes = sorted(axis % input_rank for axis in get_arguments(node)["dim"] or ())
        if input_rank != 4 or reduced_axes != [2, 3]:
            continue
        replacement = insert_before(node, aten.adaptive_avg_pool2d.default, source, [1, 1])
        if len(shapes[node]) != 4:
            replacement = insert_before(node, aten.flatten.using_ints, replacement, 1)
        shapes[replacement] = shapes[node]  # another mean may read it
        node.replace_all_uses_with(replacement)
        model.graph.erase_node(node)
