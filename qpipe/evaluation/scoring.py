"""Scores one model on samples, for the stages that train or choose by score."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qpipe._utils.progress import track_progress
from qpipe.data.dataset import Sample
from qpipe.ir.model import Model
from qpipe.ir.signature import ModelSignature
from qpipe.tasks.loading import create_loader
from qpipe.tasks.registry import get_task, map_outputs_by_role

Predict = Callable[[Sequence[Tensor]], Sequence[Tensor]]


@torch.no_grad()
def compute_records(predict: Predict, signature: ModelSignature, samples: Sequence[Sample]) -> list[Any]:
    """Return the task's record of each sample.

    Args:
        predict: Computes flat outputs from flat inputs.
        signature: Describes those inputs and outputs.
        samples: The labelled samples to score.
    """
    if not samples:
        return []
    task = get_task(signature)
    loader = create_loader(samples, signature)
    sample_records = []
    for batch in track_progress(loader, "scoring", len(loader)):
        outputs = map_outputs_by_role(signature, predict(batch.inputs))
        sample_records += task.create_records(outputs, batch)
    return sample_records


def compute_model_records(model: Model, samples: Sequence[Sample]) -> list[Any]:
    """Return the task's record of each of `samples`, for a `model` in eval mode."""

    def predict(inputs: Sequence[Tensor]) -> list[Tensor]:
        return model.run([tensor.to(model.device) for tensor in inputs])

    return compute_records(predict, model.signature, samples)


def score_model(model: Model, samples: Sequence[Sample]) -> dict[str, float]:
    """Return the task's metrics on `samples`, for a `model` in eval mode. A quantized model is simulated."""
    return get_task(model.signature).compute_metrics(compute_model_records(model, samples))
