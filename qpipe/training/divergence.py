"""Finds out why a loss or its gradient is not finite."""

from typing import Any

import torch
from torch import Tensor, fx

from qpipe.ir.model import Model
from qpipe.ir.operators import get_module_name, get_operator_name
from qpipe.passes.constant_folding import find_constant_nodes
from qpipe.tasks.loading import Batch
from qpipe.training.objective import Objective


def diagnose_divergence(objective: Objective, batch: Batch, learning_rate: float) -> str | None:
    """Return a message that names the first value that is not finite on `batch`, or None if all are finite."""
    if not all(tensor.isfinite().all() for tensor in batch.inputs):
        file_name = batch.samples[0].path.name
        subject = f"The batch '{file_name}'" if file_name else "The batch"
        return f"{subject} holds NaN or infinity. Check the data."

    advice = f"Decrease `lr` (now {learning_rate:g})."
    node = _find_first_non_finite_node(objective.student, batch)
    loss = objective(batch)
    if loss.isfinite():
        parameter_name = _find_non_finite_gradient(objective.student, loss)
        return parameter_name and f"The loss is finite, but the gradient of '{parameter_name}' is not. {advice}"
    if node is None:
        return f"The model's outputs are finite, but the loss is {loss.item()}. Check `loss`. {advice}"
    is_stored_tensor = node.op == "get_attr"
    location = f"'{node.target}'" if is_stored_tensor else f"'{get_module_name(node)}' ({get_operator_name(node)})"
    return f"The first value that is not finite is in {location}. {advice}"


@torch.no_grad()
def _find_first_non_finite_node(model: Model, batch: Batch) -> fx.Node | None:
    constant_nodes = find_constant_nodes(model)
    non_finite_nodes: list[fx.Node] = []

    def check_value(node: fx.Node, value: Any) -> None:
        if not isinstance(value, Tensor):
            return
        # A constant or a mask may hold infinities on purpose.
        allows_infinity = node in constant_nodes or get_operator_name(node) in ("masked_fill", "where")
        is_invalid = value.isnan() if allows_infinity else ~value.isfinite()
        if is_invalid.any():
            non_finite_nodes.append(node)

    model.run(batch.inputs, check_value)
    return next(iter(non_finite_nodes), None)


def _find_non_finite_gradient(model: Model, loss: Tensor) -> str | None:
    """Return the name of the last parameter whose gradient is not finite, where backpropagation meets it first."""
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
    for name, gradient in reversed(list(zip(parameters, gradients, strict=True))):
        if gradient is not None and not gradient.norm().isfinite():
            return name
    return None
