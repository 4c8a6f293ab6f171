import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qpipe.ir import quantizers


def fake_quantize_with_autograd(x, grid, floor, ceiling):
    scale, lowest, highest = grid
    codes = (x / scale).clamp(lowest, highest)
    return (codes + (codes.round() - codes).detach()) * scale


@pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")
@pytest.mark.parametrize("shape", [(2, 8, 5, 5), (4, 32, 33, 33)], ids=["eager", "compiled"])
def test_fake_quantize_matches_autograd_and_keeps_channels_last(shape):
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()
    learned_range = quantizers.encode_range(-1, 2, "asymmetric").requires_grad_()
    grad_output = torch.randn(shape)

    def compute_output_and_gradients(fake_quantize):
        grid = quantizers.compute_activation_grid(learned_range, 8, "asymmetric", None)
        output = fake_quantize(x, grid, None, None)
        return output, *torch.autograd.grad(output, (x, learned_range), grad_output)

    expected = compute_output_and_gradients(fake_quantize_with_autograd)
    actual = compute_output_and_gradients(quantizers.fake_quantize)
    torch.testing.assert_close(actual, expected, rtol=5e-3, atol=5e-3)
    assert actual[0].is_contiguous(memory_format=torch.channels_last)


@given(seed=st.integers(0, 10**6), mean=st.floats(-1, 1))
def test_neighbouring_weights_never_saturate_int16(seed, mean):
    weight = torch.randn(4, 8, 3, 3, generator=torch.Generator().manual_seed(seed)) * 0.3 + mean
    scale = quantizers.compute_weight_scale(weight, torch.zeros(4, 1, 1, 1), max_code=127, pair_axis=1)
    codes = (weight / scale).round()
    pair_sums = codes[:, ::2] + codes[:, 1::2]
    assert 255 * max(codes.abs().max(), pair_sums.abs().max()) < 2**15
