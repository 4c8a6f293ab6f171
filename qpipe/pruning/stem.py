"""Merges the first layers into one convolution that reads the image in patches of 4 x 4 pixels.

Their feature maps are so large that they take a quarter of a small file's latency at any width. Unlike the deep
layers, they compute functions that are simple enough to be fitted again from few images.
"""

from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import Tensor, fx

from qpipe._utils.regression import solve_ridge_regression
from qpipe.ir.history import MergedStem
from qpipe.ir.layers import get_group_count, is_stored_layer
from qpipe.ir.model import Model
from qpipe.ir.operators import aten, get_module_name, get_operator_name, set_arguments
from qpipe.ir.patches import sample_patches, sample_responses
from qpipe.ir.shapes import trace_shapes
from qpipe.passes.constant_folding import find_constant_nodes

PATCH_SIZE = 4
_MAX_ROW_COUNT = 2**15  # sampled patches; hundreds for each of a patch's 48 values, so a small ridge is enough
_RIDGE = 1e-4


def find_stem(model: Model, removable_layers: Set[fx.Node]) -> list[fx.Node]:
    """Return the nodes from the image to the first dense convolution whose output has a quarter of its size.

    The result is empty if another node reads their values, or if one of their layers is not in `removable_layers`.
    """
    shapes = trace_shapes(model, batch_size=1)
    constants = find_constant_nodes(model)
    image, *other_inputs = model.graph.find_nodes(op="placeholder")
    if other_inputs or len(shapes[image]) != 4 or model.history.masks or model.history.sparse:
        return []
    stem = []
    for node in model.graph.nodes:
        if node not in constants and get_operator_name(node) != "sym_size":
            stem.append(node)
        is_dense = node.target is aten.conv2d.default and is_stored_layer(node) and get_group_count(node) == 1
        if is_dense and tuple(PATCH_SIZE * size for size in shapes[node][2:]) == shapes[image][2:]:
            layers = set(filter(is_stored_layer, stem))
            has_outside_users = any(user not in stem for inner_node in stem[1:-1] for user in inner_node.users)
            return stem if len(layers) > 1 and removable_layers >= layers and not has_outside_users else []
    return []


@torch.no_grad()
def merge_stem(model: Model, stem: Sequence[fx.Node], inputs: Sequence[Tensor]) -> list[str]:
    """Fit the last layer of `stem` to compute its output directly from the image, in place, by least squares.

    Args:
        model: The model to change.
        stem: Its nodes from `find_stem`.
        inputs: One batch of images, as the model's flat inputs.

    Returns:
        The names of the layers that were removed.
    """
    image_node, *removed_nodes, layer = stem
    (images,) = inputs
    removed_layer_names = [get_module_name(node) for node in removed_nodes if is_stored_layer(node)]
    responses = _sample_layer_responses(model, layer, inputs)

    set_arguments(layer, input=image_node, stride=[PATCH_SIZE] * 2, padding=[0, 0], dilation=[1, 1])
    weight = images.new_empty(responses.shape[1], images.shape[1], PATCH_SIZE, PATCH_SIZE)
    patches = sample_patches(layer, images, weight, _MAX_ROW_COUNT).flatten(1).double()
    patch_mean = patches.mean(0)
    solution = solve_ridge_regression(patches - patch_mean, responses, _RIDGE)
    weight.copy_(solution.T.unflatten(1, (PATCH_SIZE, PATCH_SIZE, -1)).movedim(-1, 1))
    bias = responses.mean(0) - patch_mean @ solution
    model.set_operand(layer, "weight", weight)
    model.set_operand(layer, "bias", bias.to(weight.dtype))

    removed_modules = tuple(dict.fromkeys(map(get_module_name, removed_nodes)))
    _record_merge(model, MergedStem(layer=get_module_name(layer), removed_modules=removed_modules))
    model.remove_dead_code()
    return removed_layer_names


def _sample_layer_responses(model: Model, layer: fx.Node, inputs: Sequence[Tensor]) -> Tensor:
    responses = []

    def record_responses(node: fx.Node, value: Any) -> None:
        if node is layer:
            responses.append(sample_responses(layer, value, _MAX_ROW_COUNT).double())

    model.run(inputs, record_responses)
    return responses[0]


def _record_merge(model: Model, record: MergedStem) -> None:
    """The layer now reads the image, so only its filters still correspond to channels that earlier pruning kept."""
    kept_channels = dict(model.history.kept_channels)
    kept_filters = kept_channels.pop(f"{record.layer}.weight", {}).get(0)
    if kept_filters:
        kept_channels[f"{record.layer}.weight"] = {0: kept_filters}
        kept_channels[f"{record.layer}.bias"] = {0: kept_filters}
    model.history = model.history.replace(merged_stem=record, kept_channels=kept_channels)
