"""Non-maximum suppression with results of a fixed size. The scorer calls it, and export writes it into files."""

import math

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_iou

from qpipe.ir.kernels.nms import suppress_scores
from qpipe.ir.signature import Suppression

BATCH_OUTPUTS = ("num_predictions", "pred_boxes", "pred_scores", "pred_classes")
FLAT_OUTPUTS = ("detections",)
_MAX_COORDINATE = 2.0**13  # pixels; one wild box must not shift the others to where float32 is coarse
# Two files' detections count as the same within these, which allow for integer rounding.
_MIN_MATCHING_IOU = 0.8
_MAX_MATCHING_SCORE_DIFFERENCE = 0.1


def suppress_boxes(boxes: Tensor, scores: Tensor, settings: Suppression) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the `batch` layout, for the best class of each of the corner `boxes` [B, A, 4] with `scores` [B, A, C]."""
    best_scores, classes = scores.max(2)
    max_count = settings.max_detections
    kept_scores = suppress_scores(
        separate_classes(boxes, classes), best_scores, max_count, settings.iou_threshold, settings.score_threshold
    )
    sorted_scores, order = functional.pad(kept_scores, (0, max_count), value=-1).topk(max_count)
    is_detection = sorted_scores >= 0
    order = order * is_detection.long()
    sorted_boxes = torch.where(is_detection[..., None], boxes.gather(1, order[..., None].expand(-1, -1, 4)), -1)
    sorted_classes = torch.where(is_detection, classes.gather(1, order), -1)
    return is_detection.long().sum(1, keepdim=True), sorted_boxes, sorted_scores, sorted_classes


def separate_classes(boxes: Tensor, classes: Tensor) -> Tensor:
    """Shift `boxes` [B, A, 4] to one region for each of `classes`, so that one pass suppresses within classes only."""
    bounded_boxes = boxes.clamp(-_MAX_COORDINATE, _MAX_COORDINATE)
    region_size = bounded_boxes.amax((1, 2)) - bounded_boxes.amin((1, 2)) + 1
    return bounded_boxes + (classes.to(boxes.dtype) * region_size[:, None])[..., None]


def flatten_detections(boxes: Tensor, scores: Tensor, classes: Tensor) -> Tensor:
    """Return the `flat` layout: [N, 7] as image index, x1, y1, x2, y2, score, class."""
    image_indices = torch.arange(scores.shape[0], device=scores.device).to(scores.dtype)[:, None].expand_as(scores)
    columns = [image_indices[..., None], boxes, scores[..., None], classes[..., None].to(scores.dtype)]
    rows = torch.cat(columns, 2).flatten(0, 1)
    return rows.index_select(0, (scores.flatten() >= 0).nonzero()[:, 0])


def count_unmatched_detections(first: Tensor, second: Tensor) -> list[tuple[int, int]]:
    """For each of two sets of rows [N, 6] of one image, count those without a match in the other, and all of them."""
    is_match = box_iou(first[:, :4], second[:, :4]) > _MIN_MATCHING_IOU
    is_match |= torch.cdist(first[:, :4], second[:, :4], math.inf) < 1  # a box without area has no IoU
    is_match &= first[:, 5:6] == second[:, 5]
    is_match &= (first[:, 4:5] - second[:, 4]).abs() < _MAX_MATCHING_SCORE_DIFFERENCE
    return [(int((~is_match.any(1)).sum()), len(first)), (int((~is_match.any(0)).sum()), len(second))]
