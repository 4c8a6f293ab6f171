"""Constant folding: a value that does not depend on the inputs is computed once."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from qpipe.ir.model import Model
from qpipe.passes.graph_pass import graph_pass

# A constant counts as grown beyond this multiple of its largest source. It admits the concatenated biases of queries,
# keys and values, and not a position bias that is gathered from a table.
_MAX_GROWTH_FACTOR = 3


def find_constant_nodes(model: Model) -> set[fx.Node]:
    """Return the nodes whose value does not depend on the inputs."""
    constants: set[fx.Node] = set()
    for node in model.graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if node.op in ("get_attr", "call_function") and not is_random and constants.issuperset(node.all_input_nodes):
            constants.add(node)
    return constants


@graph_pass
def fold_constants(model: Model, may_grow: bool = True) -> None:
    """Store computed constants, such as standardized weights or a frozen BatchNorm's scale, as tensors.

    Requires: the model is in eval mode.
    Ensures: the outputs are unchanged, and there is no dead code. A constant that derives from a parameter is one.

    Args:
        model: The model to edit.
        may_grow: Whether to store a constant that is much larger than the tensors it is computed from.
    """
    constants = find_constant_nodes(model)
    learnable_nodes: set[fx.Node] = set()
    largest_source_sizes: dict[fx.Node, int] = {}
    tensors: dict[fx.Node, Tensor] = {}
    scalars: dict[fx.Node, float] = {}

    def record_constant(node: fx.Node, value: Any) -> None:
        if node not in constants:
            return
        if isinstance(value, int | float):
            scalars[node] = value
        if isinstance(value, nn.Parameter) or not learnable_nodes.isdisjoint(node.all_input_nodes):
            learnable_nodes.add(node)
        if node.op == "get_attr":
            largest_source_sizes[node] = value.numel() if value.is_floating_point() else 0
            return
        source_size = max((largest_source_sizes[source] for source in node.all_input_nodes), default=0)
        largest_source_sizes[node] = source_size
        has_variable_user = not constants.issuperset(node.users)
        if not (isinstance(value, Tensor) and has_variable_user):
            return
        if may_grow or value.numel() <= _MAX_GROWTH_FACTOR * source_size:
            tensors[node] = value.clone(memory_format=torch.contiguous_format)

    model.run(model.create_sample_inputs(1), record_constant)
    scalar_users = {user for node in scalars for user in node.users}
    for user in scalar_users:
        user.args = fx.map_arg(user.args, lambda source: scalars.get(source, source))
        user.kwargs = fx.map_arg(user.kwargs, lambda source: scalars.get(source, source))
    for node, tensor in tensors.items():
        if node in learnable_nodes and tensor.is_floating_point():
            tensor = nn.Parameter(tensor)
        node.replace_all_uses_with(model.add_tensor(f"folded.{node.name}", tensor))
    model.remove_dead_code()
