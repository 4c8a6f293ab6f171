"""Folds computed weights into stored tensors, which pruning can slice, and records where each came from."""

from torch import fx

from qpipe.ir.history import FoldedConstant
from qpipe.ir.model import Model
from qpipe.ir.operators import get_first_input, get_operator_name
from qpipe.passes.constant_folding import find_constant_nodes, fold_constants

# These keep the order of the elements, provided that they keep their number.
_RESHAPING_OPERATORS = frozenset(
    {"alias", "detach", "expand", "flatten", "reshape", "slice", "squeeze", "to", "unflatten", "unsqueeze"}
)


def fold_computed_weights(model: Model) -> None:
    """Fold the constants that are not much larger than their sources, in place, and record them in the history."""
    constants = find_constant_nodes(model)
    sizes = {name: tensor.numel() for name, tensor in model.named_tensors()}
    source_names: dict[fx.Node, set[str]] = {}
    reshaped_nodes: set[fx.Node] = set()
    for node in model.graph.nodes:
        if node.op == "get_attr":
            source_names[node] = {str(node.target)}
            reshaped_nodes.add(node)
        elif node in constants:
            source_names[node] = set().union(*(source_names[operand] for operand in node.all_input_nodes))
            if get_operator_name(node) in _RESHAPING_OPERATORS and get_first_input(node) in reshaped_nodes:
                reshaped_nodes.add(node)
    node_by_folded_name = {f"folded.{node.name}": node for node in source_names}

    fold_constants(model, may_grow=False)

    records = dict(model.history.folded_constants)
    for name, tensor in model.named_tensors():
        if name in node_by_folded_name and name not in sizes:
            node = node_by_folded_name[name]
            sources = tuple(sorted(source_names[node]))
            is_reshape = node in reshaped_nodes and [sizes[source] for source in sources] == [tensor.numel()]
            records[name] = FoldedConstant(sources=sources, shape=tuple(tensor.shape), is_reshape=is_reshape)
    model.history = model.history.replace(folded_constants=records)
