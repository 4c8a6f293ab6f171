import pytest
import torch
from torch import nn

import qpipe
from qpipe.training.muon import Muon, orthogonalize_matrix
from qpipe.training.schedule import create_schedule
from qpipe.training.settings import TrainSettings
from tests.helpers import create_images
from tests.training.utils import train_briefly


@pytest.mark.parametrize("shape", [(8, 8), (16, 144), (96, 24)])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
def test_singular_values_approach_one_and_singular_vectors_stay(shape, scale):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    singular_values = scale * torch.logspace(0, -2, min(shape))
    result = left.T @ orthogonalize_matrix(left * singular_values @ right) @ right.T
    assert 0.6 < result.diagonal().min() < result.diagonal().max() < 1.3
    assert (result - result.diagonal().diag()).abs().max() < 0.01


def apply_gradient(optimizer, weight, gradient, found_inf=0.0):
    weight.grad = gradient.reshape(weight.shape)
    vars(optimizer).update(grad_scale=torch.tensor(1.0), found_inf=torch.tensor(found_inf))
    optimizer.step()


def test_a_convolution_is_updated_as_its_matrix_is_by_torch():
    initial_weight = torch.randn(16, 8, 3, 3) / 10
    weight = nn.Parameter(initial_weight.to(memory_format=torch.channels_last))
    reference_weight = nn.Parameter(initial_weight.flatten(1).clone())
    optimizer = Muon([weight], lr=0.01, momentum=0.9, weight_decay=0.1)
    reference_optimizer = torch.optim.Muon([reference_weight], 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    for gradient in torch.randn(5, 16, 72):
        apply_gradient(optimizer, weight, gradient * torch.nan, found_inf=1.0)
        apply_gradient(optimizer, weight, gradient)
        apply_gradient(reference_optimizer, reference_weight, gradient)
    reference_update = initial_weight.flatten(1) - reference_weight
    assert (weight.flatten(1) - reference_weight).norm() < 0.03 * reference_update.norm()


def test_qat_after_muon_uses_adamw(model, dataset):
    quantized = qpipe.quantize(train_briefly(model, dataset, optimizer="muon"), [create_images(32)])
    assert create_schedule(TrainSettings(), quantized, 32).optimizer == "adamw"
