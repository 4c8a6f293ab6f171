"""Tiny checkpoints and datasets, made with a real ultralytics."""

from importlib import resources
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from qpipe.data.dataset import Dataset
from qpipe.sources.registry import parse_model_settings
from qpipe.sources.ultralytics import checkpoint

SIZE = 64
CLASSES = ("cat", "dög", "it's")
NO_DATA = Dataset((), [], [])
KEYPOINT_SHAPE = [2, 3]
_MODEL_CLASSES = {
    "detect": "DetectionModel",
    "segment": "SegmentationModel",
    "pose": "PoseModel",
    "obb": "OBBModel",
    "classify": "ClassificationModel",
}
# Strides 8, 16 and 32 in few layers, since capturing takes time for each one.
_SHORT_BACKBONE = [[-1, 1, "Conv", [channel_count, 3, 2]] for channel_count in (64, 64, 128, 128, 256)]


def import_ultralytics():
    """Return the package as qpipe imports it, which is offline, or skip the test."""
    if find_spec("ultralytics") is None:
        pytest.skip("ultralytics is not installed")
    return checkpoint.import_ultralytics()


def write_checkpoint(yaml_name, task="detect", layers=None, **train_arguments):
    """Write `best.pt` with the head of one of ultralytics' YAML files, on a short backbone plus `layers`."""
    ultralytics = import_ultralytics()
    (yaml_path,) = Path(resources.files("ultralytics") / "cfg" / "models").glob(f"*/{yaml_name}.yaml")
    config = yaml.safe_load(yaml_path.read_bytes())
    _, *head = config["head"][-1]
    backbone = [*_SHORT_BACKBONE, *(layers or [])]
    head_inputs = -1 if task == "classify" else [2, 3, len(backbone) - 1]
    config.update(nc=len(CLASSES), scale="n", backbone=backbone, head=[[head_inputs, *head]])
    if task == "pose":
        config["kpt_shape"] = KEYPOINT_SHAPE
    network = getattr(ultralytics.nn.tasks, _MODEL_CLASSES[task])(config, verbose=False)
    network.names = dict(enumerate(CLASSES))

    # With its initial statistics, a network's outputs hardly depend on the image.
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        network.train()(torch.rand(8, 3, SIZE, SIZE))
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.03
    # The initial biases give no score above any threshold, boxes far larger than the image, and empty masks.
    for name, parameter in network.model[-1].named_parameters():
        branch_name = name.removeprefix("one2one_")
        if branch_name == "cv3.0.2.bias":
            parameter.data.fill_(-4)
        elif branch_name == "cv2.0.2.bias" and len(parameter) > 4:
            parameter.data.copy_(-torch.arange(len(parameter) // 4).repeat(4) / 2)
        elif branch_name == "cv4.0.2.bias" and task == "segment":
            parameter.data.fill_(1)
    network.eval().half().requires_grad_(False)
    train_arguments = {"task": task, "imgsz": SIZE, "data": str(Path("data.yaml").absolute()), **train_arguments}
    torch.save({"model": network, "train_args": train_arguments}, "best.pt")


def create_source(**settings):
    return parse_model_settings({"loader": "ultralytics", "weights": "best.pt", **settings})


def write_dataset(task="detect"):
    """Write images of noise with one object each, and return the path that `data=` takes."""
    random = np.random.default_rng(0)
    rows_by_task = {
        "detect": "0.5 0.5 0.6 0.4",
        "pose": "0.5 0.5 0.6 0.4 0.3 0.4 2 0.7 0.6 2",
        "segment": "0.2 0.3 0.8 0.3 0.7 0.7 0.5 0.8 0.2 0.7",
        "obb": "0.2 0.3 0.8 0.3 0.8 0.7 0.2 0.7",
    }
    for split in ("train", "val"):
        for index in range(6):
            class_index = index % len(CLASSES)
            directory = Path("dataset", split, CLASSES[class_index] if task == "classify" else "images")
            directory.mkdir(parents=True, exist_ok=True)
            pixels = random.integers(0, 256, (48 + 16 * (index % 2), SIZE, 3), np.uint8)
            Image.fromarray(pixels).save(directory / f"{index}.png")
            if task != "classify":
                label_path = Path("dataset", split, "labels", f"{index}.txt")
                label_path.parent.mkdir(exist_ok=True)
                label_path.write_text(f"{class_index} {rows_by_task[task]}\n")
    if task == "classify":
        return "dataset"
    document = {"train": "train/images", "val": "val/images", "names": list(CLASSES)}
    if task == "pose":
        document.update(kpt_shape=KEYPOINT_SHAPE, flip_idx=[0, 1])
    Path("dataset/data.yaml").write_text(yaml.safe_dump(document))
    return "dataset/data.yaml"
