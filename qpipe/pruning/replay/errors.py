"""Explains why a module cannot be restored, and names the setting that avoids the cause."""

from collections.abc import Iterable

import numpy as np
from torch import fx, nn

from qpipe.ir.model import Model
from qpipe.ir.operators import get_first_input, get_module_name, get_operator_name
from qpipe.pruning.groups import ChannelGraph
from qpipe.pruning.replay.names import get_owner_name, is_within

_OPERATORS_WITH_SIZES = frozenset({"expand", "narrow", "reshape", "slice", "split_with_sizes", "unflatten"})


class ForwardMismatchError(Exception):
    """The `forward` of the submodule `module_name` raised `error`, or, if that is None, gave other outputs."""

    def __init__(self, module_name: str, error: Exception | None, in_training: bool = False) -> None:
        super().__init__(module_name, error)
        self.module_name = module_name
        self.error = error
        self.in_training = in_training


def explain_mismatch(mismatch: ForwardMismatchError, model: Model, source: nn.Module) -> str:
    """Return a message with the failing submodule of `source`, and a remedy for each edit of `model` inside it."""
    name = mismatch.module_name
    history = model.history
    class_name = type(source.get_submodule(name)).__name__
    subject = f"'{name}' ({class_name})" if name else class_name
    symptom = "gives other outputs than the model"
    if mismatch.error:
        symptom = f"raises {type(mismatch.error).__name__}: {' '.join(str(mismatch.error).split())}"

    causes = []
    if layer_names := _find_layers_to_exclude(model, source, mismatch):
        causes.append(
            f"Its `forward` hard-codes a width that was pruned. Prune with exclude={layer_names}, or make `forward` "
            "read the width from a tensor's shape or from an integer attribute."
        )
    if any(_contains_any(name, [block.module, *block.branch_modules]) for block in history.removed_blocks):
        causes.append("Its `forward` needs a residual block that was removed. Prune with remove_blocks=False.")
    if history.merged_stem and _contains_any(name, [history.merged_stem.layer, *history.merged_stem.removed_modules]):
        causes.append("Its `forward` computes a part of the stem that was merged. Prune with merge_stem=False.")
    for constant in history.folded_constants.values():
        owner_names = [get_owner_name(source_name) for source_name in constant.sources]
        is_computed_here = _contains_any(name, owner_names) if name else "" in owner_names
        if is_computed_here and not constant.is_reshape:
            causes.append(
                f"It computes a weight from {list(constant.sources)}, and the model stores only the result. Store "
                "that weight as a parameter before capture."
            )
            break
    if not causes:
        causes.append("Pass the module that the model was captured from.")
    mode = " in train mode" if mismatch.in_training else ""
    return f"{subject} cannot be restored. {' '.join(causes)} With the model's tensors, it{mode} {symptom.rstrip('.')}."


def _contains_any(module_name: str, names: Iterable[str]) -> bool:
    return any(is_within(name, module_name) for name in names)


def _find_layers_to_exclude(model: Model, source: nn.Module, mismatch: ForwardMismatchError) -> list[str]:
    """Return the pruned layers whose channels the failing `forward` may have a fixed size for."""
    # The same `forward` fails in every module of the class, so one remedy covers them all.
    module_class = type(source.get_submodule(mismatch.module_name))
    module_names = {name for name, module in source.named_modules() if type(module) is module_class}
    channel_graph = ChannelGraph(model)
    sized_values = [
        get_first_input(node)
        for node in model.graph.nodes
        if get_operator_name(node) in _OPERATORS_WITH_SIZES and node.meta.get("module", "") in module_names
    ]
    layer_names = _find_pruned_producers(channel_graph, sized_values)
    if layer_names or mismatch.error is None:
        return layer_names

    # A width that is only asserted, or only used in train mode, is not an argument in the graph.
    inner_nodes = [node for node in model.graph.nodes if is_within(node.meta.get("module", ""), mismatch.module_name)]
    return _find_pruned_producers(channel_graph, [value for node in inner_nodes for value in node.all_input_nodes])


def _find_pruned_producers(channel_graph: ChannelGraph, values: Iterable[fx.Node]) -> list[str]:
    """Return the names of the layers that have lost filters and compute channels of `values`."""
    is_affected = np.zeros(channel_graph.unit_count, bool)
    for value in values:
        for layout in channel_graph.tracker.list_layouts(value):
            is_affected[channel_graph.get_units(layout.ids)] = True
    layer_names = []
    for binding in channel_graph.filter_bindings:
        is_pruned = binding.axis in channel_graph.model.history.kept_channels.get(binding.tensor_name, {})
        if is_pruned and is_affected[channel_graph.get_units(binding.ids)].any():
            layer_names.append(get_module_name(binding.user))
    return list(dict.fromkeys(layer_names))
