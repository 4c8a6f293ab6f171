"""Finds new values for the integer attributes that a `forward` reads sizes from, such as `self.num_heads`.

The module runs once. A submodule whose output is not among the graph's values is called again with other values in
its attributes, the fewest changes first, until it is. So an attribute changes only if `forward` needs that, whatever
its name, and one that equals a width by coincidence stays.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, combinations, islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from qpipe._utils import torch_private
from qpipe.ir.equivalence import FLOAT_TOLERANCE, compute_relative_error
from qpipe.ir.model import Model
from qpipe.pruning.replay.calls import CallShapes, call_module, intercept_calls, list_float_tensors, select_outputs
from qpipe.pruning.replay.errors import ForwardMismatchError
from qpipe.pruning.replay.names import group_nodes_by_module
from qpipe.pruning.replay.widths import STANDARD_LAYERS, pair_sizes, pair_tensor_sizes, scale_size

_MAX_TRIAL_COUNT = 256  # for one submodule. More find more combinations of attributes, but delay an error.
_SAMPLE_SIZE = 256  # elements that stand for a value of the graph, so that memory does not grow with the image
# Stricter than the final check, since a wrong split into heads changes nearly uniform attention only slightly.
_SAMPLE_TOLERANCE = FLOAT_TOLERANCE / 10


class _Slot(NamedTuple):
    """An integer attribute, or the element at `element_index` of an attribute that is a sequence of integers."""

    attribute: str
    element_index: int | None
    value: int


def solve_attributes(
    model: Model,
    module: nn.Module,
    wide_module: nn.Module,
    wide_shapes: Mapping[str, CallShapes],
    inputs: Sequence[Tensor],
) -> None:
    """Change integer attributes in `module` and its submodules, in place, until its outputs are those of `model`.

    Args:
        model: The graph to agree with.
        module: The module, which has the tensors of `model` already.
        wide_module: The same module before its tensors were narrowed.
        wide_shapes: The shapes in the calls of `wide_module` on `inputs`.
        inputs: Flat inputs of `model`.

    Raises:
        ForwardMismatchError: With the first submodule that no values of its attributes make agree with `model`.
    """
    solver = _AttributeSolver(model, module, wide_module, wide_shapes, inputs)
    with intercept_calls(module, solver.call_submodule):
        call_module(module, model.signature, inputs)


class _GraphValues:
    """Samples of the values that pass from one module to another in a run of a graph."""

    def __init__(self, model: Model, inputs: Sequence[Tensor]) -> None:
        self._samples_by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        outputs = zip(model.signature.outputs, model.run(inputs, self._record_value), strict=True)
        self.outputs = [tensor for spec, tensor in outputs if not spec.exposed]

    def __contains__(self, tensor: Tensor) -> bool:
        sample = _draw_sample(tensor)
        candidates = self._samples_by_shape[tensor.shape]
        return any(compute_relative_error([expected], [sample]) <= _SAMPLE_TOLERANCE for expected in candidates)

    def _record_value(self, node: fx.Node, value: Any) -> None:
        # A value that stays inside its module must not count: a stale slice bound would return it unsliced.
        leaves_module = any(user.meta.get("module") != node.meta.get("module") for user in node.users)
        if leaves_module and isinstance(value, Tensor) and value.is_floating_point():
            self._samples_by_shape[value.shape].append(_draw_sample(value))


def _draw_sample(tensor: Tensor) -> Tensor:
    values = tensor.flatten()
    if len(values) > _SAMPLE_SIZE:
        values = values[torch.randint(len(values), (_SAMPLE_SIZE,), generator=torch.Generator().manual_seed(0))]
    return values.to("cpu", copy=True)


class _AttributeSolver:
    def __init__(
        self,
        model: Model,
        root: nn.Module,
        wide_root: nn.Module,
        wide_shapes: Mapping[str, CallShapes],
        inputs: Sequence[Tensor],
    ) -> None:
        self._signature = model.signature
        self._root = root
        self._wide_root = wide_root
        self._wide_shapes = wide_shapes
        self._graph_values = _GraphValues(model, inputs)
        self._nodes_by_module = group_nodes_by_module(model, root)
        self._visited_names: set[str] = set()
        self._mismatches: list[ForwardMismatchError] = []

    def call_submodule(
        self, name: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call a submodule, and in its first call with correct inputs solve for its attributes."""
        module = self._root.get_submodule(name)
        inputs = list_float_tensors((args, kwargs))
        is_root = not name
        is_in_graph = module in self._nodes_by_module and type(module) not in STANDARD_LAYERS
        if name in self._visited_names or not (is_root or is_in_graph):
            return forward(*args, **kwargs)
        if not is_root and inputs and inputs[0] not in self._graph_values:  # the fault is the caller's
            return forward(*args, **kwargs)
        self._visited_names.add(name)

        def call_on_copies() -> Any:
            # `forward` may write to its arguments, and each trial needs them as they were.
            copied_args, copied_kwargs = torch_private.tree_map_only(Tensor, Tensor.clone, (args, kwargs))
            return forward(*copied_args, **copied_kwargs)

        earlier_mismatch_count = len(self._mismatches)
        is_correct, error = self._evaluate_call(name, call_on_copies)
        if not is_correct:
            has_failing_submodule = len(self._mismatches) > earlier_mismatch_count
            assignments = self._iterate_assignments(name, inputs, only_likely=has_failing_submodule)
            is_correct = self._search_assignments(name, assignments, call_on_copies)
        if is_correct:
            del self._mismatches[earlier_mismatch_count:]
        else:
            # This is not yet fatal: the graph may have dropped the output, or the caller may pass a stale size.
            self._mismatches.append(ForwardMismatchError(name, error))
        if not is_root:
            return forward(*args, **kwargs)
        if not is_correct:
            raise self._mismatches[0]
        return None

    def _evaluate_call(self, name: str, call: Callable[[], Any]) -> tuple[bool, Exception | None]:
        """Return whether the result of `call` agrees with the graph, and the exception that it raised, if any."""
        try:
            result = call()
            if name:
                return all(tensor in self._graph_values for tensor in list_float_tensors(result)), None
            outputs = select_outputs(result, self._signature)
            return compute_relative_error(self._graph_values.outputs, outputs) <= FLOAT_TOLERANCE, None
        except Exception as error:
            return False, error

    def _search_assignments(self, name: str, assignments: Iterable[dict[_Slot, int]], call: Callable[[], Any]) -> bool:
        """Keep the first of `assignments` with which `call` agrees with the graph, and return whether there was one."""
        module = self._root.get_submodule(name)
        for assignment in islice(assignments, _MAX_TRIAL_COUNT):
            for slot, value in assignment.items():
                _set_slot(module, slot, value)
            is_correct, _ = self._evaluate_call(name, call)
            if is_correct:
                return True
            for slot in assignment:
                _set_slot(module, slot, slot.value)
        return False

    def _iterate_assignments(
        self, name: str, inputs: Sequence[Tensor], only_likely: bool
    ) -> Iterator[dict[_Slot, int]]:
        """Yield new values for the submodule's attributes.

        A value is plausible if it shrinks the attribute as some width shrank, or if it is an argument of one of the
        submodule's operators. It is likely if both hold.
        """
        module = self._root.get_submodule(name)
        size_pairs = pair_tensor_sizes(self._wide_root.get_submodule(name), module)
        if name in self._wide_shapes:
            size_pairs += pair_sizes(self._wide_shapes[name].inputs, [tensor.shape for tensor in inputs])
        graph_sizes = _collect_integer_arguments(self._nodes_by_module.get(module, ()))

        likely_values = {}
        plausible_values = {}
        for slot in _list_slots(module):
            scaled_sizes = scale_size(slot.value, size_pairs)
            smaller_graph_sizes = {size for size in graph_sizes if 0 < size < slot.value}
            likely_values[slot] = scaled_sizes & smaller_graph_sizes
            plausible_values[slot] = scaled_sizes | smaller_graph_sizes
        return chain(_combine_values(likely_values), _combine_values({} if only_likely else plausible_values))


def _combine_values(values_by_slot: Mapping[_Slot, set[int]]) -> Iterator[dict[_Slot, int]]:
    """Yield every assignment of values to some of the slots, in order of the number of slots."""
    slots = [slot for slot, values in values_by_slot.items() if values]
    for slot_count in range(1, len(slots) + 1):
        for changed_slots in combinations(slots, slot_count):
            for values in product(*(sorted(values_by_slot[slot], reverse=True) for slot in changed_slots)):
                yield dict(zip(changed_slots, values, strict=True))


def _collect_integer_arguments(nodes: Iterable[fx.Node]) -> set[int]:
    integers: set[int] = set()
    for node in nodes:
        for argument in node.args:
            values = argument if isinstance(argument, list | tuple) else [argument]
            integers.update(value for value in values if type(value) is int)
    return integers


def _list_slots(module: nn.Module) -> list[_Slot]:
    slots = []
    for attribute, value in vars(module).items():
        if type(value) is int:
            slots.append(_Slot(attribute, None, value))
        elif type(value) in (list, tuple, torch.Size):
            slots += [_Slot(attribute, index, element) for index, element in enumerate(value) if type(element) is int]
    return slots


def _set_slot(module: nn.Module, slot: _Slot, value: int) -> None:
    if slot.element_index is None:
        setattr(module, slot.attribute, value)
        return
    sequence = getattr(module, slot.attribute)
    elements = list(sequence)
    elements[slot.element_index] = value
    setattr(module, slot.attribute, type(sequence)(elements))
