"""Muon (Jordan et al., 2024): a layer's update is its momentum with all singular values brought near 1.

`torch.optim.Muon` takes no convolutions, and computes in bfloat16, which most processors only emulate.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATION_COUNT = 5
_ADAMW_UPDATE_RMS = 0.2  # matching it lets Muon take AdamW's learning rate (Liu et al., 2025)
_MIN_FILTER_COUNT = 8  # with fewer, as in a classifier of three classes, equal singular values distort the update


def is_suited_to_muon(weight: Tensor) -> bool:
    """Return whether `weight` mixes channels. Depthwise filters and layers of few outputs do not act as a matrix."""
    return weight.dim() > 1 and len(weight) >= _MIN_FILTER_COUNT and weight.shape[1] > 1


class Muon(torch.optim.Optimizer):
    """Muon with Nesterov momentum and decoupled weight decay.

    Attributes:
        grad_scale: The divisor of the gradients, as in torch's fused optimizers.
        found_inf: 1 to skip the step, as in torch's fused optimizers.
    """

    grad_scale: Tensor
    found_inf: Tensor

    def __init__(self, weights: list[Tensor], lr: float, momentum: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        for weight in weights:
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        # A skipped step is a step of size 0, so that the host never reads `found_inf`.
        is_skipped = self.found_inf.bool()
        learning_rate = group["lr"] * ~is_skipped
        momentum = group["momentum"]
        for weight in group["params"]:
            if weight.grad is None:
                continue
            momentum_buffer = self.state[weight]["momentum_buffer"]
            gradient = torch.where(is_skipped, momentum_buffer, weight.grad / self.grad_scale)
            momentum_buffer.lerp_(gradient, 1 - momentum)
            nesterov_matrix = gradient.lerp(momentum_buffer, momentum).flatten(1)
            update_scale = _ADAMW_UPDATE_RMS * max(nesterov_matrix.shape) ** 0.5
            update = orthogonalize_matrix(nesterov_matrix).reshape(weight.shape) * update_scale
            update.add_(weight, alpha=group["weight_decay"])
            weight.addcmul_(update, learning_rate, value=-1)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values near 1, by Newton-Schulz iterations.

    They run on the Gram matrix, which for 3 x 3 filters is a ninth of the size.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp_min(1e-12)
    gram = matrix @ matrix.T
    factors: list[Tensor] = []
    for _ in range(_NEWTON_SCHULZ_ITERATION_COUNT):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal().add_(linear)
        factors.append(factor)
    return reduce(torch.mm, [*reversed(factors), matrix])
