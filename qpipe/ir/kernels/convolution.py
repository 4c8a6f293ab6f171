"""A convolution for training on the CPU, which avoids the slow gradient kernels of PyTorch's own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# The weight gradient of a depthwise filter has a bfloat16 kernel up to 3 x 3. Beyond that, float32 is 3 times as fast.
_MAX_BFLOAT16_KERNEL_AREA = 9
_INPUT_GRADIENT = 0
_WEIGHT_GRADIENT = 1


def convolve_for_training(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> Tensor:
    """Compute `torch.conv2d` of the same arguments, with a faster backward pass."""
    geometry = (stride, padding, dilation, groups)
    detached_bias = None if bias is None else bias.detach()
    uses_bfloat16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    if uses_bfloat16 and groups > 1 and weight.shape[1] == 1:
        output = _Bfloat16DepthwiseConvolution.apply(x.bfloat16(), weight.bfloat16(), detached_bias, geometry)
    else:
        output = torch.conv2d(x, weight, detached_bias, *geometry)
    return output if bias is None else _BiasGradient.apply(output, bias)


class _Bfloat16DepthwiseConvolution(torch.autograd.Function):
    """In bfloat16, PyTorch's input gradient takes up to 40 times as long with a stride as without."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any) -> Tensor:
        context.save_for_backward(x, weight)
        context.geometry = geometry
        return torch.conv2d(x, weight, bias, *geometry)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        x, weight = context.saved_tensors
        *sizes, groups = context.geometry
        stride, padding, dilation = ([size[0], size[-1]] for size in sizes)

        def compute_gradient(index: int, tensors: Sequence[Tensor], stride: Sequence[int]) -> Tensor:
            output_mask = [other_index == index for other_index in range(3)]
            options = (None, stride, padding, dilation, False, [0, 0], groups, output_mask)
            return torch.ops.aten.convolution_backward(*tensors, *options)[index]

        grad_input = grad_weight = None
        if context.needs_input_grad[_WEIGHT_GRADIENT]:
            dtype = torch.float32 if weight[0].numel() > _MAX_BFLOAT16_KERNEL_AREA else x.dtype
            tensors = [tensor.to(dtype) for tensor in (grad_output, x, weight)]
            grad_weight = compute_gradient(_WEIGHT_GRADIENT, tensors, stride)
        if context.needs_input_grad[_INPUT_GRADIENT]:
            if stride != [1, 1]:
                # Equal to a stride of 1, with a gradient of zero for the outputs that the stride skips.
                height, width = (
                    x.shape[2 + axis] + 2 * padding[axis] - dilation[axis] * (weight.shape[2 + axis] - 1)
                    for axis in range(2)
                )
                unstrided = grad_output.new_zeros(len(x), height, width, len(weight)).permute(0, 3, 1, 2)
                unstrided[:, :, :: stride[0], :: stride[1]] = grad_output
                grad_output = unstrided
            grad_input = compute_gradient(_INPUT_GRADIENT, (grad_output, x, weight), [1, 1])
        return grad_input, grad_weight, None, None


class _BiasGradient(torch.autograd.Function):
    """Computes the bias's gradient as a sum, which is five times as fast as the convolution's own kernel."""

    @staticmethod
    def forward(context: Any, output: Tensor, bias: Tensor) -> Tensor:
        context.mark_dirty(output)  # otherwise autograd would return a view, which cannot be changed in place
        return output

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        return grad_output, grad_output.sum((0, 2, 3))
