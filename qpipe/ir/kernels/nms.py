"""Non-maximum suppression as one operator with a result of fixed shape, which export can translate."""

import torch
from torch import Tensor


@torch.library.custom_op("qpipe::suppress_scores", mutates_args=())
def suppress_scores(
    boxes: Tensor, scores: Tensor, max_count: int, iou_threshold: float, score_threshold: float
) -> Tensor:
    """Return `scores` [B, A], with -1 for each box that is suppressed, too weak, or not among the best `max_count`."""
    from torchvision.ops import nms

    kept_scores = torch.full_like(scores, -1)
    for row, (image_boxes, image_scores) in enumerate(zip(boxes, scores, strict=True)):
        candidates = (image_scores > score_threshold).nonzero()[:, 0]
        kept = candidates[nms(image_boxes[candidates], image_scores[candidates], iou_threshold)[:max_count]]
        kept_scores[row, kept] = image_scores[kept]
    return kept_scores


suppress_scores.register_fake(lambda boxes, scores, *_: torch.empty_like(scores))
