"""A softmax over an inner axis runs over the last one. Runtimes would swap the two axes, which is far slower."""

from qpipe.ir.model import Model
from qpipe.ir.operators import aten, get_arguments, get_first_input, insert_before
from qpipe.ir.shapes import trace_shapes
from qpipe.passes.graph_pass import graph_pass


@graph_pass
def move_softmax_last(model: Model) -> None:
    """Wrap each softmax over an inner axis in permutations that move the axis last and back.

    Requires: the model is in eval mode.
    Ensures: the outputs are unchanged, and every live softmax is over its last axis. The old ones remain as dead code.
    """
    nodes = model.graph.find_nodes(op="call_function", target=aten.softmax.int)
    nodes = [node for node in nodes if get_arguments(node)["dim"] != -1]
    shapes = trace_shapes(model) if nodes else {}
    for node in nodes:
        arguments = get_arguments(node)
        rank = len(shapes[node])
        axis = arguments["dim"] % rank
        if axis == rank - 1:
            continue
        permutation = [*range(axis), *range(axis + 1, rank), axis]
        inverse_permutation = [permutation.index(index) for index in range(rank)]
        permuted = insert_before(node, aten.permute.default, get_first_input(node), permutation)
        probabilities = insert_before(node, aten.softmax.int, permuted, -1, arguments["dtype"])
        restored = insert_before(node, aten.permute.default, probabilities, inverse_permutation)
        node.replace_all_uses_with(restored)
