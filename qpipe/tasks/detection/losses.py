"""A detector's loss against labels, and against a teacher."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from qpipe.tasks.detection.assignment import assign_anchors
from qpipe.tasks.task import Outputs

# Relative to the class loss: larger weights trade finding objects for tighter boxes.
IOU_WEIGHT = 2.5
_SIDE_WEIGHT = 0.5
_EPSILON = 1e-6


def compute_label_loss(boxes: Tensor, scores: Tensor, outputs: Outputs, targets: Mapping[str, Tensor]) -> Tensor:
    """Return the class, IoU and distribution losses of decoded `boxes` and `scores`, under task-aligned assignment."""
    anchors = outputs["anchors"]
    anchor_indices, quality = assign_anchors(boxes, scores, anchors, targets["boxes"], targets["labels"])
    image_indices = torch.arange(len(boxes), device=boxes.device)[:, None, None]
    true_boxes = targets["boxes"][:, :, None].expand(*anchor_indices.shape, 4)
    iou_loss = compute_iou_loss(boxes[image_indices, anchor_indices], true_boxes)
    side_logits = outputs["side_logits"][image_indices, anchor_indices]
    side_loss = _compute_side_loss(side_logits, anchors[anchor_indices], true_boxes)
    box_loss = IOU_WEIGHT * iou_loss + _SIDE_WEIGHT * side_loss
    # Binary cross-entropy against targets that are zero except at the assigned anchors.
    logits = outputs["class_logits"]
    assigned_logits = logits[image_indices, anchor_indices, targets["labels"].clamp_min(0)[..., None]]
    total = functional.softplus(logits).sum() + ((box_loss - assigned_logits) * quality).sum()
    return total / quality.sum().clamp_min(1)


def compute_distillation_loss(scores: Tensor, teacher_scores: Tensor, anchor_errors: Tensor) -> Tensor:
    """Match every score, and weight each of `anchor_errors` [B, A] by the teacher's confidence at that anchor."""
    confidence = teacher_scores.amax(2)
    total = compute_binary_divergence(scores, teacher_scores).sum() + (confidence * anchor_errors).sum()
    return total / confidence.sum().clamp_min(1)


def compute_binary_divergence(probabilities: Tensor, teacher_probabilities: Tensor) -> Tensor:
    """Return the Kullback-Leibler divergence of each pair of Bernoulli distributions."""
    actual = _avoid_certainty(probabilities)
    expected = _avoid_certainty(teacher_probabilities)
    return expected * (expected / actual).log() + (1 - expected) * ((1 - expected) / (1 - actual)).log()


def compute_relative_squared_error(tensors: Sequence[Tensor], teacher_tensors: Sequence[Tensor]) -> Tensor:
    """Return the sum of each tensor's squared error, relative to the square of the teacher's."""
    errors = [
        (actual - expected).square().mean() / expected.square().mean().clamp_min(_EPSILON)
        for actual, expected in zip(tensors, teacher_tensors, strict=True)
    ]
    return torch.stack(errors).sum()


def compute_iou_loss(boxes: Tensor, true_boxes: Tensor) -> Tensor:
    """Complete IoU loss (Zheng et al., 2020). torchvision's indexes by a mask, which synchronizes with the host."""
    low, high = boxes.chunk(2, -1)
    true_low, true_high = true_boxes.chunk(2, -1)
    size = high - low
    true_size = true_high - true_low
    intersection = _compute_area((high.minimum(true_high) - low.maximum(true_low)).relu())
    iou = intersection / (_compute_area(size) + _compute_area(true_size) - intersection + _EPSILON)
    squared_diagonal = (high.maximum(true_high) - low.minimum(true_low)).square().sum(-1) + _EPSILON
    squared_distance = ((low + high - true_low - true_high) / 2).square().sum(-1)
    angle, true_angle = ((sides[..., 0] / (sides[..., 1] + _EPSILON)).atan() for sides in (size, true_size))
    aspect_error = 4 / math.pi**2 * (angle - true_angle).square()
    aspect_weight = (aspect_error / (1 - iou + aspect_error + _EPSILON)).detach()
    return 1 - iou + squared_distance / squared_diagonal + aspect_error * aspect_weight


def _compute_side_loss(logits: Tensor, anchors: Tensor, true_boxes: Tensor) -> Tensor:
    """Distribution focal loss (Li et al., 2020): each distance is split between the two bins around it."""
    points = anchors[..., :2]
    strides = anchors[..., 2:]
    bins = torch.arange(logits.shape[-1], device=logits.device)
    distances = torch.cat([points - true_boxes[..., :2], true_boxes[..., 2:] - points], -1) / strides
    bin_weights = (1 - (distances.clamp(0, len(bins) - 1)[..., None] - bins).abs()).clamp_min(0)
    return -(bin_weights * logits.log_softmax(-1)).sum(-1).mean(-1)


def _compute_area(size: Tensor) -> Tensor:
    width, height = size.unbind(-1)
    return width * height


def _avoid_certainty(scores: Tensor) -> Tensor:
    """A score of exactly 0 or 1 would make the divergence's gradient NaN."""
    return scores.clamp(0, 1) * (1 - 2 * _EPSILON) + _EPSILON
