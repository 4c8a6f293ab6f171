"""The `quantize` stage, called in this process on a real dataset."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import qpipe
from qpipe.data.reading import read_dataset
from qpipe.data.settings import DataSettings
from qpipe.pipeline.result import Job, Result
from qpipe.stages import quantize as quantize_stage
from qpipe.stages.context import Context
from qpipe.tasks.registry import get_task_class
from qpipe.tasks.task import Metric
from tests.helpers import capture_module, create_block, create_chain


def create_context(model):
    for split in ("train", "val"):
        for class_name in ("a", "b"):
            class_directory = Path("data", split, class_name)
            class_directory.mkdir(parents=True)
            for index in range(4):
                pixels = torch.randint(256, (16, 16, 3), dtype=torch.uint8)
                Image.fromarray(pixels.numpy()).save(class_directory / f"{index}.png")
    data_settings = DataSettings(format="imagefolder", root=Path("data").resolve())
    qpipe.save(model, "float")
    job = Job(Path.cwd(), {"input": Result(files={"model": Path("float")})})
    return Context(job, read_dataset(data_settings), data_settings, "onnxruntime", "cpu", 0)


@pytest.mark.parametrize(("higher_is_better", "expects_float_layers"), [(False, True), (True, False)])
def test_max_drop_follows_the_direction_of_the_metric(monkeypatch, higher_is_better, expects_float_layers):
    module = create_chain(create_block(3, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    model = qpipe.describe(capture_module(module), preprocessing={}, outputs=["logits"], classes=["a", "b"])
    float_logits = []

    def compute_logit_error(task, records):
        logits = torch.tensor(records)
        float_logits[:] = float_logits or [logits]  # the float model is scored first
        return {"error": float((logits - float_logits[0]).abs().max())}

    # Quantization can only increase this metric, which is a drop exactly if lower is better.
    task_class = get_task_class("classification")
    monkeypatch.setattr(task_class, "metrics", (Metric("error", "Error", higher_is_better),))
    monkeypatch.setattr(task_class, "create_records", lambda task, outputs, batch: outputs["logits"].tolist())
    monkeypatch.setattr(task_class, "compute_metrics", compute_logit_error)

    result = quantize_stage.run(quantize_stage.Quantize(max_drop=1e-5), create_context(model))
    assert (result.metrics["layers_kept_in_float"] > 0) == expects_float_layers
