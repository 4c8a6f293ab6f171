"""Task-aligned assignment of anchors to objects (Feng et al., "TOOD: Task-aligned One-stage Object Detection", 2021).

No shape depends on a value, so an accelerator never waits for the host. In-place operators keep the number of
[B, M, A] tensors small.
"""

import torch
from torch import Tensor

_ANCHORS_PER_OBJECT = 10  # more give a denser training signal, but also poorly aligned anchors
_MAX_PAIR_COUNT = 2**24  # object-anchor pairs in memory at once; a larger batch is split
# alignment = score ** _SCORE_EXPONENT * IoU ** _IOU_EXPONENT
_SCORE_EXPONENT = 0.5
_IOU_EXPONENT = 6.0
_MIN_HALF_SIDE = 0.75  # in units of the finest stride, so that even a smaller object contains an anchor
_MIN_IOU = 1e-3  # an anchor inside an object stays a candidate while its predicted box still misses the object
_EPSILON = 1e-9


@torch.no_grad()
def assign_anchors(
    boxes: Tensor, scores: Tensor, anchors: Tensor, true_boxes: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Select the anchors that are to predict each object.

    Args:
        boxes: The predicted corner boxes, [B, A, 4].
        scores: The predicted class scores, [B, A, C].
        anchors: The x, y and stride of each anchor, [A, 3].
        true_boxes: The objects' corner boxes, [B, M, 4].
        labels: The objects' classes, [B, M], padded with -1.

    Returns:
        The indices of each object's candidate anchors, [B, M, K], and the score that each of them should give the
        object's class. That score is 0 for a candidate that is not assigned to the object.
    """
    if len(boxes) > 1 and labels.numel() * len(anchors) > _MAX_PAIR_COUNT:
        return _assign_in_halves(boxes, scores, anchors, true_boxes, labels)

    is_inside = _find_anchors_inside(anchors, true_boxes)
    is_inside &= labels[..., None] >= 0
    iou = _compute_pairwise_iou(boxes, true_boxes).clamp_min_(_MIN_IOU).mul_(is_inside)
    class_indices = labels.clamp_min(0)[..., None].expand_as(iou)
    class_scores = scores.mT.gather(1, class_indices).clamp_min_(_EPSILON)
    weighted_iou = iou.pow(3).pow_(_IOU_EXPONENT / 3)  # torch has fast paths for the exponents 2 and 3
    alignment = class_scores.pow_(_SCORE_EXPONENT).mul_(weighted_iou)
    alignment, anchor_indices = alignment.topk(min(_ANCHORS_PER_OBJECT, len(anchors)), sorted=False)
    iou = iou.gather(2, anchor_indices)

    # An anchor that several objects selected goes to the one with the highest IoU, and among equals to the last.
    has_highest_iou = _is_maximum_at_anchor(iou, anchor_indices, len(anchors))
    object_numbers = torch.arange(1.0, labels.shape[1] + 1, device=labels.device)[:, None]
    is_assigned = _is_maximum_at_anchor(has_highest_iou * object_numbers, anchor_indices, len(anchors))
    alignment = alignment * is_assigned
    iou = iou * is_assigned
    relative_alignment = alignment / alignment.amax(2, keepdim=True).clamp_min(1e-35)
    return anchor_indices, relative_alignment * iou.amax(2, keepdim=True)


def _assign_in_halves(
    boxes: Tensor, scores: Tensor, anchors: Tensor, true_boxes: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    middle = (len(boxes) + 1) // 2
    halves = [
        assign_anchors(boxes[rows], scores[rows], anchors, true_boxes[rows], labels[rows])
        for rows in (slice(middle), slice(middle, None))
    ]
    anchor_indices, target_scores = zip(*halves, strict=True)
    return torch.cat(anchor_indices), torch.cat(target_scores)


def _find_anchors_inside(anchors: Tensor, true_boxes: Tensor) -> Tensor:
    """Return whether each object contains each anchor, [B, M, A]."""
    left, top, right, bottom = true_boxes[..., None].unbind(2)
    x, y, strides = anchors.T.contiguous()
    min_half_side = _MIN_HALF_SIDE * strides.min()
    is_inside = (x - (left + right) / 2).abs_() < ((right - left) / 2).maximum(min_half_side)
    is_inside &= (y - (top + bottom) / 2).abs_() < ((bottom - top) / 2).maximum(min_half_side)
    return is_inside


def _compute_pairwise_iou(boxes: Tensor, true_boxes: Tensor) -> Tensor:
    """Return the IoU of each object with each anchor's predicted box, [B, M, A]."""
    left, top, right, bottom = true_boxes[..., None].unbind(2)
    x1, y1, x2, y2 = boxes.mT.contiguous()[:, None].unbind(2)
    intersection = x2.minimum(right).sub_(x1.maximum(left)).relu_()
    intersection.mul_(y2.minimum(bottom).sub_(y1.maximum(top)).relu_())
    union = ((x2 - x1) * (y2 - y1) + (right - left) * (bottom - top)).sub_(intersection)
    return intersection.div_(union.clamp_min_(_EPSILON))


def _is_maximum_at_anchor(values: Tensor, anchor_indices: Tensor, anchor_count: int) -> Tensor:
    """Return whether each of `values` [B, M, K] is positive, and the largest among those with the same anchor."""
    flat_indices = anchor_indices.flatten(1)
    maxima = values.new_zeros(len(values), anchor_count).scatter_reduce_(1, flat_indices, values.flatten(1), "amax")
    return (values == maxima.gather(1, flat_indices).view_as(values)) & (values > 0)
