"""Channel masks: the slices of stored tensors that are held at zero."""

from collections import defaultdict

import numpy as np
import torch

from qpipe.ir.history import ChannelMasks
from qpipe.ir.model import Model
from qpipe.pruning.groups import ChannelGraph
from qpipe.pruning.tracker import BoolArray


def create_masks(channel_graph: ChannelGraph, is_kept: BoolArray) -> ChannelMasks:
    """Return the masks that remove the units for which `is_kept` is False.

    They cover the weights that read a channel as well as those that compute it, so the channel has no effect whatever
    operators lie between the two.
    """
    masks: ChannelMasks = defaultdict(dict)
    for binding in channel_graph.tracker.bindings:
        if binding.role == "entry":
            continue
        removed_indices = np.flatnonzero(~is_kept[channel_graph.get_units(binding.ids)]).tolist()
        if removed_indices:
            masks[binding.tensor_name][binding.axis] = removed_indices
    return dict(masks)


def find_masked_units(channel_graph: ChannelGraph, masks: ChannelMasks) -> BoolArray:
    """Return whether `masks` cover each unit in at least one tensor."""
    is_masked = np.zeros(channel_graph.unit_count, bool)
    for binding in channel_graph.tracker.bindings:
        masked_indices = masks.get(binding.tensor_name, {}).get(binding.axis, [])
        is_masked[channel_graph.get_units(binding.ids[masked_indices])] = True
    return is_masked


@torch.no_grad()
def apply_masks(model: Model, masks: ChannelMasks) -> None:
    """Zero the slices in `masks`, in place."""
    for name, tensor in model.named_tensors():
        for axis, indices in masks.get(name, {}).items():
            tensor.index_fill_(axis, torch.tensor(indices, device=tensor.device), 0)
