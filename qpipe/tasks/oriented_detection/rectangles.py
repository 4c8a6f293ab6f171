"""The geometry of oriented boxes, which are centre x, centre y, width, height and angle."""

import math
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_EPSILON = 1e-9
_UNIT_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


def fit_rectangle(points: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return the smallest oriented box around `points` [V, 2], with its longer side first.

    One of its sides lies along an edge of the convex hull (Freeman and Shapira, 1975).
    """
    from scipy.spatial import ConvexHull, QhullError

    with suppress(QhullError):  # collinear points have no hull, and their own edges give the direction
        points = points[ConvexHull(points).vertices]
    edges = np.roll(points, -1, 0) - points
    angles = np.arctan2(edges[:, 1], edges[:, 0], dtype=np.float64)
    axes = _create_axes(angles)
    projections = axes @ points.T
    lows = projections.min(2)
    highs = projections.max(2)
    sides = highs - lows
    best_index = sides.prod(1).argmin()
    centre = (lows[best_index] + highs[best_index]) / 2 @ axes[best_index]
    width, height = sides[best_index]
    angle = angles[best_index] + (math.pi / 2 if height > width else 0)
    angle = (angle + math.pi / 4) % math.pi - math.pi / 4
    return np.array([*centre, max(width, height), min(width, height), angle])


def get_corners(boxes: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return the corners [N, 4, 2] of oriented `boxes` [N, 5]."""
    return (_UNIT_CORNERS * boxes[:, None, 2:4]) @ _create_axes(boxes[:, 4]) + boxes[:, None, :2]


def convert_detections(detections: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the oriented boxes of rows of x1, y1, x2, y2 before the rotation, score, class and angle."""
    lows = detections[:, :2].astype(np.float64)
    highs = detections[:, 2:4]
    return np.column_stack([(lows + highs) / 2, np.abs(highs - lows), detections[:, 6]])


def compute_oriented_ious(
    boxes: NDArray[np.float64], object_boxes: NDArray[np.float64], is_crowd: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return the IoU of each of the oriented `boxes` with each of `object_boxes`, [boxes, objects]."""
    distances = np.linalg.norm(boxes[:, None, :2] - object_boxes[:, :2], axis=2)
    diameter_sums = np.linalg.norm(boxes[:, None, 2:4], axis=2) + np.linalg.norm(object_boxes[:, 2:4], axis=1)
    rows, columns = np.nonzero(2 * distances < diameter_sums)  # the enclosing circles meet
    intersections = _compute_intersection_areas(boxes[rows], object_boxes[columns])
    areas = boxes[rows, 2:4].prod(1)
    unions = np.where(is_crowd[columns], areas, areas + object_boxes[columns, 2:4].prod(1) - intersections)
    ious = np.zeros(distances.shape)
    ious[rows, columns] = intersections / unions.clip(_EPSILON)
    return ious


def _compute_intersection_areas(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the area that each pair of oriented boxes [N, 5] shares.

    In the frame of the second box, clamping the first one's outline to that box gives a curve that encloses the
    intersection. The curve bends only at corners, and where an edge crosses the line of one of the box's sides.
    """
    corners = (get_corners(first) - second[:, None, :2]) @ _create_axes(second[:, 4]).mT
    edges = np.roll(corners, -1, 1) - corners
    half_sides = second[:, None, 2:4] / 2
    divisors = np.where(np.abs(edges) < _EPSILON, _EPSILON, edges)
    crossings = [(limits - corners) / divisors for limits in (-half_sides, half_sides)]
    edge_fractions = np.sort(np.concatenate([np.zeros((len(first), 4, 1)), *crossings], 2).clip(0, 1), 2)
    points = corners[:, :, None] + edge_fractions[..., None] * edges[:, :, None]
    points = points.reshape(len(first), 4 * edge_fractions.shape[2], 2).clip(-half_sides, half_sides)
    next_points = np.roll(points, -1, 1)
    cross_products = points[..., 0] * next_points[..., 1] - points[..., 1] * next_points[..., 0]
    return np.abs(cross_products.sum(1)) / 2  # the shoelace formula


def _create_axes(angles: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return the unit vectors along the width and the height for each of `angles`, [angles, 2, 2]."""
    cosines = np.cos(angles, dtype=np.float64)
    sines = np.sin(angles, dtype=np.float64)
    return np.stack([cosines, sines, -sines, cosines], 1).reshape(-1, 2, 2)
