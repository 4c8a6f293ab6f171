"""Nested arguments and results, described as JSON so that a saved model needs no user code.

A description is `{"tensor": index}`, `{"constant": value}`, or `{"tuple" | "list" | "dict" | "record": children}`.
A record is a named tuple; dataclasses and other mappings come back as plain dicts.
"""

import dataclasses
from collections import namedtuple
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from qpipe._utils.errors import QpipeError
from qpipe.ir.signature import InputSpec, ModelSignature

# By axis, what `resized` sample inputs add to the height and the width: multiples of every usual stride.
_SIZE_INCREMENTS = {2: 64, 3: 128}


def describe_structure(value: Any, tensors: list[tuple[str, Tensor]], name: str) -> dict[str, Any]:
    """Describe `value`, and append each tensor in it to `tensors` under `name` joined with its path."""
    if isinstance(value, Tensor):
        tensors.append((name, value))
        return {"tensor": len(tensors) - 1}
    if value is None or isinstance(value, bool | int | float | str):
        return {"constant": value}
    kind, children = _get_children(value, name)
    prefix = f"{name}_" if name else ""
    return {kind: [[key, describe_structure(child, tensors, f"{prefix}{key}")] for key, child in children.items()]}


def flatten_structure(description: Mapping[str, Any], value: Any, name: str) -> list[Tensor]:
    """Return the tensors of `value`, which must nest as `description` says. Errors call it `name`."""
    ((kind, content),) = description.items()
    if kind == "tensor":
        if not isinstance(value, Tensor):
            raise QpipeError(f"'{name}' must be a tensor, not {type(value).__name__}.")
        return [value]
    if kind == "constant":
        if value != content:
            raise QpipeError(f"The model was captured with {name}={content!r}; capture it again for {value!r}.")
        return []
    _, children = _get_children(value, name)
    expected_keys = [key for key, _ in content]
    if set(children) != set(expected_keys):
        raise QpipeError(f"'{name}' must have the entries {expected_keys}, not {list(children)}.")
    tensors = []
    for key, child_description in content:
        tensors += flatten_structure(child_description, children[key], f"{name}[{key!r}]")
    return tensors


def unflatten_structure(description: Mapping[str, Any], tensors: Sequence[Any]) -> Any:
    """Return the value that `description` describes, filled with `tensors`."""
    ((kind, content),) = description.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "constant":
        return content
    children = {key: unflatten_structure(child, tensors) for key, child in content}
    if kind == "dict":
        return children
    if kind == "record":
        return _get_record_class(tuple(children))(**children)
    return tuple(children.values()) if kind == "tuple" else list(children.values())


def flatten_call(signature: ModelSignature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the tensors of a call in the graph's order, checked against `signature`."""
    arguments = dict(zip(signature.positional, args, strict=False))
    arguments.update(kwargs)
    if len(arguments) != len(args) + len(kwargs) or set(arguments) != set(signature.arguments):
        raise QpipeError(
            f"The model takes the arguments {list(signature.arguments)}, "
            f"but got {len(args)} by position and {list(kwargs)} by name."
        )
    tensors = []
    for name, description in signature.arguments.items():
        tensors += flatten_structure(description, arguments[name], name)
    for spec, tensor in zip(signature.inputs, tensors, strict=True):
        _check_shape(spec, tensor)
    return tensors


def flatten_batch(signature: ModelSignature, batch: Any) -> list[Tensor]:
    """Like `flatten_call`, for a tuple of arguments, a dict of them or a single one. A loader's labels are dropped."""
    names = list(signature.arguments)
    if isinstance(batch, Mapping) and set(names) <= set(batch):
        return flatten_call(signature, (), {name: batch[name] for name in names})
    if isinstance(batch, tuple | list):
        takes_one_container = len(names) == 1 and "tensor" not in signature.arguments[names[0]]
        is_that_container = takes_one_container and isinstance(batch[0], Tensor)
        if not is_that_container:
            return flatten_call(signature, (), dict(zip(names, batch, strict=False)))
    return flatten_call(signature, (), {names[0]: batch})


def to_keyword_arguments(signature: ModelSignature, tensors: Sequence[Tensor]) -> dict[str, Any]:
    """Return flat inputs as the keyword arguments that they came from."""
    return {name: unflatten_structure(description, tensors) for name, description in signature.arguments.items()}


def create_sample_inputs(signature: ModelSignature, batch_size: int, resized: bool = False) -> list[Tensor]:
    """Return seeded random inputs of the signature's shapes, dtypes and ranges.

    Args:
        signature: Describes the inputs.
        batch_size: The size of a dynamic batch axis.
        resized: Whether a dynamic height and width differ from those of the example.
    """
    generator = torch.Generator().manual_seed(batch_size)
    inputs = []
    for spec in signature.inputs:
        shape = [batch_size if size is None else size for size in spec.shape]
        if resized:
            for axis in spec.free:
                shape[axis] += _SIZE_INCREMENTS[axis]
        values = spec.low + torch.rand(shape, generator=generator) * (spec.high - spec.low)
        dtype = getattr(torch, spec.dtype)
        if not dtype.is_floating_point:
            values = values.round()
        inputs.append(values.to(dtype))
    return inputs


def resize_batch(tensor: Tensor, count: int) -> Tensor:
    """Return `tensor` truncated or repeated to `count` rows."""
    return tensor[torch.arange(count) % len(tensor)]


def _check_shape(spec: InputSpec, tensor: Tensor) -> None:
    fixed_sizes = {axis: size for axis, size in enumerate(spec.shape) if size is not None and axis not in spec.free}
    if tensor.dim() == len(spec.shape) and all(tensor.shape[axis] == size for axis, size in fixed_sizes.items()):
        return
    expected_shape = ["batch" if size is None else size for size in spec.shape]
    raise QpipeError(
        f"Input '{spec.name}' has shape {list(tensor.shape)}, but the model was captured for {expected_shape}."
    )


def _get_children(value: Any, name: str) -> tuple[str, Mapping[Any, Any]]:
    """Return the kind of container that `value` is, and its items by key."""
    if isinstance(value, Mapping):
        return "dict", value
    if dataclasses.is_dataclass(value):
        return "dict", {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return "record", value._asdict()
    if isinstance(value, tuple):
        return "tuple", dict(enumerate(value))
    if isinstance(value, list):
        return "list", dict(enumerate(value))
    raise QpipeError(
        f"'{name or 'output'}' is a {type(value).__name__}. Use tensors, numbers, strings, tuples, lists or dicts."
    )


@cache
def _get_record_class(field_names: tuple[str, ...]) -> Any:
    return namedtuple("Record", field_names)
