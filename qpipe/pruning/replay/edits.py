"""Replays the edits that replace whole submodules: activations, removed blocks and a merged stem."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from torch import nn

from qpipe._utils.errors import QpipeError
from qpipe.ir.history import MergedStem
from qpipe.ir.model import Model
from qpipe.ir.operators import get_operator_name
from qpipe.pruning.constants import BIAS_MAP_NAME
from qpipe.pruning.replay.names import find_submodule, get_owner_name
from qpipe.pruning.stem import PATCH_SIZE

_ACTIVATION_CLASSES = {"relu": nn.ReLU, "relu6": nn.ReLU6}

# The names of the graph's operators that come from each module or from a module below it. The root is left out.
_OperatorsByModule = dict[str, set[str]]


def replay_edits(model: Model, module: nn.Module) -> None:
    """Replace submodules of `module` in place, as the history of `model` records. Widths do not change.

    Raises:
        QpipeError: For an edit that no replacement of submodules can express.
    """
    _reject_inexpressible_edits(model)
    operators_by_module = _group_operators_by_module(model)
    history = model.history
    for block in history.removed_blocks:
        if block.module not in operators_by_module and find_submodule(module, block.module) is not None:
            module.set_submodule(block.module, nn.Identity())
        else:
            _replace_unused_modules(module, block.branch_modules, operators_by_module, _create_zero_module)
    if history.merged_stem:
        _replace_unused_modules(module, history.merged_stem.removed_modules, operators_by_module, nn.Identity)
        _replace_stem_layer(model, module, history.merged_stem)
    _replace_activations(model, module, operators_by_module)


def _reject_inexpressible_edits(model: Model) -> None:
    if layer_names := model.history.merged_branches:
        raise QpipeError(
            f"'{layer_names[0]}' cannot be restored: `rewrite` merged parallel branches into it, and the module's "
            "`forward` still sums them. Rewrite with merge_branches=False; `quantize` and `export` merge them later."
        )
    for name, _ in model.named_tensors():
        if name.rstrip("_").endswith(f".{BIAS_MAP_NAME}"):
            raise QpipeError(
                f"'{get_owner_name(name)}' cannot be restored: its removed input channels were constant but not zero, "
                "which with zero padding takes a bias for every pixel. Add the BatchNorm before it to `masks`."
            )


def _group_operators_by_module(model: Model) -> _OperatorsByModule:
    operators_by_module = defaultdict(set)
    for node in model.graph.nodes:
        name = node.meta.get("module", "")
        while name:
            operators_by_module[name].add(get_operator_name(node))
            name = get_owner_name(name)
    return dict(operators_by_module)


def _create_zero_module() -> nn.Module:
    """Return a module that maps every input to zero. It is PyTorch's own, so a pickle does not need qpipe."""
    return nn.Threshold(math.inf, 0.0)


def _replace_unused_modules(
    root: nn.Module,
    names: Iterable[str],
    operators_by_module: _OperatorsByModule,
    create_replacement: Callable[[], nn.Module],
) -> None:
    for name in sorted(names):  # a parent sorts before its children, which it takes with it
        if name not in operators_by_module and find_submodule(root, name) is not None:
            root.set_submodule(name, create_replacement())


def _replace_stem_layer(model: Model, root: nn.Module, stem: MergedStem) -> None:
    layer = find_submodule(root, stem.layer)
    if not isinstance(layer, nn.Conv2d):
        raise QpipeError(
            f"'{stem.layer}' cannot be restored: the stem was merged into it, and it is not an nn.Conv2d. "
            "Prune with merge_stem=False."
        )
    image_channel_count = model.signature.inputs[0].shape[1]
    assert image_channel_count is not None
    patch_layer = nn.Conv2d(image_channel_count, layer.out_channels, PATCH_SIZE, stride=PATCH_SIZE)
    root.set_submodule(stem.layer, patch_layer.to(layer.weight).requires_grad_(layer.weight.requires_grad))


def _replace_activations(model: Model, root: nn.Module, operators_by_module: _OperatorsByModule) -> None:
    node_names = {node.name for node in model.graph.nodes if "module" not in node.meta}
    inexpressible_names = []
    for name, activation in model.history.replaced_activations.items():
        if operators_by_module.get(name) == {activation} and find_submodule(root, name) is not None:
            root.set_submodule(name, _ACTIVATION_CLASSES[activation]())
        elif name in operators_by_module or name in node_names:  # otherwise it was removed with its block
            inexpressible_names.append(name)
    if inexpressible_names:
        raise QpipeError(
            f"'{inexpressible_names[0]}' cannot be restored: `rewrite` replaced an activation in it that has no "
            f"module of its own. Rewrite with exclude={inexpressible_names} or with activation=None."
        )
