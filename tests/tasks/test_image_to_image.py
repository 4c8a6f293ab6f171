from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import qpipe
from qpipe.data.dataset import Sample
from qpipe.data.labels import ImageLabel
from qpipe.data.settings import Augmentation
from qpipe.tasks.loading import create_loader
from qpipe.tasks.registry import get_task


def create_task(channel_count=3, **preprocessing):
    model = qpipe.capture(nn.Upsample(scale_factor=2), torch.rand(2, channel_count, 16, 24))
    return get_task(qpipe.describe(model, outputs=["image"], preprocessing=preprocessing).signature)


def write_pair(name, size, brightening=0):
    pixels = np.random.default_rng(0).integers(200, size=(size[1], size[0], 4), dtype=np.uint8)
    Image.fromarray(pixels).save(f"{name}.png")
    Image.fromarray(pixels.repeat(2, 0).repeat(2, 1) + brightening).save(f"{name}_target.png")
    return Sample(Path(f"{name}.png"), ImageLabel(Path(f"{name}_target.png")))


@pytest.mark.parametrize(
    ("channel_count", "preprocessing"),
    [(3, {}), (3, {"channels": "bgr", "mean": [0.4, 0.5, 0.6]}), (1, {"channels": "gray"}), (4, {"channels": "rgba"})],
)
def test_psnr_counts_the_image_and_not_its_padding(channel_count, preprocessing):
    task = create_task(channel_count, **preprocessing)
    samples = [write_pair("small", (10, 9), brightening=5), write_pair("large", (41, 30), brightening=5)]
    (batch,) = create_loader(samples, task.signature)
    outputs = {"image": functional.interpolate(batch.inputs[0], scale_factor=2)}
    records = task.create_records(outputs, batch)
    assert task.compute_metrics(records)["psnr"] == pytest.approx(20 * np.log10(255 / 5), abs=0.01)
    assert task.compute_chance_score(records) < 20
    assert task.draw_prediction(outputs, batch, (20, 18)).overlay.getbbox() == (0, 0, 20, 18)


def test_augmentation_moves_both_images_alike():
    task = create_task()
    loader = create_loader(
        [write_pair("small", (10, 30)), write_pair("large", (41, 30))], task.signature, 2, Augmentation()
    )
    batches = [batch for _ in range(8) for batch in loader]
    for batch in batches:
        assert task.compute_loss({"image": functional.interpolate(batch.inputs[0], scale_factor=2)}, batch) == 0
    assert len({batch.inputs[0].sum().item() for batch in batches}) == 8


def test_a_wrong_scale_factor_is_named():
    task = create_task()
    (batch,) = create_loader([write_pair("a", (30, 30))], task.signature)
    with pytest.raises(qpipe.QpipeError, match="scale factor"):
        task.compute_loss({"image": batch.inputs[0]}, batch)
