"""The `segmentation` and `keypoints` of COCO annotations.

A detector needs neither, so a malformed value counts as missing.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpipe.data.geometry import Polygons, Region, RunLengthMask

_MIN_POLYGON_VALUE_COUNT = 6
_MAX_COORDINATE = 4  # as a fraction of the image; rasterizing takes time in proportion to it
_OPPOSITE_SIDES = {"left": "right", "right": "left"}


def parse_region(segmentation: Any) -> Region | None:
    """Return polygons in pixels, or a run-length mask in fractions of the image, or None."""
    try:
        if isinstance(segmentation, dict):
            height, width = map(int, segmentation["size"])
            counts = segmentation["counts"]
            run_lengths = counts if isinstance(counts, str) else np.array(counts, np.int64).reshape(-1)
            return RunLengthMask(run_lengths, (height, width), np.diag([1 / width, 1 / height]), np.zeros(2))
        parts = tuple(
            np.array(values, np.float32).reshape(-1, 2)
            for values in segmentation or ()
            if len(values) >= _MIN_POLYGON_VALUE_COUNT
        )
    except LookupError, TypeError, ValueError, ArithmeticError:
        return None
    return Polygons(parts) if parts else None


def normalize_regions(regions: Sequence[Region | None], size: tuple[float, float]) -> list[Region | None]:
    """Return one image's results of `parse_region` in fractions of its width and height `size`. Modifies polygons."""
    sides = np.array(size, np.float32)
    normalized_regions = list(regions)
    for index, region in enumerate(regions):
        if not isinstance(region, Polygons):
            continue
        for vertices in region.parts:
            vertices /= sides
            if not np.abs(vertices).max() <= _MAX_COORDINATE:
                normalized_regions[index] = None
    return normalized_regions


def parse_keypoints(values: Any) -> NDArray[np.float32] | None:
    """Return rows of x, y in pixels and visibility, or None."""
    if not values:
        return None
    try:
        points = np.array(values, np.float32).reshape(-1, 3)
    except TypeError, ValueError:
        return None
    return points if np.isfinite(points).all() else None


def stack_keypoints(
    objects: Sequence[NDArray[np.float32] | None], keypoint_count: int, size: tuple[float, float]
) -> NDArray[np.float32]:
    """Return [objects, keypoint_count, 3] in fractions of the width and height `size`. Padding is not visible."""
    keypoints = np.zeros((len(objects), keypoint_count, 3), np.float32)
    for row, points in enumerate(objects):
        if points is not None:
            keypoints[row, : len(points)] = points / (*size, 1)
    return keypoints


def find_flip_indices(name_lists: Sequence[Any], keypoint_count: int) -> tuple[int, ...] | None:
    """Return each keypoint's counterpart by the words `left` and `right`, or None if the names do not decide it.

    Args:
        name_lists: The `keypoints` of each category that has any.
        keypoint_count: The number of keypoints of each object.
    """
    if not name_lists or not isinstance(name_lists[0], list) or any(names != name_lists[0] for names in name_lists):
        return None
    names = [str(name).lower() for name in name_lists[0]]
    mirrored_names = [re.sub("left|right", lambda match: _OPPOSITE_SIDES[match[0]], name) for name in names]
    if len(set(names)) != keypoint_count or mirrored_names == names or set(mirrored_names) != set(names):
        return None
    return tuple(map(names.index, mirrored_names))
