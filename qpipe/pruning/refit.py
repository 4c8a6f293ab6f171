"""Refits the remaining weights by least squares, to compensate for the removed channels (He et al., 2017).

Layers are fitted in order, each on the inputs that the pruned model gives it, so each also corrects those before it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from qpipe._utils.regression import solve_ridge_regression
from qpipe.ir.decoding import find_decoding_tail
from qpipe.ir.layers import get_channel_axis, get_group_count, is_stored_layer
from qpipe.ir.model import Model
from qpipe.ir.operators import get_arguments, get_operator_name
from qpipe.ir.patches import has_patches, sample_patches, sample_responses
from qpipe.passes.batch_norm_folding import get_batch_norm_affine
from qpipe.quantization.calibration_loader import CalibrationLoader
from qpipe.quantization.observers import Moments

# Images of 224 x 224 pixels, and sampled patches for each layer. More of either cost memory and time for little gain.
REFIT_IMAGE_COUNT = 96
_MAX_ROW_COUNT = 2**13
_MIN_VALUES_PER_CHANNEL = 16  # with fewer, a BatchNorm's new statistics would be noise
# The penalty, as a fraction of each input's variance. Higher values stay nearer to the trained weights.
_BASE_RIDGE = 0.05
_RIDGE_PER_COLUMN_TO_ROW_RATIO = 0.25  # prevents overfitting in a layer with few rows for its inputs
_MEAN_VARIANCE_FRACTION = 0.1  # of the mean variance is added to each input's, so near-constant inputs are penalized


@torch.no_grad()
def refit_weights(masked_model: Model, original_model: Model, batches: Iterable[Any]) -> None:
    """Change the weights of `masked_model` in place, so that its layers reproduce those of `original_model`.

    Args:
        masked_model: The pruned model. Its masked weights stay zero.
        original_model: The model before pruning, whose nodes have the same names.
        batches: The inputs to fit on. Only the first are read.
    """
    inputs = CalibrationLoader(masked_model, batches, REFIT_IMAGE_COUNT).concatenate_chunks()
    layer_names = {node.name for node in masked_model.graph.nodes if _can_refit(node)}
    layer_names -= {node.name for node in find_decoding_tail(masked_model)}
    expected_responses: dict[str, Tensor] = {}
    layer_inputs: dict[fx.Node, Tensor] = {}

    def record_responses(node: fx.Node, value: Any) -> None:
        if node.name in layer_names:
            expected_responses[node.name] = sample_responses(node, value, _MAX_ROW_COUNT)

    def refit_node(node: fx.Node, value: Any) -> Tensor | None:
        is_refitted = node.name in layer_names
        if is_refitted:
            value = _refit_layer(masked_model, node, layer_inputs.pop(node), value, expected_responses.pop(node.name))
        for user in node.users:
            if user.args[:1] != (node,):
                continue
            if user.name in layer_names:
                layer_inputs[user] = value
            elif _is_unshared_batch_norm(user):
                _reset_batch_norm_statistics(masked_model, user, value)
        return value if is_refitted else None

    original_model.copy(share_tensors=True).run(inputs, record_responses)
    masked_model.run(inputs, refit_node)


def solve_weight_update(patches: Tensor, residuals: Tensor) -> Tensor:
    """Return the regularized least-squares map from centred `patches` to `residuals`, as [inputs, outputs]."""
    row_count, column_count = patches.shape
    sums_of_squares = patches.square().sum(0)
    ridge = _BASE_RIDGE + _RIDGE_PER_COLUMN_TO_ROW_RATIO * column_count / row_count
    penalties = ridge * (sums_of_squares + _MEAN_VARIANCE_FRACTION * sums_of_squares.mean())
    return solve_ridge_regression(patches, residuals, penalties, torch.float64)


def _can_refit(layer: fx.Node) -> bool:
    if not (has_patches(layer) and is_stored_layer(layer) and get_group_count(layer) == 1):
        return False
    # Fitting a shared weight to one use would break the others.
    return all(len(operand.users) == 1 for operand in layer.all_input_nodes[1:])


def _is_unshared_batch_norm(node: fx.Node) -> bool:
    """Whether `node` is a BatchNorm with a weight, a bias and running statistics that no other node reads."""
    own_tensors = [operand for operand in node.all_input_nodes if operand.op == "get_attr" and len(operand.users) == 1]
    return get_operator_name(node) == "batch_norm" and len(own_tensors) == 4


def _reset_batch_norm_statistics(model: Model, norm_node: fx.Node, x: Tensor) -> None:
    """Give a BatchNorm the statistics of `x` without changing its function, so train mode starts from that function."""
    if x.numel() < _MIN_VALUES_PER_CHANNEL * x.shape[1]:
        return
    scale, shift = get_batch_norm_affine(model, norm_node)
    moments = Moments().add(x, 1)
    variance = moments.standard_deviation**2
    model.get_operand(norm_node, "running_mean").copy_(moments.mean)
    model.get_operand(norm_node, "running_var").copy_(variance)
    model.get_operand(norm_node, "weight").copy_(scale * (variance + get_arguments(norm_node)["eps"]).sqrt())
    model.get_operand(norm_node, "bias").copy_(shift + scale * moments.mean)


def _refit_layer(model: Model, layer: fx.Node, x: Tensor, output: Tensor, expected_responses: Tensor) -> Tensor:
    """Update the unmasked weights of `layer`, which maps `x` to `output`, and return its new output."""
    weight = model.get_operand(layer, "weight")
    bias = model.get_operand(layer, "bias") if get_arguments(layer)["bias"] else None
    output_indices = _find_nonzero_slices(weight, 0)
    input_indices = _find_nonzero_slices(weight, 1)
    kept_input = x.index_select(get_channel_axis(layer, x.dim()), input_indices)
    patches = sample_patches(layer, kept_input, weight, _MAX_ROW_COUNT).flatten(1)
    residuals = (expected_responses - sample_responses(layer, output, _MAX_ROW_COUNT))[:, output_indices]

    # The intercept goes into the bias, or into the mean of the BatchNorm after the layer.
    consumer_node = next(iter(layer.users))
    is_normalized = len(layer.users) == 1 and _is_unshared_batch_norm(consumer_node)
    has_intercept = bias is not None or is_normalized
    patch_mean = patches.mean(0) * has_intercept
    update = solve_weight_update(patches - patch_mean, residuals)
    intercept = residuals.mean(0) - patch_mean @ update

    kernel_update = update.T.reshape(len(output_indices), *weight.shape[2:], len(input_indices))
    weight[output_indices[:, None], input_indices] += kernel_update.movedim(-1, 1)
    if bias is not None:
        bias[output_indices] += intercept
    elif is_normalized:
        model.get_operand(consumer_node, "running_mean")[output_indices] -= intercept
    return layer.target(x, weight, bias, *layer.args[3:])  # type: ignore[operator]


def _find_nonzero_slices(weight: Tensor, axis: int) -> Tensor:
    return weight.movedim(axis, 0).flatten(1).any(1).nonzero()[:, 0]
