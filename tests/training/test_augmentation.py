"""The default augmentations apply only where they keep an image's class."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import qpipe
from qpipe.data.dataset import Sample
from qpipe.data.labels import MaskLabel
from qpipe.evaluation.scoring import score_model
from qpipe.sources.yolo import YoloSource
from qpipe.training.api import train_model
from qpipe.training.schedule import create_schedule
from qpipe.training.settings import TrainSettings
from tests.helpers import create_block, create_chain, create_classifier, create_images
from tests.training import datasets
from tests.training.utils import create_untrained_model, find_changed_tensors


def create_described_classifier(dataset):
    torch.manual_seed(0)
    return create_untrained_model(create_classifier(len(dataset.classes)), dataset.classes, datasets.SIDE)


def get_recorded_augmentation(model):
    return model.history.float_training["augment"]


@pytest.fixture(scope="module")
def mirrored_dataset(tmp_path_factory):
    return datasets.create_dataset(tmp_path_factory.mktemp("mirrored"), datasets.MIRRORED)


@pytest.fixture(scope="module")
def untrained_model(mirrored_dataset):
    return create_described_classifier(mirrored_dataset)


@pytest.fixture(scope="module")
def trained_model(untrained_model, mirrored_dataset):
    return train_model(untrained_model, mirrored_dataset.train, precision="fp32")


def test_mirrored_classes_are_learned_and_qat_inherits_the_decision(trained_model, mirrored_dataset):
    assert score_model(trained_model, mirrored_dataset.val)["top1"] > 0.95
    quantized = qpipe.quantize(trained_model, [create_images(8, datasets.SIDE)], max_damage=None)
    schedule = create_schedule(TrainSettings(), quantized, 96)
    assert schedule.augment.flip == 0
    assert "flip" not in schedule.undecided_augmentations


@pytest.mark.parametrize(
    ("class_specs", "name", "expected_value"),
    [
        (datasets.MIRRORED_AMONG_OTHERS, "flip", 0),
        (datasets.BRIGHTNESS, "hsv", (0, 0, 0)),
        (datasets.SIZE, "scale", 0),
        (datasets.INVARIANT, "flip", 0.5),
    ],
    ids=["mirrored_among_others", "brightness", "size", "invariant"],
)
def test_the_data_decides_each_augmentation(tmp_path, class_specs, name, expected_value):
    dataset = datasets.create_dataset(tmp_path, class_specs)
    trained = train_model(create_described_classifier(dataset), dataset.train, precision="fp32")
    assert get_recorded_augmentation(trained)[name] == expected_value
    assert score_model(trained, dataset.val)["top1"] > 0.95


@pytest.mark.parametrize("role", ["student", "teacher"])
def test_a_trained_model_decides_before_the_first_step(untrained_model, trained_model, mirrored_dataset, capsys, role):
    student, teacher = (trained_model, None) if role == "student" else (untrained_model, trained_model)
    result = train_model(student, mirrored_dataset.train, teacher=teacher, epochs=1)
    assert get_recorded_augmentation(result)["flip"] == 0
    assert "augment.flip turns 'class_" in capsys.readouterr().out


def test_an_explicit_flip_wins(trained_model, mirrored_dataset):
    result = train_model(trained_model, mirrored_dataset.train, augment={"flip": 1}, lr=0.01, precision="fp32")
    assert get_recorded_augmentation(result)["flip"] == 1
    assert score_model(result, mirrored_dataset.val)["top1"] < 0.1


def test_distillation_alone_keeps_every_augmentation(trained_model, mirrored_dataset):
    result = train_model(trained_model, mirrored_dataset.train, teacher=trained_model, label_weight=0, epochs=1)
    assert get_recorded_augmentation(result)["flip"] == 0.5
    assert "flip" in result.history.float_training["undecided_augmentations"]


@pytest.mark.parametrize("interrupted_epoch", [2, 6], ids=["undecided", "decided"])
def test_a_resumed_run_decides_the_same(untrained_model, trained_model, mirrored_dataset, interrupted_epoch):
    def interrupt_epoch(state, _):
        if state.epoch == interrupted_epoch:
            raise KeyboardInterrupt

    arguments = {"precision": "fp32", "directory": Path("run")}
    with pytest.raises(KeyboardInterrupt):
        train_model(untrained_model, mirrored_dataset.train, on_epoch=interrupt_epoch, **arguments)
    resumed = train_model(untrained_model, mirrored_dataset.train, **arguments)
    assert not find_changed_tensors(resumed, trained_model)
    assert resumed.history == trained_model.history


def test_a_detector_learns_mirrored_classes(tmp_path):
    dataset = datasets.create_dataset(tmp_path, datasets.MIRRORED, with_boxes=True)
    source = YoloSource(loader="yolo", backbone="test_resnet", pretrained=False, width=32)
    trained = train_model(source.load_model(dataset, 64), dataset.train, epochs=9, precision="fp32")
    assert get_recorded_augmentation(trained)["flip"] == 0
    assert score_model(trained, dataset.val)["map50"] > 0.8


def test_a_segmenter_learns_mirrored_classes(mirrored_dataset, tmp_path):
    samples = []
    for sample in mirrored_dataset.train:
        is_shape = np.asarray(Image.open(sample.path).convert("L")) > 128
        mask_path = tmp_path / sample.path.name
        Image.fromarray(is_shape.astype(np.uint8) * (1 + sample.label.index)).save(mask_path)
        samples.append(Sample(sample.path, MaskLabel(mask_path, np.arange(3))))
    module = create_chain(
        create_block(3, 16, stride=2), create_block(16, 16, 5), create_block(16, 16, 5), nn.Conv2d(16, 3, 1)
    )
    segmenter = create_untrained_model(module, ["background", "a", "b"], datasets.SIDE, role="mask_logits")
    trained = train_model(segmenter, samples, epochs=12, lr=0.01, precision="fp32")
    assert get_recorded_augmentation(trained)["flip"] == 0
    assert score_model(trained, samples)["miou"] > 0.75
