"""What the sources that build on timm share."""

import logging
import math
import statistics
from typing import Any

import timm
from torch import nn

from qpipe._utils.errors import QpipeError, format_suggestion
from qpipe.data.dataset import Dataset
from qpipe.data.images import read_upright_size
from qpipe.ir.capture import capture
from qpipe.ir.model import Model
from qpipe.ir.preprocessing import Preprocessing
from qpipe.sources.checkpoints import load_weights, read_checkpoint
from qpipe.sources.description import create_example_image
from qpipe.sources.source import CheckpointSource

_SIZE_MULTIPLE = 32  # the coarsest stride of the usual backbones
_MEASURED_IMAGE_COUNT = 64


def create_timm_model(name: str, setting: str, pretrained: bool, **options: Any) -> Any:
    """Return `timm.create_model(name)`. Errors name `model.<setting>`."""
    if ":" not in name and not timm.is_model(name):
        suggestion = format_suggestion(name, timm.list_models())
        raise QpipeError(f"model.{setting}: timm has no model '{name}'. {suggestion}")
    logging.getLogger("timm").setLevel(logging.ERROR)  # it warns of the head that a backbone leaves out
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:
        advice = " Without the hub, give model.weights or model.pretrained=false." if pretrained else ""
        raise QpipeError(f"model.{setting}: timm cannot create '{name}' ({error}).{advice}") from error


def capture_with_weights(module: nn.Module, source: CheckpointSource, preprocessing: Preprocessing) -> Model:
    """Load the source's `weights`, if it has any, and capture `module` for `preprocessing`."""
    if source.weights:
        load_weights(module, read_checkpoint(source.weights, source.trusted))
    model = capture(module, (create_example_image(preprocessing),), dynamic_size=source.dynamic_size)
    model.signature = model.signature.replace(preprocessing=preprocessing)
    return model


def limit_side_to_images(side: int, dataset: Dataset) -> int:
    """Return `side`, or less if the training images are smaller: enlarging them would only cost time."""
    samples = dataset.train[:: max(1, len(dataset.train) // _MEASURED_IMAGE_COUNT)]
    median_side = statistics.median(max(read_upright_size(sample.path)) for sample in samples)
    return min(side, max(2, math.ceil(median_side / _SIZE_MULTIPLE)) * _SIZE_MULTIPLE)
