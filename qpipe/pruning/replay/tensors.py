"""Copies a graph model's tensors into its source module."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qpipe._utils.errors import QpipeError, format_suggestion
from qpipe.ir.history import FoldedConstant
from qpipe.ir.model import Model
from qpipe.pruning.replay.names import find_submodule, find_tensor, get_owner_name


class TensorUpdate(NamedTuple):
    """The new value of a module's tensor, and, for each pruned axis, the indices that it has in the old value."""

    value: Tensor
    indices_by_axis: Mapping[int, list[int]]


def collect_tensor_updates(model: Model, module: nn.Module) -> dict[str, TensorUpdate]:
    """Return an update for each tensor of `module` that `model` uses, by its name in `module`."""
    history = model.history
    unfolded_updates: dict[str, TensorUpdate] = {}
    updates: dict[str, TensorUpdate] = {}
    for name, tensor in model.named_tensors():
        update = TensorUpdate(tensor.detach(), history.kept_channels.get(name, {}))
        if name in history.folded_constants:
            unfolded_updates.update(_unfold_constant(module, history.folded_constants[name], update))
        elif find_tensor(module, name) is not None or _is_absent_bias(module, name):
            updates[name] = update
        elif isinstance(tensor, nn.Parameter):  # any other tensor is a constant that `forward` creates itself
            raise QpipeError(
                f"The {type(module).__name__} has no parameter '{name}'. Pass the module that the model was captured "
                f"from. {format_suggestion(name, dict(module.named_parameters()))}"
            )
    return unfolded_updates | updates


def list_unused_parameters(model: Model, module: nn.Module) -> list[str]:
    """Return the names of the parameters of `module` that `model` does not use, such as an auxiliary head's."""
    used_names = {name for name, _ in model.named_tensors()}
    for constant in model.history.folded_constants.values():
        used_names.update(constant.sources)
    used_identities = {id(find_tensor(module, name)) for name in used_names}
    return [name for name, parameter in module.named_parameters() if id(parameter) not in used_identities]


def load_tensors(model: Model, module: nn.Module) -> None:
    """Give the tensors of `module` the shapes and values that they have in `model`, in place."""
    for name, update in collect_tensor_updates(model, module).items():
        assign_tensor(module, name, update.value)


def assign_tensor(module: nn.Module, name: str, value: Tensor) -> None:
    """Copy `value`, of any shape, into the tensor `name`. The tensor object stays, so tied weights remain tied."""
    value = value.clone(memory_format=torch.contiguous_format)
    tensor = find_tensor(module, name)
    if tensor is None:
        owner = module.get_submodule(get_owner_name(name))
        owner.bias = nn.Parameter(value, any(parameter.requires_grad for parameter in owner.parameters()))
    else:
        tensor.data = value


def _is_absent_bias(module: nn.Module, name: str) -> bool:
    """Whether `name` is the bias of a layer that was built with `bias=False`."""
    owner_name, _, attribute = name.rpartition(".")
    return attribute == "bias" and getattr(find_submodule(module, owner_name), "bias", False) is None


def _unfold_constant(module: nn.Module, constant: FoldedConstant, update: TensorUpdate) -> dict[str, TensorUpdate]:
    """Return updates for the sources of a folded constant.

    A reshape is inverted. Any other expression is taken to be elementwise and untrained, like a frozen BatchNorm's
    scale, so its sources only lose channels. If it is not, the module's outputs differ and restoring fails.
    """
    updates = {}
    for name in constant.sources:
        source = find_tensor(module, name)
        if source is None:
            continue
        axis_map = _match_axes(constant.shape, source.shape)
        if update.indices_by_axis.keys() - axis_map.keys():
            continue
        indices_by_axis = {axis_map[axis]: indices for axis, indices in update.indices_by_axis.items()}
        value = source.detach()
        for axis, indices in indices_by_axis.items():
            value = value.index_select(axis, torch.tensor(indices, device=value.device))
        if constant.is_reshape and value.numel() == update.value.numel():
            value = update.value.reshape(value.shape).to(value.dtype)
        updates[name] = TensorUpdate(value, indices_by_axis)
    return updates


def _match_axes(folded_shape: Sequence[int], source_shape: Sequence[int]) -> dict[int, int]:
    """Map the folded tensor's axes to the source's, if their shapes differ only by axes of size 1."""
    folded_axes = [axis for axis, size in enumerate(folded_shape) if size > 1]
    source_axes = [axis for axis, size in enumerate(source_shape) if size > 1]
    if [folded_shape[axis] for axis in folded_axes] != [source_shape[axis] for axis in source_axes]:
        return {}
    return dict(zip(folded_axes, source_axes, strict=True))
