"""Matches one image's detections to its objects by COCO's rules (Lin et al., "Microsoft COCO", 2014).

The matches do not depend on other images, so they are made once, and any subset of images is then cheap to score.
"""

from collections.abc import Callable
from typing import NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from qpipe.data.labels import BoxLabel

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_ALL_THRESHOLDS = (1 << len(IOU_THRESHOLDS)) - 1
_COCO_MAX_DETECTIONS = 100  # of one class in one image
# Limits on detections rise to this multiple of an image's objects: less would cut off low-scoring true positives.
DETECTIONS_PER_OBJECT = 2
_MAX_PAIR_COUNT = 2**20  # detection-object pairs in memory at once

# Takes rows of detections, and returns their IoU or another similarity with each object, [detections, objects].
type OverlapFunction = Callable[[NDArray[np.float32]], NDArray[np.float64]]


class Record(TypedDict):
    """One image's detections, by descending score. Bit `i` of a mask stands for `IOU_THRESHOLDS[i]`."""

    scores: list[float]
    classes: list[int]
    true_positive_masks: list[int]
    ignored_masks: list[int]  # the detection matched a crowd or a difficult object
    object_classes: list[int]  # of the objects that are not ignored
    confusions: list[tuple[int, int]]  # an object's class, and that of the best detection of any class on it
    box_record: NotRequired[Record]  # the matches by box, where these are by mask or by keypoints


def create_record(
    detections: NDArray[np.float32],
    image_area: NDArray[np.float32],
    label: BoxLabel,
    compute_overlaps: OverlapFunction | None = None,
) -> Record:
    """Match an image's detections to its objects.

    Args:
        detections: Rows of x1, y1, x2, y2, score, class and any extra values, in input pixels.
        image_area: The box that the image occupies in the input.
        label: The image's objects.
        compute_overlaps: The similarity to match by. By default it is the IoU of the boxes.
    """
    detections = _limit_detections(detections[np.isfinite(detections).all(1)], label)
    classes = detections[:, 5].astype(np.int64)
    object_boxes = label.boxes * np.tile(image_area[2:] - image_area[:2], 2)

    def compute_box_overlaps(rows: NDArray[np.float32]) -> NDArray[np.float64]:
        return compute_box_ious(clip_to_image(rows[:, :4], image_area), object_boxes, label.crowd)

    detection_indices, object_indices, ious = _find_overlaps(
        detections, len(label.classes), compute_overlaps or compute_box_overlaps
    )

    is_same_class = classes[detection_indices] == label.classes[object_indices]
    true_positive_masks, ignored_masks = _match_greedily(
        detection_indices[is_same_class], object_indices[is_same_class], ious[is_same_class], len(detections), label
    )

    # Overlaps are in the order of the detections, so an object's first overlap has the highest score.
    is_required = ~label.ignored[object_indices]
    detected_objects, first_overlaps = np.unique(object_indices[is_required], return_index=True)
    predicted_classes = classes[detection_indices[is_required][first_overlaps]]
    return Record(
        scores=detections[:, 4].tolist(),
        classes=classes.tolist(),
        true_positive_masks=true_positive_masks,
        ignored_masks=ignored_masks,
        object_classes=label.classes[~label.ignored].tolist(),
        confusions=list(zip(label.classes[detected_objects].tolist(), predicted_classes.tolist(), strict=True)),
    )


def clip_to_image(boxes: NDArray[np.float32], image_area: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return corner `boxes` in input pixels relative to the corner of `image_area`, and clipped to it."""
    corner = image_area[:2]
    extent = image_area[2:] - corner
    return (boxes - np.tile(corner, 2)).clip(0, np.tile(extent, 2))


def _limit_detections(detections: NDArray[np.float32], label: BoxLabel) -> NDArray[np.float32]:
    """Sort by descending score, and apply COCO's `maxDets`, raised for a class with many objects in the image."""
    detections = detections[np.argsort(-detections[:, 4], kind="stable")]
    classes, detection_counts = np.unique(detections[:, 5], return_counts=True)
    is_kept = np.ones(len(detections), bool)
    for class_index in classes[detection_counts > _COCO_MAX_DETECTIONS]:
        object_count = int((label.classes == class_index).sum())
        max_count = max(_COCO_MAX_DETECTIONS, DETECTIONS_PER_OBJECT * object_count)
        is_kept[np.flatnonzero(detections[:, 5] == class_index)[max_count:]] = False
    return detections[is_kept]


def compute_box_ious(
    boxes: NDArray[np.float32], object_boxes: NDArray[np.float32], is_crowd: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return the IoU of each of the corner `boxes` with each of `object_boxes`, [boxes, objects]."""
    left, top, right, bottom = object_boxes.astype(np.float64).T
    x1, y1, x2, y2 = boxes.astype(np.float64).T[..., None]
    widths = (np.minimum(x2, right) - np.maximum(x1, left)).clip(0)
    heights = (np.minimum(y2, bottom) - np.maximum(y1, top)).clip(0)
    intersections = widths * heights
    areas = (x2 - x1) * (y2 - y1)
    # With a crowd, the overlap is the fraction of the detection that lies inside it.
    unions = np.where(is_crowd, areas, areas + (right - left) * (bottom - top) - intersections)
    return np.divide(intersections, unions, out=np.zeros_like(intersections), where=intersections > 0)


def _find_overlaps(
    detections: NDArray[np.float32], object_count: int, compute_overlaps: OverlapFunction
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
    """Return the detection index, object index and overlap of each pair that reaches the lowest threshold."""
    chunk_size = max(1, _MAX_PAIR_COUNT // max(1, object_count))
    chunks = []
    for start in range(0, max(1, len(detections)), chunk_size):
        ious = compute_overlaps(detections[start : start + chunk_size])
        rows, columns = np.nonzero(ious >= IOU_THRESHOLDS[0])
        chunks.append((start + rows, columns, ious[rows, columns]))
    detection_indices, object_indices, overlaps = map(np.concatenate, zip(*chunks, strict=True))
    return detection_indices, object_indices, overlaps


def _match_greedily(
    detection_indices: NDArray[np.int64],
    object_indices: NDArray[np.int64],
    ious: NDArray[np.float64],
    detection_count: int,
    label: BoxLabel,
) -> tuple[list[int], list[int]]:
    """Return each detection's true positive mask and ignored mask, given its overlaps with objects of its class.

    In order of score, each detection takes the unmatched object with the highest IoU, and an ignored object only if
    there is no other. A crowd can be matched any number of times, and a difficult object once.
    """
    is_ignored = label.ignored
    order = np.lexsort((-object_indices, -ious, is_ignored[object_indices], detection_indices))
    threshold_masks = (1 << np.searchsorted(IOU_THRESHOLDS, ious, side="right")) - 1
    pairs = np.stack([detection_indices, object_indices, threshold_masks], 1)[order]

    true_positive_masks = [0] * detection_count
    ignored_masks = [0] * detection_count
    unmatched_object_masks = [_ALL_THRESHOLDS] * len(is_ignored)
    for detection_index, object_index, threshold_mask in pairs.tolist():
        matched_mask = true_positive_masks[detection_index] | ignored_masks[detection_index]
        new_mask = threshold_mask & unmatched_object_masks[object_index] & ~matched_mask
        masks = ignored_masks if is_ignored[object_index] else true_positive_masks
        masks[detection_index] |= new_mask
        if not label.crowd[object_index]:
            unmatched_object_masks[object_index] &= ~new_mask
    return true_positive_masks, ignored_masks
