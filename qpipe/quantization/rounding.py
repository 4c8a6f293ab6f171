"""Learned rounding: the weights that are not yet rounded compensate for the error of each one that is.

Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers", 2022.
"""

import torch
from torch import Tensor, fx

from qpipe.ir.layers import get_group_count
from qpipe.ir.patches import sample_patches
from qpipe.ir.quantizers import PAIR_LIMIT

_DAMPING = 0.05  # of the mean input variance; more fits the sample less closely, and overfits it less
_BLOCK_SIZE = 64  # columns whose errors are propagated in one matrix product
# The number of input patches from which the Hessian is estimated, which trades time against its noise.
_PATCHES_PER_WEIGHT = 12
_MIN_PATCH_COUNT = 2**11
_MAX_PATCH_COUNT = 2**14


def learn_rounding(
    layer: fx.Node, layer_input: Tensor, weight: Tensor, scale: Tensor, max_code: int, limit_pairs: bool
) -> Tensor:
    """Return `weight` rounded to multiples of `scale`, with the least change to the layer's output.

    Args:
        layer: A 2-d convolution or a linear layer.
        layer_input: A batch of the layer's input.
        weight: The float weights. They are returned unchanged if `layer_input` has too few patches.
        scale: The scale of each filter, or of all.
        max_code: The largest magnitude of a code.
        limit_pairs: Whether the codes of two neighbouring input channels must sum to at most PAIR_LIMIT.
    """
    group_count = get_group_count(layer)
    filter_size = weight[0].numel()
    patch_count = min(max(_PATCHES_PER_WEIGHT * filter_size, _MIN_PATCH_COUNT), _MAX_PATCH_COUNT)
    patches = sample_patches(layer, layer_input, weight, patch_count)
    if len(patches) < filter_size:  # the Hessian would be singular, and the rounding overfitted
        return weight
    grouped_patches = patches.unflatten(-1, (group_count, -1)).movedim(-2, 0).flatten(2)  # [groups, patches, columns]
    error_weights = _compute_error_weights(grouped_patches)

    # Input channels last, so that the two of a saturating pair are rounded one after the other.
    exact_codes = (weight / scale).movedim(1, -1)
    codes = exact_codes.reshape(group_count, -1, filter_size).mT.contiguous()  # [groups, columns, filters]
    _round_columns(codes, error_weights, max_code, limit_pairs)
    return codes.mT.reshape(exact_codes.shape).movedim(-1, 1) * scale


def _compute_error_weights(patches: Tensor) -> Tensor:
    """Return [groups, columns, columns], whose row i says how the later columns absorb an error in column i."""
    centred_patches = patches - patches.mean(1, keepdim=True)  # bias correction restores the mean
    hessian = centred_patches.mT @ centred_patches
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    diagonal += _DAMPING * diagonal.mean(1, keepdim=True) + 1e-12
    # The upper Cholesky factor of the inverse, from one factorization of the reversed matrix.
    reversed_factor = torch.linalg.cholesky(hessian.flip(1, 2)).flip(1, 2)
    identity = torch.eye(hessian.shape[1], device=hessian.device)
    inverse_factor = torch.linalg.solve_triangular(reversed_factor, identity, upper=True)
    return inverse_factor / inverse_factor.diagonal(dim1=1, dim2=2)[:, :, None]


def _round_columns(codes: Tensor, error_weights: Tensor, max_code: int, limit_pairs: bool) -> None:
    """Round `codes` [groups, columns, filters] in place, one column at a time."""
    column_count = codes.shape[1]
    is_nonzero = codes != 0  # pruned weights stay zero
    for start in range(0, column_count, _BLOCK_SIZE):
        end = min(start + _BLOCK_SIZE, column_count)
        block_errors = torch.empty_like(codes[:, start:end])
        for column in range(start, end):
            rounded = codes[:, column].round().clamp_(-max_code, max_code).mul_(is_nonzero[:, column])
            if limit_pairs and column % 2:
                partner = codes[:, column - 1]
                rounded.clamp_(-PAIR_LIMIT - partner, PAIR_LIMIT - partner)
            error = codes[:, column] - rounded
            block_errors[:, column - start] = error
            codes[:, column] = rounded
            later_weights = error_weights[:, column, column + 1 : end, None]
            codes[:, column + 1 : end].addcmul_(later_weights, error[:, None], value=-1)
        codes[:, end:] -= error_weights[:, start:end, end:].mT @ block_errors
