"""Updates the attributes that describe a module's widths, such as `out_channels`, after its tensors were narrowed."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor, fx, nn

from qpipe.ir.layers import get_group_count
from qpipe.ir.model import Model
from qpipe.ir.operators import LAYERS, get_arguments, get_operator_name
from qpipe.pruning.replay.calls import CallShapes, is_equivalent, trace_module_shapes
from qpipe.pruning.replay.names import group_nodes_by_module

SizePairs = list[tuple[int, int]]  # the old and the new size of some axes

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
STANDARD_LAYERS = (*_CONVOLUTIONS, *_BATCH_NORMS, nn.Linear, nn.PReLU)

_WIDTH_NAME = re.compile(r"(channels?|chs|chans|features|planes|filters|hidden_size|hidden_dim|all_head_size)$")
_HEAD_COUNT_NAME = re.compile(r"(heads|^n_?head)$")
_ATTENTION_OPERATORS = frozenset({"scaled_dot_product_attention", "matmul", "bmm"})


def update_layer_widths(model: Model, root: nn.Module) -> None:
    """Set the sizes of PyTorch's own layers, and of their subclasses, from their tensors and from the graph."""
    for layer, nodes in group_nodes_by_module(model, root).items():
        if isinstance(layer, _CONVOLUTIONS):
            layer.groups = next((get_group_count(node) for node in nodes if node.target in LAYERS), layer.groups)
            widths = (layer.weight.shape[0], layer.weight.shape[1] * layer.groups)
            layer.out_channels, layer.in_channels = widths[::-1] if layer.transposed else widths
        elif isinstance(layer, nn.Linear):
            layer.out_features, layer.in_features = layer.weight.shape
        elif isinstance(layer, _BATCH_NORMS) and layer.running_mean is not None:
            layer.num_features = len(layer.running_mean)
        elif isinstance(layer, nn.PReLU):
            layer.num_parameters = len(layer.weight)
        elif isinstance(layer, nn.GroupNorm):
            channels_per_group = layer.num_channels // layer.num_groups
            group_counts = (get_arguments(node)["num_groups"] for node in _filter_nodes(nodes, {"group_norm"}))
            layer.num_groups = next(group_counts, layer.num_groups)
            layer.num_channels = layer.num_groups * channels_per_group


def update_width_attributes(
    model: Model, root: nn.Module, wide_root: nn.Module, wide_shapes: Mapping[str, CallShapes], inputs: Sequence[Tensor]
) -> None:
    """Update the attributes that `forward` does not need but other code reads, such as a backbone's `num_features`.

    No run can confirm their values, so only attributes with a conventional name change, and those that hold the size
    of the equal parts of a split.

    Args:
        model: The graph that `root` is equivalent to.
        root: The narrowed module, which is changed in place.
        wide_root: The same module before it was narrowed.
        wide_shapes: The shapes in the calls of `wide_root` on `inputs`.
        inputs: Flat inputs of `model`.
    """
    shapes = trace_module_shapes(root, model.signature, inputs)
    nodes_by_module = group_nodes_by_module(model, root)
    old_values: list[tuple[nn.Module, str, int]] = []
    for name, module in root.named_modules():
        if name not in shapes or name not in wide_shapes:
            continue
        wide_module = wide_root.get_submodule(name)
        input_pairs = pair_sizes(wide_shapes[name].inputs, shapes[name].inputs)
        output_pairs = pair_sizes(wide_shapes[name].outputs, shapes[name].outputs)
        tensor_pairs = pair_tensor_sizes(wide_module, module)
        nodes = nodes_by_module.get(module, [])
        for attribute, value in vars(wide_module).items():
            if type(value) is not int or getattr(module, attribute) != value or isinstance(module, _CONVOLUTIONS):
                continue
            new_value = _infer_attribute(attribute, value, nodes, input_pairs, output_pairs, tensor_pairs)
            if new_value != value:
                old_values.append((module, attribute, value))
                setattr(module, attribute, new_value)

    if old_values and not is_equivalent(model, root, inputs):  # `forward` reads one of them with another meaning
        for module, attribute, value in old_values:
            setattr(module, attribute, value)


def pair_sizes(old_shapes: Iterable[torch.Size], new_shapes: Iterable[torch.Size]) -> SizePairs:
    """Return the sizes of the axes that differ between corresponding shapes."""
    pairs = []
    for old_shape, new_shape in zip(old_shapes, new_shapes, strict=False):
        pairs += [(old, new) for old, new in zip(old_shape, new_shape, strict=False) if old != new]
    return pairs


def pair_tensor_sizes(wide_module: nn.Module, module: nn.Module) -> SizePairs:
    """Return the sizes of all axes of the parameters and buffers in both modules, changed or not."""
    old_tensors = dict(chain(wide_module.named_parameters(), wide_module.named_buffers()))
    pairs: SizePairs = []
    for name, tensor in chain(module.named_buffers(), module.named_parameters()):
        if name in old_tensors:
            pairs += zip(old_tensors[name].shape, tensor.shape, strict=False)
    return pairs


def scale_size(size: int, size_pairs: SizePairs) -> set[int]:
    """Return the integers that `size` becomes if it shrinks by the same factor as one of `size_pairs`."""
    return {size * new // old for old, new in size_pairs if size > 0 and new < old and size * new % old == 0}


def _infer_attribute(
    attribute: str,
    value: int,
    nodes: Sequence[fx.Node],
    input_pairs: SizePairs,
    output_pairs: SizePairs,
    tensor_pairs: SizePairs,
) -> int:
    """Return the new value of an attribute of the module whose own operators are `nodes`."""
    if _WIDTH_NAME.search(attribute):
        if attribute.startswith(("in_", "input_")):
            return dict(input_pairs).get(value, value)
        if attribute.startswith(("out_", "output_")):
            return dict(output_pairs).get(value, value)
        # The last tensor of that size decides, which for `num_features` is the classifier's weight.
        return dict(input_pairs + tensor_pairs).get(value, value)
    if _HEAD_COUNT_NAME.search(attribute) and _filter_nodes(nodes, _ATTENTION_OPERATORS):
        head_counts = scale_size(value, tensor_pairs)
        return head_counts.pop() if len(head_counts) == 1 else value
    for node in _filter_nodes(nodes, {"split_with_sizes"}):
        part_sizes = get_arguments(node)["split_sizes"]
        if len(set(part_sizes)) == 1 and (value * len(part_sizes), sum(part_sizes)) in input_pairs + tensor_pairs:
            return int(part_sizes[0])
    return value


def _filter_nodes(nodes: Iterable[fx.Node], operator_names: Iterable[str]) -> list[fx.Node]:
    return [node for node in nodes if get_operator_name(node) in operator_names]
