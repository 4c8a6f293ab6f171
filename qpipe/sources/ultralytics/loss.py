"""Calls a checkpoint's own criterion with qpipe's outputs and targets."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_convert

from qpipe.ir.model import Model
from qpipe.sources.ultralytics import UltralyticsSource
from qpipe.sources.ultralytics.adapter import FEATURE_MAPS_KEY
from qpipe.sources.ultralytics.checkpoint import read_checkpoint


def create_loss(source: UltralyticsSource, model: Model) -> Callable[..., Tensor] | None:
    """Return `loss(outputs, targets)` for `model`, or None if fusion has removed a head that the criterion needs."""
    checkpoint = read_checkpoint(source.weights, source.trusted)
    if getattr(checkpoint.head, "cv2", True) is None:
        return None
    network = checkpoint.network.to(model.device).requires_grad_(False)
    # qpipe's targets hold one mask for all objects of an image, which is what `overlap_mask` means.
    network.args = SimpleNamespace(**{**checkpoint.train_arguments, "overlap_mask": True})
    assert model.signature.preprocessing is not None
    return CheckpointLoss(network.init_criterion(), network.stride.int().tolist(), model.signature.preprocessing.size)


class CheckpointLoss:
    """The criterion's loss for each image of a batch, on average."""

    def __init__(self, criterion: Callable[..., Any], strides: list[int], size: tuple[int, int]) -> None:
        self._criterion = criterion
        self._strides = strides
        self._size = size

    def __call__(self, outputs: Any, targets: Tensor | Mapping[str, Tensor]) -> Tensor:
        raw_predictions = outputs[-1]
        if isinstance(targets, Tensor):
            loss, _ = self._criterion(raw_predictions, {"cls": targets})
            return loss
        terms, _ = self._criterion(self._add_feature_maps(raw_predictions), self._convert_targets(targets))
        return terms.sum() / len(targets["labels"])  # the criterion multiplies by the batch size

    def _add_feature_maps(self, raw_predictions: Mapping[str, Any]) -> dict[str, Any]:
        """Return `raw_predictions` with maps of the right sizes, from which the criterion derives its anchors."""
        if "boxes" not in raw_predictions:
            return {head_name: self._add_feature_maps(values) for head_name, values in raw_predictions.items()}
        boxes = raw_predictions["boxes"]
        height, width = self._size
        feature_maps = [boxes.new_zeros(len(boxes), 1, height // stride, width // stride) for stride in self._strides]
        return {**raw_predictions, FEATURE_MAPS_KEY: feature_maps}

    def _convert_targets(self, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return one row for each object, without padding, with coordinates as fractions of the input."""
        labels = targets["labels"]
        is_object = labels >= 0
        height, width = self._size
        if "oriented_boxes" in targets:
            boxes = targets["oriented_boxes"][is_object]
        else:
            boxes = box_convert(targets["boxes"][is_object], "xyxy", "cxcywh")
        divisors = boxes.new_tensor([width, height, width, height, 1])
        batch = {
            "batch_idx": is_object.nonzero()[:, 0].float(),
            "cls": labels[is_object][:, None].float(),
            "bboxes": boxes / divisors[: boxes.shape[1]],
        }
        if "keypoints" in targets:
            batch["keypoints"] = targets["keypoints"][is_object] / divisors[2:]
        if "masks" in targets:
            masks = targets["masks"].long()
            # Entry 0 is the background, which the criterion tells from class 0 by the instance mask.
            class_table = torch.nn.functional.pad(labels.clamp_min(0), (1, 0))
            batch["masks"] = masks.float()
            batch["sem_masks"] = class_table.gather(1, masks.flatten(1)).view_as(masks).float()
        return batch
