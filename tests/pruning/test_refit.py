import pytest
import torch
from torch import nn

import qpipe
from qpipe._utils.regression import solve_ridge_regression
from qpipe.pruning.refit import solve_weight_update
from tests.helpers import (
    capture_module,
    compute_difference,
    create_block,
    create_chain,
    create_classifier,
    create_images,
)


def create_smooth_images(image_count):
    """Like photos, these have few degrees of freedom, so channels are correlated."""
    return nn.functional.interpolate(create_images(image_count, 3), 16, mode="bilinear")


def create_perceptron():
    return create_chain(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 64), nn.ReLU(), nn.Linear(64, 8))


def create_convolutional_module():
    return create_chain(create_block(3, 32), create_block(32, 32), nn.Conv2d(32, 4, 1))


@pytest.mark.parametrize("create_module", [create_classifier, create_perceptron, create_convolutional_module])
def test_refitting_halves_the_error_on_new_images(create_module):
    model = capture_module(create_module())
    batches = [create_smooth_images(64) for _ in range(4)]
    test_images = create_smooth_images(32)
    masked_model = qpipe.prune(model, 0.5, batches=iter(batches), refit=False)
    refitted_model = qpipe.prune(model, 0.5, batches=iter(batches))
    assert refitted_model.history.masks == masked_model.history.masks
    masked_error = compute_difference(model, masked_model, test_images)
    assert compute_difference(model, qpipe.speedup(refitted_model), test_images) < masked_error / 2


def test_train_mode_starts_from_the_refitted_function():
    batch = create_smooth_images(64)
    refitted_model = qpipe.prune(capture_module(create_classifier()), 0.5, batches=[batch])
    assert compute_difference(refitted_model, refitted_model.copy().train(), batch) < 1e-2


def test_a_layer_that_is_called_twice_is_not_refitted():
    shared_layer = nn.Conv2d(16, 16, 1)
    model = capture_module(
        create_chain(create_block(3, 16), shared_layer, nn.ReLU(), shared_layer, nn.Conv2d(16, 2, 1))
    )
    batches = [create_smooth_images(8)]
    masked_state = qpipe.prune(model, 0.5, batches=batches, importance="l2", refit=False).state_dict()
    refitted_state = qpipe.prune(model, 0.5, batches=batches, importance="l2").state_dict()
    assert torch.equal(masked_state["body.1.weight"], refitted_state["body.1.weight"])
    assert not torch.equal(masked_state["body.4.weight"], refitted_state["body.4.weight"])


@pytest.mark.parametrize("column_count", [8, 33, 200_000])  # solving the last over its columns would take 320 GB
def test_the_weight_update_minimizes_the_penalized_error(column_count):
    row_count = 32
    patches = torch.randn(row_count, column_count).sign()
    residuals = torch.randn(row_count, 3)
    update = solve_weight_update(patches, residuals)
    # At the minimum, the gradient of the squared error cancels that of the penalty.
    error_gradient = patches.T @ (residuals - patches @ update)
    penalty = row_count * 1.1 * (0.05 + column_count / row_count / 4)
    torch.testing.assert_close(error_gradient, penalty * update, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("column_count", [8, 64])
def test_a_scalar_ridge_is_a_fraction_of_the_mean_sum_of_squares(column_count):
    x = torch.randn(32, column_count) * torch.rand(column_count)
    y = torch.randn(32, 3)
    gram = x.T @ x
    expected_weights = torch.linalg.solve(gram + 0.1 * gram.diagonal().mean() * torch.eye(column_count), x.T @ y)
    torch.testing.assert_close(solve_ridge_regression(x, y, 0.1), expected_weights, rtol=1e-3, atol=1e-4)
    assert not solve_ridge_regression(torch.zeros_like(x), y, 0.1).any()
