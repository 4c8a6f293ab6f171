"""Object keypoint similarity (OKS), as in COCO's keypoint evaluation."""

import numpy as np
from numpy.typing import NDArray

# The standard deviation of human annotators for each of COCO's keypoints, relative to the object's size.
_COCO_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
# OKS is scaled by the area of the object's mask. This fraction of its box stands in for it (Jin et al., 2020).
_AREA_FRACTION = 0.53
_EPSILON = 1e-9


def compute_similarities(
    points: NDArray[np.floating], object_points: NDArray[np.floating], box_areas: NDArray[np.floating]
) -> NDArray[np.float64]:
    """Return the OKS of each detection with each object, [detections, objects].

    Args:
        points: The predicted x and y, [detections, N, 2].
        object_points: The labelled x, y and visibility, [objects, N, 3].
        box_areas: The area of each object's box, in the same unit.
    """
    keypoint_count = points.shape[1]
    sigmas = _COCO_SIGMAS if keypoint_count == len(_COCO_SIGMAS) else np.full(keypoint_count, 1 / keypoint_count)
    is_labelled = object_points[..., 2] > 0
    totals = np.zeros((len(points), len(object_points)))
    for index, sigma in enumerate(sigmas):  # one keypoint at a time bounds the memory
        squared_distances = np.square(points[:, None, index] - object_points[:, index, :2]).sum(2)
        variances = (2 * sigma) ** 2 * _AREA_FRACTION * box_areas + _EPSILON
        totals += np.exp(-squared_distances / (2 * variances)) * is_labelled[:, index]
    return totals / is_labelled.sum(1).clip(1)
