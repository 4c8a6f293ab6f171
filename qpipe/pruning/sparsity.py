"""Unstructured (Han et al., 2015) and 2:4 (Mishra et al., 2021) sparsity.

Both zero single weights, so no tensor becomes smaller.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, fx

from qpipe.ir.layers import get_layer_kind
from qpipe.ir.model import Model
from qpipe.pruning.importance import LossFunction, iterate_taylor_terms
from qpipe.pruning.settings import PruneSettings

_BLOCK_SIZE = 4  # the 4 of 2:4


@torch.no_grad()
def sparsify_layers(
    model: Model, layers: Iterable[fx.Node], settings: PruneSettings, removed_fraction: float, losses: LossFunction
) -> None:
    """Zero the least important `removed_fraction` of the weights of `layers`, in place."""
    input_axis_by_weight = {
        model.get_operand(layer, "weight"): 0 if get_layer_kind(layer) == "transposed" else 1 for layer in layers
    }
    weights = list(input_axis_by_weight)
    scores = _score_weights(model, weights, settings, losses)

    if settings.pattern == "2:4":
        for weight, score in zip(weights, scores, strict=True):
            _sparsify_blocks(weight, score, input_axis_by_weight[weight], removed_fraction)
    elif settings.scope == "layer":
        for weight, score in zip(weights, scores, strict=True):
            weight.mul_(_select_top_weights(score.flatten(), removed_fraction).view(weight.shape))
    else:
        # Scores are relative to each layer's mean, since BatchNorm makes the scale of a layer's weights arbitrary.
        relative_scores = [(score / score.clamp_min(0).mean().clamp_min(1e-30)).flatten() for score in scores]
        is_kept = _select_top_weights(torch.cat(relative_scores), removed_fraction)
        for weight, mask in zip(weights, is_kept.split([weight.numel() for weight in weights]), strict=True):
            weight.mul_(mask.view(weight.shape))


def _score_weights(model: Model, weights: list[Tensor], settings: PruneSettings, losses: LossFunction) -> list[Tensor]:
    """Weights that are zero already score lowest, so a schedule never revives one."""
    if settings.importance == "taylor":
        scores = [torch.zeros_like(weight) for weight in weights]
        for taylor_terms in iterate_taylor_terms(model, weights, losses):
            scores = [score + term.square() for score, term in zip(scores, taylor_terms, strict=True)]
    else:
        scores = [weight.abs() for weight in weights]
    return [score.masked_fill(weight == 0, -1) for score, weight in zip(scores, weights, strict=True)]


def _sparsify_blocks(weight: Tensor, scores: Tensor, input_axis: int, removed_fraction: float) -> None:
    """Zero the lowest-scoring weights in each block of consecutive inputs, if the inputs divide into blocks."""
    if weight.shape[input_axis] % _BLOCK_SIZE:
        return
    block_axis = input_axis + 1
    block_scores = scores.unflatten(input_axis, (-1, _BLOCK_SIZE))
    removed_indices = block_scores.topk(int(_BLOCK_SIZE * removed_fraction), block_axis, largest=False).indices
    mask = torch.ones_like(block_scores).scatter_(block_axis, removed_indices, 0)
    weight.mul_(mask.flatten(input_axis, block_axis))


def _select_top_weights(scores: Tensor, removed_fraction: float) -> Tensor:
    removed_indices = scores.topk(round(removed_fraction * len(scores)), largest=False, sorted=False).indices
    return torch.ones_like(scores, dtype=torch.bool).index_fill_(0, removed_indices, False)
