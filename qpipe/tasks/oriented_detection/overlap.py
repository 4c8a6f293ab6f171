"""A cheap and differentiable overlap of oriented boxes, for suppression and for distillation.

The measure is ProbIoU (Llerena et al., "Gaussian Bounding Boxes and Probabilistic Intersection-over-Union for Object
Detection", 2021): one minus the Hellinger distance of two Gaussians with the boxes' means and covariances.
"""

import torch
from torch import Tensor

_MIN_VARIANCE = 1e-3  # in square pixels; a box without area would have a singular covariance
_EPSILON = 1e-7
_MAX_PAIR_COUNT = 2**22  # pairs of boxes in memory at once


def create_oriented_boxes(corner_boxes: Tensor, angles: Tensor) -> Tensor:
    """Return rows of cx, cy, width, height and angle, for unrotated `corner_boxes` [..., 4] and `angles` [..., 1]."""
    low, high = corner_boxes.chunk(2, -1)
    return torch.cat([(low + high) / 2, high - low, angles], -1)


def compute_probabilistic_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the ProbIoU of oriented boxes [..., 5], which are broadcast against each other."""
    first_covariance, first_determinant = _compute_covariance(first)
    second_covariance, second_determinant = _compute_covariance(second)
    xx, yy, xy = ((first_covariance + second_covariance) / 2).unbind(-1)
    # The mean of two covariances has at least the geometric mean of their determinants, whatever rounding gives.
    mean_determinant = first_determinant.sqrt() * second_determinant.sqrt()
    determinant = (xx * yy - xy.square()).maximum(mean_determinant)
    dx, dy = (first[..., :2] - second[..., :2]).unbind(-1)
    squared_distance = (yy * dx.square() + xx * dy.square() - 2 * xy * dx * dy).relu() / determinant
    bhattacharyya_distance = squared_distance / 8 + (determinant / mean_determinant).log() / 2
    return 1 - (_EPSILON - (-bhattacharyya_distance).expm1()).sqrt()


def suppress_oriented_rows(rows: Tensor, iou_threshold: float) -> Tensor:
    """Return the indices of the `rows` that no earlier row of their class overlaps (Fast NMS; Bolya et al., 2019)."""
    boxes = create_oriented_boxes(rows[:, :4], rows[:, 6:])
    radii = boxes[:, 2:4].norm(dim=1) / 2
    is_kept = torch.ones(len(rows), dtype=torch.bool)
    for class_index in rows[:, 5].unique():
        indices = (rows[:, 5] == class_index).nonzero()[:, 0]
        for chunk in indices.split(max(1, _MAX_PAIR_COUNT // len(indices))):
            # Only boxes whose enclosing circles meet can overlap.
            is_near = torch.cdist(boxes[chunk, :2], boxes[indices, :2]) <= radii[chunk, None] + radii[indices]
            later, earlier = (is_near & (indices < chunk[:, None])).nonzero().unbind(1)
            ious = compute_probabilistic_iou(boxes[chunk[later]], boxes[indices[earlier]])
            is_kept[chunk[later[ious > iou_threshold]]] = False
    return is_kept.nonzero()[:, 0]


def _compute_covariance(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the xx, yy and xy covariance [..., 3] of a uniform distribution over each box, and its determinant."""
    width_variance, height_variance = (boxes[..., 2:4].square() / 12 + _MIN_VARIANCE).unbind(-1)
    cosine = boxes[..., 4].cos()
    sine = boxes[..., 4].sin()
    xx = width_variance * cosine.square() + height_variance * sine.square()
    yy = width_variance * sine.square() + height_variance * cosine.square()
    xy = (width_variance - height_variance) * cosine * sine
    return torch.stack([xx, yy, xy], -1), width_variance * height_variance
