"""`capture`: any module becomes a Model, and is checked against its source."""

import copy
import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qpipe._utils.errors import QpipeError
from qpipe.ir import annotations, structure
from qpipe.ir.annotations import NamedTensors
from qpipe.ir.canonical import canonicalize
from qpipe.ir.capture_errors import explain_capture_error, summarize_error
from qpipe.ir.equivalence import assert_equivalent
from qpipe.ir.model import Model, unwrap_parallel_module
from qpipe.ir.signature import InputSpec, ModelSignature, OutputSpec

# Tracing specializes on a batch size of 1, and likewise on the size that a model cached in its last call.
_TRACED_BATCH_SIZES = (2, 3)
_SPATIAL_AXES = (2, 3)


def capture(
    module: nn.Module, example_inputs: Sequence[Any] | Mapping[str, Any] | Tensor, *, dynamic_size: bool = False
) -> Model:
    """Capture a module in eval mode, and check that the graph computes the same.

    The first axis of the inputs becomes a dynamic batch where the model allows it. Other sizes are fixed.

    Args:
        module: The module, which is left unchanged.
        example_inputs: A tuple of arguments, a dict of keyword arguments, or one tensor.
        dynamic_size: Whether the height and width of inputs with four axes are dynamic too.

    Returns:
        A model in eval mode, with its own copy of the tensors.
    """
    module = unwrap_parallel_module(module)
    if isinstance(module, Model):
        return module.copy()
    tracer = _Tracer(module, example_inputs, dynamic_size)

    last_error: Exception | None = None
    for is_batched, batch_size in _list_batch_hypotheses(tracer.examples):
        try:
            model = tracer.trace_model(is_batched, batch_size)
        except Exception as error:
            last_error = error
            continue
        if last_error and not any(is_batched):
            fixed_size = _get_leading_size(tracer.examples)
            message = f"The model only works with a fixed batch of {fixed_size}: {summarize_error(last_error)}"
            warnings.warn(message, stacklevel=2)
        return model

    assert last_error is not None
    if isinstance(last_error, QpipeError):
        raise last_error
    raise QpipeError(explain_capture_error(last_error, type(module).__name__, dynamic_size)) from last_error


@dataclass(frozen=True)
class _CallResult:
    structure: dict[str, Any]  # how the return value nests around its tensors
    returned: NamedTensors
    exposed: NamedTensors  # by `as_output`

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in self.returned + self.exposed]


class _FlatModule(nn.Module):
    """Calls its own copy of a module with flat tensors in and out."""

    def __init__(self, module: nn.Module, arguments: Mapping[str, Any], positional_count: int) -> None:
        super().__init__()
        # Tracing shares storage with its source, and can leave fake tensors behind in it.
        self.source = copy_module(module).eval()
        self.arguments = arguments
        self.positional_count = positional_count

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        return self._call_source(tensors).tensors

    def call_eagerly(self, tensors: Sequence[Tensor]) -> _CallResult:
        """Call the source on copies of `tensors`, with autograd only if it takes a gradient itself."""
        try:
            with torch.no_grad():
                return self._call_source([tensor.clone() for tensor in tensors])
        except annotations.NeedsGradientsError:
            with torch.enable_grad():
                copies = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
                return self._call_source(copies)

    def _call_source(self, tensors: Sequence[Tensor]) -> _CallResult:
        values = [(name, structure.unflatten_structure(nesting, tensors)) for name, nesting in self.arguments.items()]
        args = [value for _, value in values[: self.positional_count]]
        kwargs = dict(values[self.positional_count :])
        with annotations.collect_exposed_outputs() as exposed:
            result = self.source(*args, **kwargs)
        has_named_fields = isinstance(result, Mapping) or hasattr(result, "_asdict")
        returned: NamedTensors = []
        result_structure = structure.describe_structure(result, returned, "" if has_named_fields else "output")
        return _CallResult(result_structure, returned, exposed)


class _Tracer:
    """Traces one module under different hypotheses of which inputs have a batch axis."""

    def __init__(self, module: nn.Module, example_inputs: Any, dynamic_size: bool) -> None:
        self._module = module
        self._dynamic_size = dynamic_size
        values, self._positional_names = _name_arguments(module, example_inputs)
        self._positional_count = 0 if isinstance(example_inputs, Mapping) else len(values)

        named_inputs: NamedTensors = []
        self._arguments = {
            name: structure.describe_structure(value, named_inputs, name) for name, value in values.items()
        }
        if not named_inputs:
            raise QpipeError("example_inputs holds no tensor.")
        self._input_names = [name for name, _ in named_inputs]
        self.examples = [tensor.detach() for _, tensor in named_inputs]

        self._reference = self._create_flat_module()
        try:
            self._example_result = self._reference.call_eagerly(self.examples)
        except Exception as error:
            shapes = [list(tensor.shape) for tensor in self.examples]
            raise QpipeError(f"The model does not run on inputs of shape {shapes}: {error}") from error

        self._free_axes = [_SPATIAL_AXES if dynamic_size and tensor.dim() == 4 else () for tensor in self.examples]
        if dynamic_size and not any(self._free_axes):
            raise QpipeError("dynamic_size needs an input of [batch, channels, height, width].")

    def trace_model(self, is_batched: Sequence[bool], batch_size: int) -> Model:
        """Trace at `batch_size`, with a dynamic first axis for each input that `is_batched` marks."""
        dynamic_shapes = []
        for has_batch_axis, free_axes in zip(is_batched, self._free_axes, strict=True):
            dynamic_axes = (0, *free_axes) if has_batch_axis else free_axes
            dynamic_shapes.append(dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC) or None)
        inputs = self._resize_examples(is_batched, batch_size)
        # torch.export warns of side effects such as a cached attribute. They only reach a copy, the result is verified,
        # and the eager call has already shown the model's own warnings.
        with warnings.catch_warnings(action="ignore"):
            flat_module = self._create_flat_module()
            with torch.fx.traceback.preserve_node_meta():
                program = torch.export.export(flat_module, inputs, dynamic_shapes=(tuple(dynamic_shapes),))
            graph, tensors = canonicalize(program, "source.")
        model = Model(graph, tensors, self._create_signature(is_batched))
        model.remove_dead_code()
        self._verify_model(model, is_batched, batch_size)
        return model

    def _create_flat_module(self) -> _FlatModule:
        return _FlatModule(self._module, self._arguments, self._positional_count)

    def _resize_examples(self, is_batched: Sequence[bool], batch_size: int) -> tuple[Tensor, ...]:
        return tuple(
            structure.resize_batch(tensor, batch_size) if has_batch_axis else tensor.clone()
            for tensor, has_batch_axis in zip(self.examples, is_batched, strict=True)
        )

    def _create_signature(self, is_batched: Sequence[bool]) -> ModelSignature:
        input_fields = zip(self._input_names, self.examples, is_batched, self._free_axes, strict=True)
        result = self._example_result
        output_names = _make_names_unique([name for name, _ in result.returned + result.exposed], self._input_names)
        return ModelSignature(
            inputs=tuple(_create_input_spec(*fields) for fields in input_fields),
            outputs=tuple(
                OutputSpec(name=name, exposed=index >= len(result.returned)) for index, name in enumerate(output_names)
            ),
            arguments=self._arguments,
            positional=self._positional_names,
            results=result.structure,
        )

    def _verify_model(self, model: Model, is_batched: Sequence[bool], traced_batch_size: int) -> None:
        """Compare the model with its source at other sizes than the traced ones."""
        batch_sizes = (1, traced_batch_size + 1) if any(is_batched) else (1,)
        batches: list[Sequence[Tensor]] = [self._resize_examples(is_batched, size) for size in batch_sizes]
        if self._dynamic_size:
            resized_inputs = structure.create_sample_inputs(model.signature, 1, resized=True)
            batches.append([tensor.to(model.device) for tensor in resized_inputs])
        assert_equivalent(
            lambda inputs: self._reference.call_eagerly(inputs).tensors,
            model.run,
            batches,
            failure="The captured graph differs from the model",
            diagnose=lambda _: "In eval mode the model must not be random or keep state between calls.",
        )


def copy_module(module: nn.Module) -> nn.Module:
    """Return a deep copy. `deepcopy` alone refuses attributes that are results of autograd, such as cached grids."""
    memo = {}
    for submodule in module.modules():
        for value in vars(submodule).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(module, memo)


def _get_leading_size(examples: Sequence[Tensor]) -> int | None:
    return next((len(tensor) for tensor in examples if tensor.dim()), None)


def _list_batch_hypotheses(examples: Sequence[Tensor]) -> list[tuple[tuple[bool, ...], int]]:
    """Return which inputs have a batch axis and the batch size to trace at, in the order to try. The last has none."""
    leading_size = _get_leading_size(examples)
    all_matching = tuple(tensor.dim() > 0 and len(tensor) == leading_size for tensor in examples)
    hypotheses = []
    if any(all_matching):
        # A later input may start with the batch size by coincidence, as a table of constants can.
        first_only = tuple(index == all_matching.index(True) for index in range(len(examples)))
        for is_batched in dict.fromkeys([all_matching, first_only]):
            hypotheses += [(is_batched, batch_size) for batch_size in _TRACED_BATCH_SIZES]
    none_batched = (False,) * len(examples)
    return [*hypotheses, (none_batched, 1)]


def _make_names_unique(names: Sequence[str], reserved_names: Sequence[str]) -> list[str]:
    """ONNX needs a unique name for each tensor, and an output may have the name of an argument."""
    used_names = set(reserved_names)
    unique_names = []
    for name in names:
        while name in used_names:
            name += "_out"
        used_names.add(name)
        unique_names.append(name)
    return unique_names


def _name_arguments(module: nn.Module, example_inputs: Any) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return the example's values by parameter name, and the names that a call may pass by position."""
    positional_kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(module.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind in positional_kinds]
    if isinstance(example_inputs, Mapping):
        return dict(example_inputs), tuple(names)
    values = [example_inputs] if isinstance(example_inputs, Tensor) else list(example_inputs)
    names += [f"input_{index}" for index in range(len(names), len(values))]
    return dict(zip(names, values, strict=False)), tuple(names)


def _create_input_spec(name: str, example: Tensor, has_batch_axis: bool, free_axes: tuple[int, ...]) -> InputSpec:
    finite_values = example.float().nan_to_num(0, 0, 0)
    low = finite_values.min().item()
    high = finite_values.max().item()
    if example.is_floating_point() and low == high:
        high = low + 1  # constant sample inputs would hide errors from later checks
    shape = (None, *example.shape[1:]) if has_batch_axis else tuple(example.shape)
    dtype = str(example.dtype).removeprefix("torch.")
    return InputSpec(name=name, shape=shape, free=free_axes, dtype=dtype, low=low, high=high)
