"""The distance of a student's masks from a teacher's."""

import torch
from torch import Tensor

from qpipe.tasks.detection.decoding import Predictions
from qpipe.tasks.detection.losses import compute_binary_divergence

_MASKS_PER_IMAGE = 48  # more cover more objects of a crowded image, and each costs a map of the prototypes' size
_MASK_WEIGHT = 5.0  # relative to the class loss; a larger one trades finding objects for closer masks


def compute_mask_loss(
    student: Predictions,
    prototypes: Tensor,
    teacher: Predictions,
    teacher_prototypes: Tensor,
    input_size: tuple[int, int],
) -> Tensor:
    """Return the divergence of the masks at the teacher's most confident anchors, within the teacher's boxes.

    Masks are compared, and not coefficients or prototypes, since only their product has a meaning.
    """
    confidence, anchor_indices = teacher.scores.amax(2).topk(min(_MASKS_PER_IMAGE, teacher.scores.shape[1]))
    anchor_indices = anchor_indices[..., None]
    actual = _compute_probabilities(student.extras.take_along_dim(anchor_indices, 1), prototypes)
    expected = _compute_probabilities(teacher.extras.take_along_dim(anchor_indices, 1), teacher_prototypes)
    left, top, right, bottom = teacher.boxes.take_along_dim(anchor_indices, 1)[..., None].unbind(2)
    y = _get_pixel_centres(prototypes.shape[2], input_size[0], prototypes.device)
    x = _get_pixel_centres(prototypes.shape[3], input_size[1], prototypes.device)
    is_inside = ((y >= top) & (y < bottom))[..., None] & ((x >= left) & (x < right))[:, :, None]
    divergence = (compute_binary_divergence(actual, expected) * is_inside).sum((2, 3))
    mean_divergence = divergence / is_inside.sum((2, 3)).clamp_min(1)
    return _MASK_WEIGHT * (confidence * mean_divergence).sum() / confidence.sum().clamp_min(1)


def _compute_probabilities(coefficients: Tensor, prototypes: Tensor) -> Tensor:
    return torch.einsum("bnk,bkyx->bnyx", coefficients, prototypes).float().sigmoid()


def _get_pixel_centres(count: int, input_length: int, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) + 0.5) * (input_length / count)
