import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qpipe.ir.equivalence import compute_relative_error
from qpipe.ir.kernels.convolution import convolve_for_training


def draw_size_pair(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@settings(max_examples=60)
@given(
    kernel_size=draw_size_pair(1, 5),
    stride=draw_size_pair(1, 3),
    padding=draw_size_pair(0, 2),
    dilation=draw_size_pair(1, 2),
    groups=st.sampled_from([1, 2, 8]),
    has_bias=st.booleans(),
    use_bfloat16=st.booleans(),
)
def test_gradients_match_pytorch_for_any_geometry(
    kernel_size, stride, padding, dilation, groups, has_bias, use_bfloat16
):
    torch.manual_seed(0)
    x = torch.randn(2, 8, 13, 12, requires_grad=True)
    weight = torch.randn(16, 8 // groups, *kernel_size, requires_grad=True)
    bias = torch.randn(16, requires_grad=True) if has_bias else None
    leaves = [x, weight, bias] if has_bias else [x, weight]
    arguments = (x, weight, bias, stride, padding, dilation, groups)

    expected_output = torch.conv2d(*arguments)
    with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
        actual_output = convolve_for_training(*arguments).float()
    grad_output = torch.randn_like(expected_output)
    expected = [expected_output, *torch.autograd.grad(expected_output, leaves, grad_output)]
    actual = [actual_output, *torch.autograd.grad(actual_output, leaves, grad_output)]
    assert compute_relative_error(expected, actual) < (0.02 if use_bfloat16 else 1e-5)
