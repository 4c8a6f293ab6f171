"""Selects the detections that are scored from a prediction for every anchor."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.ops import nms

from qpipe.ir.signature import Suppression
from qpipe.tasks.detection.matching import DETECTIONS_PER_OBJECT
from qpipe.tasks.detection.suppression import separate_classes

SCORING_SUPPRESSION = Suppression(score_threshold=0.001)
_CANDIDATES_PER_DETECTION = 10  # more would find a few low-scoring objects, but suppression takes quadratic time

# Takes rows by descending score and an IoU threshold, and returns the indices of the rows to keep, in order.
type RowSuppressor = Callable[[Tensor, float], Tensor]


def get_suppression(file_suppression: Suppression | None, iou_threshold: float, object_count: int) -> Suppression:
    """Return the suppression to score raw outputs with.

    Args:
        file_suppression: The thresholds of the file that these outputs are compared with, if it has NMS embedded.
        iou_threshold: The threshold otherwise.
        object_count: The number of labelled objects in the image. Many objects raise the limit on detections.
    """
    suppression = file_suppression or SCORING_SUPPRESSION.model_copy(update={"iou_threshold": iou_threshold})
    # If the file's limit hides objects, its baseline shares the limit only where the user lowered it on purpose.
    is_limit_lowered = suppression.max_detections < SCORING_SUPPRESSION.max_detections
    if file_suppression and (is_limit_lowered or object_count <= suppression.max_detections):
        return suppression
    max_detections = max(suppression.max_detections, DETECTIONS_PER_OBJECT * object_count)
    return suppression.model_copy(update={"max_detections": max_detections})


def select_detections(
    boxes: Tensor, scores: Tensor, extras: Tensor, suppression: Suppression, multi_label: bool, suppress: RowSuppressor
) -> Tensor:
    """Return one image's rows of x1, y1, x2, y2, score, class and extra values, by descending score.

    Args:
        boxes: Corner boxes, [A, 4]. Those that are not finite are dropped.
        scores: Class scores, [A, C].
        extras: The values that follow the class, [A, E].
        suppression: The thresholds and the limit.
        multi_label: Whether every class of a box is a candidate, and not only its best one.
        suppress: The task's non-maximum suppression.
    """
    scores = scores.nan_to_num(0) * boxes.isfinite().all(1, keepdim=True)
    if multi_label:
        anchor_indices, classes = (scores > suppression.score_threshold).nonzero().unbind(1)
    else:
        anchor_indices = (scores.amax(1) > suppression.score_threshold).nonzero()[:, 0]
        classes = scores[anchor_indices].argmax(1)
    max_count = _CANDIDATES_PER_DETECTION * max(suppression.max_detections, SCORING_SUPPRESSION.max_detections)
    order = scores[anchor_indices, classes].argsort(descending=True, stable=True)[:max_count]
    anchor_indices = anchor_indices[order]
    classes = classes[order]
    columns = [boxes[anchor_indices], scores[anchor_indices, classes, None], classes[:, None], extras[anchor_indices]]
    rows = torch.cat([column.float() for column in columns], 1).cpu()
    if not len(rows):
        return rows
    return rows[suppress(rows, suppression.iou_threshold)[: suppression.max_detections]]


def suppress_upright_rows(rows: Tensor, iou_threshold: float) -> Tensor:
    """Return the indices of the `rows` that greedy NMS keeps within each class."""
    (boxes,) = separate_classes(rows[None, :, :4], rows[None, :, 5])
    return nms(boxes, rows[:, 4], iou_threshold)
