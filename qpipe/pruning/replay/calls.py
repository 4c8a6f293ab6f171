"""Calls a user's module with a graph model's flat inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qpipe._utils import torch_private
from qpipe._utils.errors import QpipeError
from qpipe.ir import structure
from qpipe.ir.capture import copy_module
from qpipe.ir.equivalence import FLOAT_TOLERANCE, compute_relative_error
from qpipe.ir.model import Model
from qpipe.ir.signature import ModelSignature
from qpipe.pruning.replay.errors import ForwardMismatchError

# Gets a module's name, its own `forward`, and the positional and keyword arguments of a call.
Interceptor = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class CallShapes(NamedTuple):
    """The shapes of the floating-point tensors in a module's first call."""

    inputs: list[torch.Size]
    outputs: list[torch.Size]


def copy_in_eval_mode(module: nn.Module) -> nn.Module:
    """Return a deep copy in eval mode."""
    module_copy = copy_module(module)
    module_copy.eval()  # an override of `train` may return None
    return module_copy


def call_module(module: nn.Module, signature: ModelSignature, inputs: Sequence[Tensor]) -> Any:
    """Call `module` with copies of `inputs`, nested and passed as `signature` describes."""
    keyword_arguments = structure.to_keyword_arguments(signature, [tensor.clone() for tensor in inputs])
    positional_arguments = []
    for name in signature.positional:
        if name not in keyword_arguments:
            break
        positional_arguments.append(keyword_arguments.pop(name))
    return module(*positional_arguments, **keyword_arguments)


def run_model(model: Model, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the flat outputs of `model` that its source module returns too."""
    outputs = zip(model.signature.outputs, model.run(inputs), strict=True)
    return [tensor for spec, tensor in outputs if not spec.exposed]


def run_module(module: nn.Module, signature: ModelSignature, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the flat outputs of `module` that correspond to those of `run_model`."""
    return select_outputs(call_module(module, signature, inputs), signature)


@torch.no_grad()
def is_equivalent(model: Model, module: nn.Module, inputs: Sequence[Tensor]) -> bool:
    """Return whether a candidate `module` runs on `inputs` and gives the outputs of `model`."""
    try:
        outputs = run_module(module, model.signature, inputs)
    except Exception:
        return False
    return compute_relative_error(run_model(model, inputs), outputs) <= FLOAT_TOLERANCE


def select_outputs(result: Any, signature: ModelSignature) -> list[Tensor]:
    """Return the tensors in a module's `result` that `signature` lists, which may be fewer after `describe`."""
    named_outputs: list[tuple[str, Tensor]] = []
    has_field_names = isinstance(result, Mapping) or hasattr(result, "_asdict")
    structure.describe_structure(result, named_outputs, "" if has_field_names else "output")
    expected_names = [spec.name for spec in signature.outputs if not spec.exposed]
    if len(named_outputs) < len(expected_names):
        raise QpipeError(f"The module returns {len(named_outputs)} tensors, but the model has {len(expected_names)}.")
    output_by_name = dict(named_outputs)
    if len(named_outputs) > len(expected_names) and output_by_name.keys() >= set(expected_names):
        return [output_by_name[name] for name in expected_names]
    return [tensor for _, tensor in named_outputs[: len(expected_names)]]


def list_float_tensors(value: Any) -> list[Tensor]:
    """Return the floating-point tensors in nested tuples, lists and dicts."""
    tensors: list[Tensor] = []
    torch_private.tree_map_only(Tensor, tensors.append, value)
    return [tensor for tensor in tensors if tensor.is_floating_point()]


@contextmanager
def intercept_calls(root: nn.Module, interceptor: Interceptor) -> Iterator[None]:
    """Route every call of `root` and of its submodules through `interceptor`, which, unlike a hook, can retry it."""

    def forward(name: str, own_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return interceptor(name, own_forward, args, kwargs)

    instance_forwards = {module: vars(module).get("forward") for module in root.modules()}
    for name, module in root.named_modules():
        vars(module)["forward"] = partial(forward, name, module.forward)
    try:
        yield
    finally:
        for module, instance_forward in instance_forwards.items():
            del vars(module)["forward"]
            if instance_forward is not None:
                vars(module)["forward"] = instance_forward


def trace_module_shapes(root: nn.Module, signature: ModelSignature, inputs: Sequence[Tensor]) -> dict[str, CallShapes]:
    """Run `root`, and return the shapes of each submodule that was called, by its name.

    Raises:
        ForwardMismatchError: If the call fails. It names the innermost module that failed and has submodules.
    """
    shapes: dict[str, CallShapes] = {}
    failures: list[tuple[str, Exception]] = []

    def record_shapes(name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        input_shapes = [tensor.shape for tensor in list_float_tensors((args, kwargs))]
        try:
            result = forward(*args, **kwargs)
        except Exception as error:
            if any(True for _ in root.get_submodule(name).children()):
                failures.append((name, error))
            raise
        shapes.setdefault(name, CallShapes(input_shapes, [tensor.shape for tensor in list_float_tensors(result)]))
        return result

    try:
        with intercept_calls(root, record_shapes):
            call_module(root, signature, inputs)
    except Exception as error:
        module_name = next((name for name, failure in failures if failure is error), "")
        raise ForwardMismatchError(module_name, error) from error
    return shapes


@torch.no_grad()
def find_training_error(module: nn.Module, model: Model) -> ForwardMismatchError | None:
    """Run a copy of `module` in train mode on the sample inputs of `model`, and return its failure, if any."""
    module_copy = copy_in_eval_mode(module)
    module_copy.train()
    try:
        trace_module_shapes(module_copy, model.signature, model.create_sample_inputs())
    except ForwardMismatchError as mismatch:
        return ForwardMismatchError(mismatch.module_name, mismatch.error, in_training=True)
    return None
