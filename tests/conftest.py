import pytest
import torch
from hypothesis import settings

import qpipe
from qpipe.sources.yolo import YoloSource
from tests.helpers import create_demo_dataset

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user_cache")))
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return create_demo_dataset(tmp_path_factory, "detection", "yolo")


@pytest.fixture(scope="session")
def detector(shapes):
    """The built-in YOLO, small, and trained from scratch on the demo's shapes."""
    torch.manual_seed(0)
    model = YoloSource(loader="yolo", backbone="test_resnet", pretrained=False, width=32).load_model(shapes, 64)
    return qpipe.train_model(model, shapes.train, epochs=8, lr=5e-3, augment={"mosaic": 0}, precision="fp32")
