"""Prunes the source module again, under constraints that the user's graph model does not have.

A `chunk` needs parts of equal size, and a layer that the graph dropped, such as an auxiliary head, must lose the
input channels that were pruned. So the module is captured with every layer that it calls in either mode, and loses
the channels that the model lost, except for the fewest that it needs. No layer reads those, so the outputs are equal.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qpipe._utils.errors import QpipeError
from qpipe.ir.capture import capture
from qpipe.ir.model import Model
from qpipe.ir.signature import ModelSignature
from qpipe.pruning.folding import fold_computed_weights
from qpipe.pruning.groups import ChannelGraph
from qpipe.pruning.masks import apply_masks
from qpipe.pruning.replay.calls import call_module, copy_in_eval_mode, find_training_error, list_float_tensors
from qpipe.pruning.replay.names import find_tensor, is_within
from qpipe.pruning.replay.tensors import TensorUpdate, assign_tensor, collect_tensor_updates, list_unused_parameters
from qpipe.pruning.speedup import remove_units
from qpipe.pruning.tracker import BoolArray

WRAPPER_PREFIX = "module"  # the name of the user's module inside the wrapper

_SOLVER_TIMEOUT_SECONDS = 10  # the best solution until then is used, which may keep more channels than necessary
_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)


class _DisableDropout(TorchFunctionMode):
    """`functional.dropout(x, training=self.training)` is random, which capture refuses."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return args[0] if function in _DROPOUTS else function(*args, **(kwargs or {}))


class _BothModesWrapper(nn.Module):
    """Returns a module's flat outputs in eval mode, and then those with `training_names` in train mode."""

    def __init__(self, module: nn.Module, signature: ModelSignature, training_names: Sequence[str]) -> None:
        super().__init__()
        self.module = module
        self.signature = signature
        self.training_names = training_names

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        outputs = list_float_tensors(call_module(self.module, self.signature, inputs))
        if not self.training_names:
            return outputs
        try:
            self._set_training(True)
            with _DisableDropout():
                return outputs + list_float_tensors(call_module(self.module, self.signature, inputs))
        finally:
            self._set_training(False)

    def _set_training(self, training: bool) -> None:
        for name in self.training_names:
            self.module.get_submodule(name).training = training


def capture_widened_model(model: Model, wide_module: nn.Module) -> tuple[Model, nn.Module] | None:
    """Return a graph that is pruned like `model` within the module's constraints, and the wrapper it was captured from.

    Args:
        model: The user's pruned model.
        wide_module: Its source, with all edits but the narrowing replayed. It is not modified.

    Returns:
        None if nothing was pruned, or if the module cannot be captured with the weights of `model`.
    """
    if not model.history.kept_channels:
        return None
    module = copy_in_eval_mode(wide_module)
    updates = collect_tensor_updates(model, module)
    wrapper = _BothModesWrapper(module, model.signature, _list_training_modules(model, module))
    try:
        for name, update in updates.items():
            _scatter_tensor(module, name, update)
        with warnings.catch_warnings(action="ignore"):  # a fixed batch size was reported by the first capture
            widened_model = capture(wrapper, tuple(model.create_sample_inputs()))
    except QpipeError:
        return None
    fold_computed_weights(widened_model)

    channel_graph = ChannelGraph(widened_model)
    updates = {f"{WRAPPER_PREFIX}.{name}": update for name, update in updates.items()}
    is_required = _find_required_units(channel_graph, updates)
    _disconnect_pruned_channels(channel_graph, updates)
    remove_units(channel_graph, _equalize_splits(channel_graph, is_required))
    return widened_model, wrapper


def _list_training_modules(model: Model, module: nn.Module) -> list[str]:
    """Return the modules whose `training` flag may decide whether the layers that `model` lacks are called."""
    unused_names = list_unused_parameters(model, module)
    if not unused_names or find_training_error(module, model):
        return []
    names = []
    for name, submodule in module.named_modules():
        updates_statistics = getattr(submodule, "track_running_stats", False)
        if not updates_statistics and any(is_within(unused_name, name) for unused_name in unused_names):
            names.append(name)
    return names


@torch.no_grad()
def _scatter_tensor(module: nn.Module, name: str, update: TensorUpdate) -> None:
    """Write the narrow value into the module's wide tensor. The pruned channels keep the module's own values."""
    tensor = find_tensor(module, name)
    if tensor is None:  # a bias that the graph added
        layer = module.get_submodule(name.removesuffix(".bias"))
        tensor = update.value.new_zeros(getattr(layer, "out_channels", None) or len(layer.get_parameter("weight")))
    wide_value = tensor.detach().clone()
    indices = [update.indices_by_axis.get(axis, range(size)) for axis, size in enumerate(wide_value.shape)]
    fits_shape = list(map(len, indices)) == list(update.value.shape)
    if not fits_shape or any(max(kept) >= wide_value.shape[axis] for axis, kept in update.indices_by_axis.items()):
        raise QpipeError(f"'{name}' does not have the shape that it was captured with.")
    wide_value[np.ix_(*indices)] = update.value
    assign_tensor(module, name, wide_value)


def _find_required_units(channel_graph: ChannelGraph, updates: Mapping[str, TensorUpdate]) -> BoolArray:
    """Return whether each unit is pinned, is kept in some tensor of the user's model, or is unknown to that model."""
    is_known = np.zeros(channel_graph.unit_count, bool)
    is_kept = np.zeros(channel_graph.unit_count, bool)
    for binding in channel_graph.tracker.bindings:
        if binding.tensor_name in updates:
            units = channel_graph.get_units(binding.ids)
            kept_indices = updates[binding.tensor_name].indices_by_axis.get(binding.axis, slice(None))
            is_known[units] = True
            is_kept[units[kept_indices]] = True
    return is_kept | ~is_known | ~channel_graph.is_prunable


def _disconnect_pruned_channels(channel_graph: ChannelGraph, updates: Mapping[str, TensorUpdate]) -> None:
    """Zero the weights that read a pruned channel. Its filter stays non-zero, so training can put it to use."""
    masks = {}
    for binding in channel_graph.tracker.bindings:
        update = updates.get(binding.tensor_name)
        if binding.role == "column" and update and binding.axis in update.indices_by_axis:
            pruned_indices = np.setdiff1d(np.arange(len(binding.ids)), update.indices_by_axis[binding.axis])
            masks[binding.tensor_name] = {binding.axis: pruned_indices.tolist()}
    apply_masks(channel_graph.model, masks)


def _equalize_splits(channel_graph: ChannelGraph, is_required: BoolArray) -> BoolArray:
    """Return the smallest superset of the required units with which every equal split still has equal parts.

    One unit can occur in several splits, as it does after a channel shuffle, so this is an integer program.
    """
    size_differences = []
    for parts in channel_graph.tracker.equal_splits:
        channel_counts = [np.bincount(channel_graph.get_units(ids), minlength=len(is_required)) for ids in parts]
        size_differences += [counts - channel_counts[0] for counts in channel_counts[1:]]
    if not size_differences:
        return is_required
    constraint_matrix = np.array(size_differences)
    solution = milp(
        np.ones(len(is_required)),
        constraints=LinearConstraint(constraint_matrix, 0, 0),
        integrality=1,
        bounds=Bounds(is_required.astype(float), 1),
        options={"time_limit": _SOLVER_TIMEOUT_SECONDS},
    )
    if solution.x is None:  # keeping every unit of every split is always a solution
        return is_required | constraint_matrix.any(0)
    return np.asarray(solution.x > 0.5)
