"""COCO's mean average precision, from matched detections: 101 recall points at each of ten IoU thresholds.

The cost follows the number of detections, and does not depend on the number of classes.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpipe.tasks.detection.matching import IOU_THRESHOLDS, Record

_RECALL_THRESHOLDS = np.linspace(0, 1, 101)


class RankedDetections:
    """The detections of many images, sorted once by class and descending score."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._image_count = len(records)
        classes = _concatenate_column(records, "classes", np.int64)
        order = np.lexsort((-_concatenate_column(records, "scores", np.float64), classes))
        classes = classes[order]
        true_positive_masks = _concatenate_column(records, "true_positive_masks", np.int16)[order]
        ignored_masks = _concatenate_column(records, "ignored_masks", np.int16)[order]
        self._image_indices = _get_image_indices(records, "classes")[order]

        # Most detections match nothing at any threshold. They only count towards the ranks of the others.
        self._match_positions = np.flatnonzero(true_positive_masks | ignored_masks)
        self._match_classes = classes[self._match_positions]
        self._class_start_positions = np.searchsorted(classes, self._match_classes)
        self._class_start_matches = np.searchsorted(self._match_classes, self._match_classes)
        self._true_positive_masks = true_positive_masks[self._match_positions]
        self._ignored_masks = ignored_masks[self._match_positions]

        self._object_classes = _concatenate_column(records, "object_classes", np.int64)
        self._object_image_indices = _get_image_indices(records, "object_classes")

    def compute_metrics(self, is_image_included: NDArray[np.bool_] | None = None) -> dict[str, float]:
        """Return `map` and `map50` over the classes that have objects, on all images or on the included ones."""
        if is_image_included is None:
            is_image_included = np.ones(self._image_count, bool)
        object_counts = np.bincount(self._object_classes[is_image_included[self._object_image_indices]])
        class_count = np.count_nonzero(object_counts)
        if not class_count:
            return {"map": 0.0, "map50": 0.0}

        is_included = is_image_included[self._image_indices]
        is_match_included = is_included[self._match_positions]
        ranks = _count_in_ranges(is_included, self._class_start_positions, self._match_positions)
        precision_sums = []
        for threshold_index in range(len(IOU_THRESHOLDS)):
            bit = 1 << threshold_index
            is_true_positive = is_match_included & (self._true_positive_masks & bit != 0)
            is_ignored = is_match_included & (self._ignored_masks & bit != 0)
            indices = np.flatnonzero(is_true_positive)
            class_starts = self._class_start_matches[indices]
            true_positive_counts = _count_in_ranges(is_true_positive, class_starts, indices)
            detection_counts = ranks[indices] - _count_in_ranges(is_ignored, class_starts, indices)
            classes = self._match_classes[indices]
            precision_sums.append(
                _sum_average_precisions(classes, true_positive_counts, detection_counts, object_counts[classes])
            )
        return {"map": float(np.mean(precision_sums) / class_count), "map50": float(precision_sums[0] / class_count)}


def _sum_average_precisions(
    classes: NDArray[np.int64],
    true_positive_counts: NDArray[np.int64],
    detection_counts: NDArray[np.int64],
    object_counts: NDArray[np.int64],
) -> float:
    """Return the sum of the classes' average precisions.

    Each array has one element for each true positive, sorted by class and rank. The counts are those of its class, up
    to and including it.
    """
    precisions = true_positive_counts / detection_counts
    # Interpolation takes the best precision at any higher recall. The offset restarts the maximum for each class.
    offsets = 2.0 * classes
    interpolated_precisions = np.maximum.accumulate((precisions - offsets)[::-1])[::-1] + offsets
    # Each true positive supplies the precision at the recall thresholds that it is the first to reach.
    reached_counts = np.searchsorted(_RECALL_THRESHOLDS, true_positive_counts / object_counts, side="right")
    previous_counts = np.where(true_positive_counts == 1, 0, np.roll(reached_counts, 1))
    return float((interpolated_precisions * (reached_counts - previous_counts)).sum()) / len(_RECALL_THRESHOLDS)


def _count_in_ranges(
    flags: NDArray[np.bool_], first_indices: NDArray[np.int64], last_indices: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Return the number of true `flags` in each inclusive range."""
    cumulative_counts = np.cumulative_sum(flags, include_initial=True)
    return cumulative_counts[last_indices + 1] - cumulative_counts[first_indices]


def _concatenate_column(records: Sequence[Any], key: str, dtype: type) -> NDArray[Any]:
    return np.fromiter(chain.from_iterable(record[key] for record in records), dtype)


def _get_image_indices(records: Sequence[Any], key: str) -> NDArray[np.int64]:
    """Return the index of the record that each element of the column `key` belongs to."""
    return np.repeat(np.arange(len(records)), [len(record[key]) for record in records])
