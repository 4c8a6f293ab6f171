"""Kernels for QAT. Fake quantization is one fused loop forward and one backward, over a flat tensor.

A `grid` is the tensor [scale, lowest code, highest code], with the codes counted from the zero point.
"""

import importlib
import logging
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from qpipe._utils.torch_private import is_in_torch_dispatch_mode

# Below this element count, a compiled kernel saves less time than its compilation takes.
_MIN_COMPILED_ELEMENT_COUNT = 2**16

Kernel = Callable[..., tuple[Tensor, Tensor]]


def round_to_grid(x: Tensor, grid: Tensor) -> Tensor:
    """Return `x` rounded to the nearest value of `grid`, without a gradient."""
    scale, lowest, highest = grid.unbind()
    return (x.float() / scale).round_().clamp_(lowest, highest).mul_(scale).to(x.dtype)


def _compute_forward(x: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rounded values, and all that the backward pass needs: each rounding error, or -1 or 1 if clipped."""
    scale, lowest, highest = grid.unbind()
    codes = x.float() / scale
    residual = torch.where(codes <= lowest, -1, torch.where(codes >= highest, 1, codes.round() - codes))
    # The compiled loop reads bytes three times as slowly as bfloat16, and a mix with float16 eight times.
    return round_to_grid(x, grid), residual.bfloat16()


def _compute_backward(grad_output: Tensor, residual: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """Use the straight-through estimator for the values, and LSQ for the grid.

    LSQ: Esser et al., "Learned Step Size Quantization", 2020.
    """
    scale, lowest, highest = grid.unbind()
    error = residual.float()
    gradient = grad_output.float()
    is_in_range = error.abs() < 1
    grad_input = torch.where(is_in_range, gradient, 0)
    clipped_code = torch.where(error < 0, lowest, highest)
    grad_scale = (gradient * torch.where(is_in_range, error, clipped_code)).sum()
    # Both bounds move together, so their shared gradient is reported on the first.
    grad_bounds = (gradient - grad_input).sum() * scale
    grad_grid = torch.stack([grad_scale, grad_bounds, torch.zeros_like(grad_bounds)])
    return grad_input.to(grad_output.dtype), grad_grid


def _select_kernel(function: Kernel, x: Tensor) -> Kernel:
    """Return `function`, compiled if that pays for `x`. A dispatch mode, such as a FLOP counter, needs eager calls."""
    is_compilable = (x.is_cpu or x.is_cuda) and not is_in_torch_dispatch_mode()
    if is_compilable and x.numel() >= _MIN_COMPILED_ELEMENT_COUNT:
        return _compile_kernels(x.device)[function]
    return function


@cache
def _compile_kernels(device: torch.device) -> dict[Kernel, Kernel]:
    """Map each kernel to its compiled form. One compilation serves every shape, and PyTorch caches it on disk."""
    functions: list[Kernel] = [_compute_forward, _compute_backward]
    options: dict[str, Any] = {"cpp.dynamic_threads": True}
    kernels = {
        function: torch.compile(function, dynamic=True, fullgraph=True, options=options) for function in functions
    }
    try:
        _import_extension_builder()
        kernels[_compute_forward](torch.zeros(_MIN_COMPILED_ELEMENT_COUNT, device=device), torch.ones(3, device=device))
    except Exception as error:  # no C++ compiler, or no Python headers
        warnings.warn(f"QAT runs unfused, and slower: {str(error).strip().splitlines()[0]}", stacklevel=2)
        return {function: function for function in functions}
    return kernels


def _import_extension_builder() -> None:
    """Import a module of the compiler without its log line, which warns of a missing GPU even for CPU kernels."""
    logger = logging.getLogger("torch.utils.cpp_extension")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        importlib.import_module(logger.name)
    finally:
        logger.setLevel(previous_level)


class FakeQuantize(torch.autograd.Function):
    """`round_to_grid`, with gradients for the values and for the grid."""

    @staticmethod
    def forward(context: Any, x: Tensor, grid: Tensor) -> Tensor:
        if not _is_dense(x):
            x = x.contiguous()
        kernel = _select_kernel(_compute_forward, x)
        rounded, residual = kernel(_flatten_in_memory_order(x), grid.detach())
        context.save_for_backward(residual, grid)
        context.shape = x.shape
        context.strides = x.stride()
        return rounded.as_strided_(context.shape, context.strides)  # not a view, so the caller may change it in place

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        residual, grid = context.saved_tensors
        if grad_output.stride() != context.strides:
            grad_output = grad_output.new_empty_strided(context.shape, context.strides).copy_(grad_output)
        kernel = _select_kernel(_compute_backward, residual)
        grad_input, grad_grid = kernel(_flatten_in_memory_order(grad_output), residual, grid.detach())
        return grad_input.as_strided_(context.shape, context.strides), grad_grid


def get_memory_order(x: Tensor) -> list[int]:
    """Return the axes of `x` from the largest stride to the smallest."""
    return sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True)


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last) or x.permute(get_memory_order(x)).is_contiguous()


def _flatten_in_memory_order(dense: Tensor) -> Tensor:
    """Return a vector over the same memory, which needs no copy for channels-last or any other permutation."""
    # Detached last, so that the compiler sees a plain vector and not a view of some shape.
    return dense.as_strided([dense.numel()], [1]).detach()
