"""What the `train` stage adds to `train_model`."""

from pathlib import Path

import pytest

import qpipe
from tests.training import datasets
from tests.training.utils import find_changed_tensors

RECIPE = """
defaults:
  - override /model: custom
  - override /data: imagefolder
  - override /tracking: none
model: {_target_: tests.helpers.create_classifier, classes: [class_0, class_1, unlabelled], trained: true}
data: {image_size: 16, root: images}
stages:
  default: {uses: train, teacher: model, epochs: 1}
  teacher_only: {uses: train, teacher: model, epochs: 1, label_weight: 0}
  with_labels: {uses: train, teacher: model, epochs: 1, label_weight: 1}
"""
CUSTOM_DATA_RECIPE = """
defaults:
  - override /model: custom
  - override /data: custom
  - override /tracking: none
model: {_target_: tests.helpers.create_classifier, trained: true}
data: {_target_: tests.training.user_code.create_batches}
stages:
  prune: {ratio: 0.5, schedule: linear}
  recover: {uses: train, input: prune, teacher: model, epochs: 2}
"""


@pytest.fixture(autouse=True)
def _create_project(_isolated, tmp_path):
    for sample in datasets.create_dataset(tmp_path, datasets.INVARIANT, train_count=64, val_count=0).train:
        class_directory = Path("images", f"class_{sample.label.index}")
        class_directory.mkdir(parents=True, exist_ok=True)
        sample.path.rename(class_directory / sample.path.name)
    Path("recipes").mkdir()
    Path("recipes/partial.yaml").write_text(RECIPE)


def test_labels_for_only_some_classes_do_not_overrule_the_teacher():
    stages = qpipe.run("partial")["stages"]
    models = {name: qpipe.load(stage["files"]["model"]) for name, stage in stages.items()}
    assert not find_changed_tensors(models["default"], models["teacher_only"])
    assert find_changed_tensors(models["default"], models["with_labels"])


def test_custom_batches_are_distilled_from_and_refuse_a_batch_size():
    Path("recipes/batches.yaml").write_text(CUSTOM_DATA_RECIPE)
    summary = qpipe.run("batches")
    assert summary["stages"]["recover"]["metrics"]["epochs"] == 2
    assert "`batch_size` cannot apply" in str(qpipe.run("batches", ["stages.recover.batch_size=2"]))
