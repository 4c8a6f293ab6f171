"""Mean intersection over union, from one confusion matrix of all images, as Pascal VOC and Cityscapes define it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Record = list[list[int]]  # rows of an expected class, a predicted class and their pixel count


def count_pixel_confusions(predicted: NDArray[Any], expected: NDArray[Any], class_count: int) -> Record:
    """Return one image's record. A pixel counts if it has both a prediction and a class."""
    is_scored = (predicted >= 0) & (expected >= 0) & (expected < class_count)
    counts = np.bincount(expected[is_scored].astype(np.int64) * class_count + predicted[is_scored])
    cells = np.flatnonzero(counts)
    return np.column_stack([*np.divmod(cells, class_count), counts[cells]]).tolist()


def sum_confusions(records: Sequence[Record]) -> NDArray[np.float64]:
    """Return the pixel counts of all images, [expected class, predicted class]."""
    rows = np.array([row for record in records for row in record], np.int64).reshape(-1, 3)
    class_count = rows[:, :2].max(initial=0) + 1
    confusions = np.zeros((class_count, class_count))
    np.add.at(confusions, (rows[:, 0], rows[:, 1]), rows[:, 2])
    return confusions


def compute_metrics(confusions: NDArray[np.float64]) -> dict[str, float]:
    """Return `miou`, over the classes that are expected or predicted anywhere, and `pixel_accuracy`."""
    if not confusions.any():
        return {"miou": 0.0, "pixel_accuracy": 0.0}
    intersections = confusions.diagonal()
    unions = confusions.sum(0) + confusions.sum(1) - intersections
    ious = intersections[unions > 0] / unions[unions > 0]
    return {"miou": float(ious.mean()), "pixel_accuracy": float(intersections.sum() / confusions.sum())}


def compute_chance_miou(confusions: NDArray[np.float64]) -> float:
    """Return the mIoU of the same predictions, scattered over the pixels at random."""
    independent_confusions = np.outer(confusions.sum(1), confusions.sum(0)) / max(1, confusions.sum())
    return compute_metrics(independent_confusions)["miou"]


def count_region_confusions(records: Sequence[Record]) -> Counter[tuple[int, int]]:
    """Count each class of each image once, by the class that most of its pixels are predicted as.

    A region that goes to a class which is itself predicted well is left out. Thin and rare classes are often lost to
    their surroundings, which says nothing about the order of the classes.
    """
    confusions = sum_confusions(records)
    is_predicted_well = 2 * confusions.diagonal() > confusions.sum(1)
    region_counts = Counter[tuple[int, int]]()
    for record in records:
        majority_classes = {expected: predicted for expected, predicted, _ in sorted(record, key=lambda row: row[2])}
        region_counts.update(
            (expected, predicted)
            for expected, predicted in majority_classes.items()
            if expected == predicted or not is_predicted_well[predicted]
        )
    return region_counts
