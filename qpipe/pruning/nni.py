"""Masks in NNI's format: module name -> {"weight": mask, "bias": mask or None}, where 1 keeps a weight."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qpipe._utils.errors import QpipeError, format_suggestion
from qpipe.ir.history import ChannelMasks
from qpipe.ir.model import Model
from qpipe.sources.checkpoints import read_torch_file


@torch.no_grad()
def apply_nni_masks(model: Model, source: Mapping[str, Any] | str | Path) -> ChannelMasks:
    """Multiply the model's tensors by NNI masks, in place.

    Args:
        model: The model to mask.
        source: The masks, or the path of a file that `torch.save` wrote them to.

    Returns:
        The slices that the masks zero entirely.
    """
    nni_masks = source if isinstance(source, Mapping) else read_torch_file(Path(source), trusted=False)
    if not isinstance(nni_masks, Mapping) or not all(isinstance(entry, Mapping) for entry in nni_masks.values()):
        raise QpipeError('masks: expected a dict from module name to {"weight": mask, "bias": mask or None}.')
    tensors = dict(model.named_tensors())
    channel_masks: ChannelMasks = {}
    for module_name, module_masks in nni_masks.items():
        for attribute, mask in module_masks.items():
            if mask is None:
                continue
            name = _resolve_tensor_name(f"{module_name}.{attribute}", tensors)
            tensor = tensors[name]
            if not isinstance(mask, Tensor) or mask.shape != tensor.shape or not ((mask == 0) | (mask == 1)).all():
                raise QpipeError(f"masks: '{name}' must be a tensor of 0 and 1 with shape {list(tensor.shape)}.")
            tensor.mul_(mask.to(tensor))
            channel_masks[name] = {axis: _find_zero_slices(mask, axis) for axis in range(min(2, mask.dim()))}
    return channel_masks


def _resolve_tensor_name(name: str, tensors: Mapping[str, Tensor]) -> str:
    if name not in tensors:
        name = name.removeprefix("module.")  # DataParallel's prefix
    if name not in tensors:
        raise QpipeError(f"masks: the model has no tensor '{name}'. {format_suggestion(name, tensors)}")
    return name


def _find_zero_slices(mask: Tensor, axis: int) -> list[int]:
    slices = mask.movedim(axis, 0).reshape(mask.shape[axis], -1)
    return (slices == 0).all(1).nonzero().flatten().tolist()
