"""Calls for the inside of a `forward` that shape its exported file. Outside capture they change nothing."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.fx import traceback

from qpipe._utils.errors import QpipeError

ANNOTATION_PREFIX = "qpipe.annotation."

NamedTensors = list[tuple[str, Tensor]]

# None unless `capture` is calling the model.
_exposed_outputs: ContextVar[NamedTensors | None] = ContextVar("exposed_outputs", default=None)


class NeedsGradientsError(Exception):
    """The model takes a gradient, so capture cannot run it under `no_grad`."""


@contextmanager
def collect_exposed_outputs() -> Iterator[NamedTensors]:
    """Enable this module's functions, and yield the list to which `as_output` appends."""
    exposed_outputs: NamedTensors = []
    token = _exposed_outputs.set(exposed_outputs)
    try:
        yield exposed_outputs
    finally:
        _exposed_outputs.reset(token)


@contextmanager
def annotate(**metadata: Any) -> Iterator[None]:
    """Attach metadata to the ONNX nodes that are made inside this block.

    Args:
        **metadata: The entries. Values other than strings are stored as JSON.
    """
    if _exposed_outputs.get() is None:
        yield
        return
    entries = {}
    for key, value in metadata.items():
        entries[ANNOTATION_PREFIX + key] = value if isinstance(value, str) else json.dumps(value)
    with traceback.annotate(entries):
        yield


def as_output(name: str, value: Tensor) -> Tensor:
    """Make a tensor a further output of the exported file.

    Args:
        name: The output's name in the file.
        value: The tensor.

    Returns:
        `value`, unchanged.
    """
    exposed_outputs = _exposed_outputs.get()
    if exposed_outputs is not None:
        if any(name == existing_name for existing_name, _ in exposed_outputs):
            raise QpipeError(f"as_output: the name '{name}' is used twice.")
        exposed_outputs.append((name, value.clone()))  # the caller may go on to change it in place
    return value


def grad(
    output: Tensor, inputs: Tensor | Sequence[Tensor], grad_output: Tensor | None = None, **options: Any
) -> tuple[Tensor, ...]:
    """Compute `torch.autograd.grad`, in a form that exports as standard operators.

    Args:
        output: The tensor to differentiate.
        inputs: The tensors to differentiate it with respect to.
        grad_output: The gradient of `output`. It defaults to ones.
        **options: Passed to `torch.autograd.grad`, where `retain_graph` defaults to True.

    Returns:
        One gradient for each of `inputs`.
    """
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if grad_output is None:
        grad_output = torch.ones_like(output)
    if _exposed_outputs.get() is not None:
        if torch.compiler.is_exporting():
            return tuple(_mark_gradient(output, source, grad_output) for source in inputs)
        if not torch.is_grad_enabled():
            raise NeedsGradientsError
    options.setdefault("retain_graph", True)
    return torch.autograd.grad(output, inputs, grad_output, **options)


@torch.library.custom_op("qpipe::gradient", mutates_args=())
def _mark_gradient(output: Tensor, source: Tensor, grad_output: Tensor) -> Tensor:
    """The placeholder of a gradient, which ir/gradients.py replaces with its operators."""
    raise QpipeError("A gradient was not expanded at capture.")


_mark_gradient.register_fake(lambda output, source, grad_output: torch.empty_like(source))
GRADIENT_PLACEHOLDER = torch.ops.qpipe.gradient.default
