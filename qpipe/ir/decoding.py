"""Finds, by structure, the part of a graph that decodes predictions. It mixes units, so it stays in float."""

from torch import fx

from qpipe.ir.layers import is_stored_layer
from qpipe.ir.model import Model
from qpipe.ir.operators import get_first_input, get_operator_name

_LAYOUT_OPERATORS = frozenset({"flatten", "permute", "reshape", "squeeze", "transpose", "unflatten", "unsqueeze"})


def find_decoding_tail(model: Model) -> set[fx.Node]:
    """Return the nodes that no layer follows, and last layers that only take the expected value of a softmax."""
    body: set[fx.Node] = set()
    for node in reversed(model.graph.nodes):
        is_layer = is_stored_layer(node) or "integer" in node.meta
        if node in body or (is_layer and not _reads_softmax(node)):
            body.add(node)
            # A size does not depend on the values of the tensor that it was read from.
            if get_operator_name(node) != "sym_size":
                body.update(node.all_input_nodes)
    return set(model.graph.nodes) - body


def _reads_softmax(layer: fx.Node) -> bool:
    source = get_first_input(layer)
    while get_operator_name(source) in _LAYOUT_OPERATORS:
        source = get_first_input(source)
    return get_operator_name(source) == "softmax"
