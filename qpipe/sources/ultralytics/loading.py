"""Captures a checkpoint's network, and describes it with what the checkpoint records."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx, nn

from qpipe._utils.errors import QpipeError
from qpipe._utils.progress import console
from qpipe.data.dataset import Dataset, normalize_class_name
from qpipe.data.files import format_names
from qpipe.data.settings import Augmentation
from qpipe.ir.capture import capture
from qpipe.ir.history import DropInRecord
from qpipe.ir.model import Model
from qpipe.ir.preprocessing import Preprocessing
from qpipe.ir.signature import SOURCE_ROLE_PREFIX, OutputSpec
from qpipe.sources.description import create_example_image
from qpipe.sources.source import ImageSize
from qpipe.sources.ultralytics import UltralyticsSource
from qpipe.sources.ultralytics.adapter import adapt_network
from qpipe.sources.ultralytics.checkpoint import Checkpoint, read_checkpoint
from qpipe.tasks.detection.options import YOLO_SCORING_OPTIONS
from qpipe.tasks.registry import find_task_by_roles, has_labels_for


class _Head(NamedTuple):
    """What one of ultralytics' tasks means to qpipe."""

    roles: tuple[str, ...]  # of the adapter's first outputs
    end2end_roles: tuple[str, ...]
    preprocessing: Mapping[str, Any]
    task_options: Mapping[str, Any]


def _describe_detector(dense_role: str, selected_role: str, *other_roles: str) -> _Head:
    end2end_roles = (selected_role, *other_roles, "candidates")
    return _Head((dense_role, *other_roles), end2end_roles, {"resize": "letterbox"}, YOLO_SCORING_OPTIONS)


_HEADS = {
    "classify": _Head(("probabilities", "class_logits"), (), {"resize": "crop", "crop_fraction": 1.0}, {}),
    "detect": _describe_detector("cxcywh_scores", "selected_boxes"),
    "segment": _describe_detector("cxcywh_scores_coefficients", "selected_boxes_coefficients", "mask_prototypes"),
    "pose": _describe_detector("cxcywh_scores_keypoints", "selected_boxes_keypoints"),
    "obb": _describe_detector("cxcywh_scores_angle", "selected_cxcywh_angle"),
}
_CHANNELS_BY_COUNT = {1: "gray", 3: "rgb"}
_MAX_SCALE_CHANGE = 0.95  # ultralytics allows 1, which may shrink an image to nothing


def load_model(source: UltralyticsSource, dataset: Dataset, image_size: ImageSize) -> Model:
    """Return the captured network of the checkpoint that `source` names. Every setting is checked before capturing."""
    checkpoint = read_checkpoint(source.weights, source.trusted)
    if checkpoint.task not in _HEADS or not (checkpoint.task == "classify" or hasattr(checkpoint.head, "dfl")):
        raise QpipeError(
            f"model.weights: '{source.weights}' has a {type(checkpoint.head).__name__} head, for the task "
            f"'{checkpoint.task}'. Supported are the YOLO heads for {', '.join(_HEADS)}."
        )
    head = _HEADS[checkpoint.task]
    preprocessing = _create_preprocessing(source, checkpoint, image_size)
    adapter = adapt_network(checkpoint, source.end2end, source.dynamic_size)
    roles = head.end2end_roles if adapter.is_end2end else head.roles
    task = find_task_by_roles(roles)
    if dataset.label_type and task.label_type and not has_labels_for(task, dataset):
        raise QpipeError(
            f"'{source.weights}' is a model for {task.name}, which needs {task.label_type.description}, but the data "
            f"has {dataset.label_type.description}. Set data= to a dataset of that kind, or to unlabelled images."
        )
    classes = _get_classes(source, checkpoint)
    _compare_classes(classes, dataset.classes)

    model = capture(adapter, (create_example_image(preprocessing),), dynamic_size=source.dynamic_size)
    _merge_repeated_nodes(model)
    metadata = {
        "task": checkpoint.task,
        "head": type(checkpoint.head).__name__,
        "stride": _get_stride(checkpoint),
        "end2end": adapter.is_end2end,
    }
    task_options = dict(head.task_options)
    if hasattr(checkpoint.head, "kpt_shape"):
        task_options["keypoint_shape"] = metadata["kpt_shape"] = list(checkpoint.head.kpt_shape)
    model.signature = model.signature.replace(
        outputs=_describe_outputs(len(model.signature.outputs), roles, task.training_roles),
        task=task.name,
        task_options=task_options,
        preprocessing=preprocessing,
        classes=classes,
    )
    model.history = model.history.replace(
        drop_in=DropInRecord(source=source.loader, options=metadata),
        augmentation=_convert_augmentation(checkpoint.train_arguments).model_dump(mode="json"),
    )
    height, width = preprocessing.size
    console.print(f"  {source.weights.name}: {task.name}, {len(classes)} classes, {height}x{width} pixels")
    return model


def _get_stride(checkpoint: Checkpoint) -> int:
    return int(checkpoint.network.stride.max())


def _create_preprocessing(source: UltralyticsSource, checkpoint: Checkpoint, image_size: ImageSize) -> Preprocessing:
    channel_count = next(layer.in_channels for layer in checkpoint.network.modules() if isinstance(layer, nn.Conv2d))
    if channel_count not in _CHANNELS_BY_COUNT:
        raise QpipeError(f"model.weights: the model takes {channel_count} channels. Supported are 1 and 3.")
    stride = _get_stride(checkpoint)
    trained_size = checkpoint.train_arguments["imgsz"]
    trained_side = max(trained_size) if isinstance(trained_size, list | tuple) else trained_size
    settings = {
        "size": math.ceil(trained_side / stride) * stride,  # as ultralytics rounds it
        "channels": _CHANNELS_BY_COUNT[channel_count],
        "mean": [0.0],
        "std": [1.0],
        **_HEADS[checkpoint.task].preprocessing,
        **source.preprocessing.model_dump(exclude_unset=True),
    }
    if image_size:
        settings["size"] = image_size
    preprocessing = Preprocessing.parse(settings, "model.preprocessing")
    if any(side % stride for side in preprocessing.size):
        setting = "data.image_size" if image_size else "model.preprocessing.size"
        raise QpipeError(f"{setting} must be a multiple of the model's stride, {stride}, not {settings['size']}.")
    return preprocessing


def _get_classes(source: UltralyticsSource, checkpoint: Checkpoint) -> list[str]:
    names = checkpoint.network.names
    classes = [str(names[index]) for index in range(len(names))]
    if source.classes is not None and len(source.classes) != len(classes):
        raise QpipeError(f"model.classes has {len(source.classes)} names, but the model has {len(classes)} classes.")
    return source.classes or classes


def _compare_classes(model_classes: Sequence[str], data_classes: Sequence[str]) -> None:
    """Refuse data with classes that the model lacks, and report data that numbers its classes differently."""
    known_names = [normalize_class_name(name) for name in model_classes]
    unknown_names = [name for name in data_classes if name not in known_names]
    if unknown_names:
        raise QpipeError(
            f"The data's class names differ from the checkpoint's. The checkpoint lacks {format_names(unknown_names)}; "
            f"its {len(model_classes)} classes are {format_names(model_classes)}. Set data= to the dataset that it was "
            "trained on. If only the names differ, list the data's names in the checkpoint's order in model.classes."
        )
    if list(data_classes) != known_names[: len(data_classes)]:
        console.print(
            "  the data numbers its classes differently from the checkpoint: qpipe matches them by name, whereas "
            "ultralytics' validator would match them by index"
        )


def _describe_outputs(output_count: int, roles: Sequence[str], training_roles: frozenset[str]) -> list[OutputSpec]:
    outputs = []
    for index in range(output_count):
        role = roles[index] if index < len(roles) else f"{SOURCE_ROLE_PREFIX}{index - len(roles)}"
        is_deployed = index < len(roles) and role not in training_roles
        outputs.append(OutputSpec(name=f"output{index}" if is_deployed else role, role=role, deployed=is_deployed))
    return outputs


def _convert_augmentation(arguments: Mapping[str, Any]) -> Augmentation:
    scale = arguments["scale"]
    if isinstance(scale, list | tuple):  # the smallest and the largest factor
        scale = max(abs(factor - 1) for factor in scale)
    return Augmentation(
        mosaic=arguments["mosaic"],
        scale=min(scale, _MAX_SCALE_CHANGE),
        translate=arguments["translate"],
        degrees=min(abs(arguments["degrees"]), 180),
        flip=arguments["fliplr"],
        hsv=(arguments["hsv_h"], arguments["hsv_s"], arguments["hsv_v"]),
    )


def _merge_repeated_nodes(model: Model) -> None:
    """Eliminate common subexpressions, which the head's second call leaves."""
    first_nodes: dict[str, fx.Node] = {}
    for node in list(model.graph.nodes):
        if node.op in ("call_function", "get_attr"):
            first_node = first_nodes.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if first_node is not node:
                node.replace_all_uses_with(first_node)
                model.graph.erase_node(node)
