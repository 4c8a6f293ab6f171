"""Builds a timm classifier for a dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from timm.utils import natural_key
from torch import nn

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Dataset, draw_samples, normalize_class_name
from qpipe.ir.model import Model
from qpipe.ir.preprocessing import Preprocessing
from qpipe.sources.description import describe
from qpipe.sources.imagenet import CLASS_COUNT, match_imagenet_classes
from qpipe.sources.source import ImageSize
from qpipe.sources.timm import TimmSource
from qpipe.sources.timm_models import capture_with_weights, create_timm_model, limit_side_to_images
from qpipe.tasks.loading import create_loader
from qpipe.tasks.registry import get_task_class, has_labels_for

_RESIZE_BY_CROP_MODE = {"center": "crop", "squash": "stretch_crop", "border": "letterbox_crop"}
_CHANNELS_BY_COUNT = {1: "gray", 3: "rgb", 4: "rgba"}
_ORDER_SAMPLE_COUNT = 64  # training images that decide between two class orders; more would only cost time
_NEW_HEAD_STD = 1e-3  # some families scale theirs by the class count, which for a few classes gives huge logits


def load_classifier(source: TimmSource, dataset: Dataset, image_size: ImageSize) -> Model:
    """Return the classifier with its own head if that knows the dataset's classes, and else with a new one."""
    if dataset.label_type and not has_labels_for(get_task_class(source.task), dataset):
        raise QpipeError("model=timm is a classifier and needs data=imagefolder.")
    with torch.device("meta"):
        config = create_timm_model(source.name, "name", pretrained=False).pretrained_cfg
    head_classes = _find_head_classes(source, config, dataset)
    keeps_head = bool(head_classes) or not (dataset.classes or source.classes)
    is_trained = bool(source.weights) or (source.uses_hub_weights and keeps_head)
    classes = head_classes or source.classes or dataset.classes

    options: dict[str, Any] = {} if keeps_head else {"num_classes": len(classes)}
    has_fixed_size = config.get("fixed_input_size")
    if image_size and has_fixed_size:
        options["img_size"] = image_size
    module = create_timm_model(source.name, "name", source.uses_hub_weights, **options)
    new_layers = _reset_head(module, config) if source.uses_hub_weights and not keeps_head else []

    size = image_size or tuple(config["input_size"][1:])
    if not (image_size or has_fixed_size or is_trained):
        size = limit_side_to_images(config["input_size"][-1], dataset)
    model = capture_with_weights(module, source, _create_preprocessing(config, size))
    model.signature = model.signature.replace(outputs=[{"name": "logits"}])
    model = describe(model, outputs=["logits"], classes=classes)
    if source.weights and not (head_classes or source.classes) and dataset.classes:
        model.signature = model.signature.replace(classes=_choose_class_order(model, dataset))
    model.history = model.history.replace(trained=is_trained, new_layers=new_layers)
    return model


def _find_head_classes(source: TimmSource, config: Mapping[str, Any], dataset: Dataset) -> Sequence[str] | None:
    """Return a name for each output of the model's own head, if every class of the dataset is among them."""
    if not (source.uses_hub_weights or source.weights):
        return None
    names = source.classes or config.get("label_names")
    if names and len(names) == config.get("num_classes"):
        known_names = set(map(normalize_class_name, names))
        if source.classes or known_names.issuperset(dataset.classes):
            return tuple(names)
    if source.uses_hub_weights and config.get("num_classes") == CLASS_COUNT and dataset.classes:
        return match_imagenet_classes(dataset.classes)
    return None


def _reset_head(module: nn.Module, config: Mapping[str, Any]) -> list[str]:
    """Give the new head small weights, and return the names of its layers."""
    head = config.get("classifier") or ()
    layer_names = [head] if isinstance(head, str) else list(head)
    for name, weight in module.named_parameters():
        if name.removesuffix(".weight") in layer_names:
            nn.init.normal_(weight, std=_NEW_HEAD_STD)
    return layer_names


def _create_preprocessing(config: Mapping[str, Any], size: ImageSize) -> Preprocessing:
    crop_mode = config.get("crop_mode") or "center"
    if crop_mode not in _RESIZE_BY_CROP_MODE:
        raise QpipeError(f"model.name: timm's crop_mode '{crop_mode}' is not supported. Use model=custom.")
    return Preprocessing.parse(
        {
            "size": size,
            "resize": _RESIZE_BY_CROP_MODE[crop_mode],
            "crop_fraction": config["crop_pct"],
            "interpolation": "bicubic" if config["interpolation"] == "bicubic" else "bilinear",
            "channels": _CHANNELS_BY_COUNT.get(config["input_size"][0]),
            "mean": config["mean"],
            "std": config["std"],
        },
        "model",
    )


@torch.no_grad()
def _choose_class_order(model: Model, dataset: Dataset) -> Sequence[str]:
    """Return the order of class names that a checkpoint was trained with, as its predictions on training images show.

    timm's training script sorts names naturally and ignores case (`type2` before `type10`). torchvision sorts by code
    point, as the dataset does.
    """
    natural_order = sorted(dataset.classes, key=natural_key)
    natural_indices = torch.tensor([natural_order.index(name) for name in dataset.classes])
    moved_samples = [
        sample
        for sample in dataset.train
        if sample.label and natural_indices[sample.label.get_stratum()] != sample.label.get_stratum()
    ]
    if not moved_samples:
        return dataset.classes
    natural_lead = 0
    for batch in create_loader(draw_samples(moved_samples, _ORDER_SAMPLE_COUNT, seed=0), model.signature):
        predictions = model.run(batch.inputs)[0].argmax(1)
        natural_lead += int((predictions == natural_indices[batch.targets]).sum())
        natural_lead -= int((predictions == batch.targets).sum())
    return natural_order if natural_lead >= 0 else dataset.classes
