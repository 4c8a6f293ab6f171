"""The shape of every tensor in a graph, found by running it."""

import hashlib
import re
from typing import Any

import torch
from torch import Tensor, fx

from qpipe.ir.model import Model
from qpipe.ir.operators import get_qualified_name

Shapes = dict[fx.Node, torch.Size]


@torch.no_grad()
def trace_shapes(model: Model, batch_size: int = 2, floats_only: bool = False) -> Shapes:
    """Return the shape of each node whose value is a tensor.

    Args:
        model: A model in eval mode.
        batch_size: The batch size to run at.
        floats_only: Whether to leave out integer and boolean tensors.
    """
    shapes: Shapes = {}

    def record_shape(node: fx.Node, value: Any) -> None:
        if isinstance(value, Tensor) and (value.is_floating_point() or not floats_only):
            shapes[node] = value.shape

    model.run(model.create_sample_inputs(batch_size), record_shape)
    return shapes


def hash_architecture(model: Model) -> str:
    """Return a hash of all that the model's speed and size depend on: its operators and shapes, but not its values."""
    nodes = [(node.name, get_qualified_name(node.target), node.args, node.kwargs) for node in model.graph.nodes]
    tensor_shapes = sorted((name, tuple(tensor.shape)) for name, tensor in model.named_tensors())
    inputs = [(spec.shape, spec.free, spec.dtype) for spec in model.signature.inputs]
    # Brackets are removed because saving turns tuples into lists.
    description = re.sub(r"[\[\](),]", "", repr([nodes, tensor_shapes, inputs]))
    return hashlib.sha256(description.encode()).hexdigest()
