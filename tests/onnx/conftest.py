import pytest

import qpipe
from qpipe.targets.runtime import require_float32
from qpipe.tasks.loading import create_loader


@pytest.fixture(autouse=True)
def _float32_runtimes():
    """These tests compare files with their models, which a runtime's default of bf16 would not allow."""
    with require_float32():
        yield


@pytest.fixture(scope="session")
def int8_detector(detector, shapes):
    batches = [batch.inputs[0] for batch in create_loader(shapes.train[:32], detector.signature)]
    return qpipe.quantize(detector, batches)
