"""Ridge regression from one set of channels to another (Hoerl and Kennard, 1970)."""

import torch
from torch import Tensor

_MIN_PENALTY = 1e-12  # keeps the system invertible when `x` is all zeros


@torch.no_grad()
def solve_ridge_regression(
    x: Tensor, y: Tensor, ridge: float | Tensor, solver_dtype: torch.dtype | None = None
) -> Tensor:
    """Return the weights that minimize `|x @ weights - y|^2` plus an L2 penalty, without synchronizing the device.

    The system is solved over the columns or over the rows of `x`, whichever are fewer: a classifier's first linear
    layer can have 25,000 inputs.

    Args:
        x: The centred inputs, as [rows, input channels].
        y: The targets, as [rows, output channels].
        ridge: A tensor gives the penalty of each input channel. A number gives one penalty for all of them, as a
            fraction of the channels' mean sum of squares.
        solver_dtype: The precision of the linear solve. By default that of `x`.

    Returns:
        The weights, as [input channels, output channels].
    """
    row_count, column_count = x.shape
    solver_dtype = solver_dtype or x.dtype
    if not isinstance(ridge, Tensor):
        ridge = ridge * torch.linalg.vector_norm(x).square() / column_count
    penalty = ridge + _MIN_PENALTY

    if column_count <= row_count:
        gram = (x.T @ x).to(solver_dtype)
        gram.diagonal().add_(penalty)
        return torch.linalg.solve_ex(gram, (x.T @ y).to(solver_dtype)).result.to(x.dtype)

    scaled_x = x / penalty
    gram = (scaled_x @ x.T).to(solver_dtype)
    gram.diagonal().add_(1)
    dual_weights = torch.linalg.solve_ex(gram, y.to(solver_dtype)).result.to(x.dtype)
    return scaled_x.T @ dual_weights
