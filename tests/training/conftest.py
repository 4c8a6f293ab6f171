import pytest
import torch

import qpipe
from tests.helpers import create_demo_dataset
from tests.training.user_code import create_classifier_with_dropout
from tests.training.utils import create_untrained_model


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return create_demo_dataset(tmp_path_factory, "classification", "imagefolder")


@pytest.fixture(scope="session")
def _captured_model(dataset):
    torch.manual_seed(0)
    return create_untrained_model(create_classifier_with_dropout(), dataset.classes, side=16)


@pytest.fixture
def model(_captured_model):
    """An untrained classifier of the demo's shapes."""
    return _captured_model.copy()


@pytest.fixture
def quantized_model(model):
    return qpipe.quantize(model, [torch.randn(32, 3, 16, 16)])
