from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import jaccard_score
from torch import nn
from torch.nn import functional

import qpipe
from qpipe.data.dataset import Sample
from qpipe.data.labels import MaskLabel
from qpipe.data.settings import Augmentation
from qpipe.evaluation.evidence import find_misnumbered_classes
from qpipe.tasks.loading import create_loader
from qpipe.tasks.registry import get_task

CLASS_TABLE = np.array([0, 1, 2, MaskLabel.IGNORED])
COLOURS = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [0, 0, 0]], np.uint8)


@pytest.fixture(scope="module")
def signature():
    """Of a model whose logits are its input, so that a pixel's colour is its class."""
    model = qpipe.capture(nn.ReLU(), torch.rand(2, 3, 32, 48))
    return qpipe.describe(model, outputs=["mask_logits"], preprocessing={"mean": [0], "std": [1]}).signature


def write_sample(name, seed, size=(96, 40)):
    blocks = np.random.default_rng(seed).integers(4, size=(2, 3), dtype=np.uint8)
    blocks[0] = (0, 1, 2)
    mask = Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)
    mask.save(f"{name}_mask.png")
    Image.fromarray(COLOURS[np.asarray(mask)]).save(f"{name}.png")
    return Sample(Path(f"{name}.png"), MaskLabel(Path(f"{name}_mask.png"), CLASS_TABLE))


def with_resize(signature, resize):
    return signature.replace(preprocessing=dict(signature.preprocessing) | {"resize": resize})


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "letterbox_top_left", "crop", "none"])
def test_predictions_are_scored_where_the_image_lies(signature, resize):
    task = get_task(with_resize(signature, resize))
    (batch,) = create_loader([write_sample("a", 0), write_sample("b", 1, (30, 70))], task.signature)
    records = task.create_records({"mask_logits": batch.inputs[0]}, batch)
    assert task.compute_metrics(records)["miou"] > 0.9
    assert task.compute_chance_score(records) < 0.3
    drawing = task.draw_prediction({"mask_logits": batch.inputs[0]}, batch, (96, 40))
    assert drawing.overlay.size == (96, 40)
    assert len({colour for _, colour in drawing.overlay.getcolors() if colour[3]}) == 3


def test_miou_is_scikit_learns_at_the_masks_resolution(signature):
    samples = [write_sample(name, seed) for seed, name in enumerate("abc")]
    (batch,) = create_loader(samples, signature)
    logits = torch.randn(3, 3, 8, 12) + functional.avg_pool2d(batch.inputs[0], 4)
    predicted = functional.interpolate(logits, (40, 96), mode="bilinear").argmax(1).numpy()
    expected = np.stack([sample.label.read_classes() for sample in samples])
    miou = jaccard_score(expected[expected >= 0], predicted[expected >= 0], average="macro")
    task = get_task(signature)
    assert task.compute_metrics(task.create_records({"mask_logits": logits}, batch))["miou"] == pytest.approx(miou)


@pytest.fixture(scope="module")
def stored_sample(tmp_path_factory):
    return write_sample(str(tmp_path_factory.mktemp("mask") / "a"), 0)


@given(st.integers(0, 10**6))
def test_masks_follow_their_pixels(signature, stored_sample, seed):
    augmentation = Augmentation(hsv=(0, 0, 0), degrees=20)
    (batch,) = create_loader([stored_sample], signature, augmentation=augmentation, seed=seed)
    is_labelled = batch.targets >= 0
    assert is_labelled.float().mean() > 0.1
    assert (batch.inputs[0].argmax(1) == batch.targets)[is_labelled].float().mean() > 0.95


def test_swapped_classes_are_found_but_a_lost_class_is_not(signature):
    task = get_task(signature)
    swapped = [[0, 0, 900], [1, 2, 50], [1, 1, 5], [2, 1, 40]]
    lost = [[0, 0, 900], [1, 2, 50], [1, 1, 5], [2, 0, 40]]
    assert find_misnumbered_classes(task.count_confusions([swapped] * 12)) == [(1, 2), (2, 1)]
    assert find_misnumbered_classes(task.count_confusions([lost] * 12)) == []


def test_the_loss_ignores_what_is_no_class_and_takes_one_logit_for_two(signature):
    task = get_task(signature)
    (batch,) = create_loader([write_sample("a", 0)], signature)
    logits = torch.randn(1, 1, 32, 48)
    batch.targets = torch.randint(2, (1, 32, 48))
    batch.targets[:, 16:] = 255
    expected = functional.binary_cross_entropy_with_logits(logits[:, 0, :16], batch.targets[:, :16].float())
    assert task.compute_loss({"mask_logits": logits}, batch) == pytest.approx(expected.item(), rel=1e-5)
    batch.targets.fill_(-100)
    assert task.compute_loss({"mask_logits": logits}, batch) == 0
    assert task.compute_distillation_loss({"mask_logits": logits}, {"mask_logits": logits}) == 0
    assert task.compute_distillation_loss({"mask_logits": logits}, {"mask_logits": -logits}) > 0.1
