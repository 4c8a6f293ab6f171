"""The operators that simulate integer arithmetic. Calibration, QAT and export all read the same nodes.

An activation passes through `fake_quantize(x, compute_activation_grid(learned_range, ...), ...)`. A layer reads
`round_weight(weight, compute_weight_scale(...))` and `round_bias(...)`. Saved graphs hold these functions' names.
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor, fx

from qpipe._utils.errors import QpipeError
from qpipe.ir.kernels.fake_quantize import FakeQuantize, round_to_grid

# "unsigned" has its zero point at the lowest code, so its clamp is also a ReLU.
GridKind = Literal["asymmetric", "symmetric", "unsigned"]

# Without VNNI, x86 adds the products of two neighbouring input channels in 16 bits: 255 * (w0 + w1) must fit.
PAIR_LIMIT = 127
_MIN_SPAN = 1e-12  # a tensor with a smaller range counts as all zeros, which any scale represents


def compute_activation_grid(learned_range: Tensor, bits: int, kind: GridKind, ceiling: float | None) -> Tensor:
    """Return [scale, lowest code, highest code], with the codes counted from the zero point.

    Args:
        learned_range: [logarithm of the span, fraction of the span below zero].
        bits: The bit width of a code.
        kind: Where the zero point lies.
        ceiling: A limit for the highest value, which lets the clamp replace a ReLU6.
    """
    if learned_range.dtype.itemsize < 4:
        raise QpipeError(
            f"A quantized model's scales need float32, and this one was cast to {learned_range.dtype}. Use "
            "torch.autocast for a lower precision, or cast what qpipe.restore_module returns for the float model."
        )
    return _ActivationGrid.apply(learned_range, 2**bits - 1, kind, ceiling)


def encode_range(low: float, high: float, kind: GridKind) -> Tensor:
    """Return the `learned_range` for which `compute_activation_grid` covers `low` to `high`, and zero."""
    low = min(low, 0.0)
    high = max(high, 0.0)
    span = {"asymmetric": high - low, "symmetric": 2 * max(high, -low), "unsigned": high}[kind]
    if span <= _MIN_SPAN:
        span = 1.0
    return torch.tensor([math.log(span), -low / span])


def fake_quantize(x: Tensor, grid: Tensor, floor: float | None, ceiling: float | None) -> Tensor:
    """Round `x` to `grid`. `floor` and `ceiling` record the activation that the grid's bounds replace."""
    if torch.is_grad_enabled() and (x.requires_grad or grid.requires_grad):
        return FakeQuantize.apply(x, grid)
    return round_to_grid(x, grid)


def mark_on_grid(x: Tensor, grid: Tensor) -> Tensor:
    """Mark a value that is on `grid` already, such as a max-pooled one. Only the ONNX file needs Q/DQ there."""
    return x


def compute_weight_scale(weight: Tensor, min_scale: Tensor, max_code: int, pair_axis: int | None) -> Tensor:
    """Return the smallest scale of each filter that neither clips nor saturates.

    Args:
        weight: The float weights.
        min_scale: The scale that calibration chose. Its axes of size 1 are those that share a scale.
        max_code: The largest magnitude of a code.
        pair_axis: The axis along which two neighbouring codes must sum to at most PAIR_LIMIT, if any.
    """
    weight = weight.detach()
    shared_axes = [axis for axis, size in enumerate(min_scale.shape) if size == 1]
    scale = weight.abs().amax(shared_axes, keepdim=True) / max_code
    if pair_axis is not None:
        first, second = weight.unflatten(pair_axis, (-1, 2)).unbind(pair_axis + 1)
        max_pair_sum = (first + second).abs_().amax(shared_axes, keepdim=True)
        scale = scale.maximum(max_pair_sum / PAIR_LIMIT)
    return scale.maximum(min_scale)


def round_weight(weight: Tensor, scale: Tensor) -> Tensor:
    """Round `weight` to multiples of `scale`, with a straight-through gradient."""
    rounded = weight.clone()  # autograd records only this copy
    rounded.detach().div_(scale).round_().mul_(scale)
    return rounded


def round_bias(bias: Tensor, weight_scale: Tensor, input_grid: Tensor) -> Tensor:
    """Return `bias` as the int32 accumulator holds it."""
    input_scale = input_grid.detach()[0]
    return round_weight(bias, weight_scale.flatten() * input_scale)


PARAMETER_FUNCTIONS = (compute_activation_grid, compute_weight_scale, round_weight, round_bias)
FUNCTIONS = (*PARAMETER_FUNCTIONS, fake_quantize, mark_on_grid)


class _ActivationGrid(torch.autograd.Function):
    """Has its own backward pass, since autograd would run a dozen operators for each of a model's many grids."""

    @staticmethod
    def forward(context: Any, learned_range: Tensor, step_count: int, kind: GridKind, ceiling: float | None) -> Tensor:
        log_span, negative_fraction = learned_range.unbind()
        scale = log_span.exp().div_(step_count)
        context.scale = scale
        context.bound_derivative = -step_count if kind == "asymmetric" else 0
        if kind == "asymmetric":
            lowest = (negative_fraction * -step_count).round_().clamp_(-step_count, 0)
        elif kind == "symmetric":
            lowest = torch.full_like(scale, -(step_count + 1) / 2)
        else:
            lowest = torch.zeros_like(scale)
        if ceiling is not None:
            scale = scale.clamp_max(ceiling / step_count)
        return torch.stack([scale, lowest, lowest + step_count])

    @staticmethod
    def backward(context: Any, grad_grid: Tensor) -> tuple[Tensor, None, None, None]:
        grad_scale, grad_lowest, grad_highest = grad_grid.unbind()
        grad_log_span = grad_scale * context.scale
        grad_negative_fraction = (grad_lowest + grad_highest) * context.bound_derivative
        return torch.stack([grad_log_span, grad_negative_fraction]), None, None, None


def disable_quantizer(node: fx.Node) -> None:
    """Make a rounding node return its input unrounded. It still applies the activation that it replaced."""
    x, *options = node.args
    if node.target is fake_quantize and options[1] is not None:
        _grid, floor, ceiling = options
        node.target = torch.ops.aten.clamp.default
        node.args = (x, floor, ceiling)
    else:
        node.target = torch.ops.aten.alias.default
        node.args = (x,)
