"""The distance of a student's keypoints from a teacher's."""

from torch import Tensor
from torch.nn import functional

from qpipe.tasks.detection.losses import compute_binary_divergence

# The unit of a keypoint's error, as a fraction of its box's size. A smaller one trades boxes and scores for keypoints.
_ERROR_UNIT = 0.1
_QUADRATIC_RANGE = 0.1  # in that unit; larger errors count linearly, so that one lost keypoint does not dominate


def compute_keypoint_errors(
    values: Tensor, teacher_values: Tensor, teacher_boxes: Tensor, has_visibility: bool
) -> Tensor:
    """Return each anchor's error [B, A], for keypoint `values` [B, A, N * D] and corner `teacher_boxes` [B, A, 4]."""
    box_sizes = (teacher_boxes[..., 2:] - teacher_boxes[..., :2]).prod(2, keepdim=True).clamp_min(1).sqrt()
    units = _ERROR_UNIT * box_sizes
    errors = functional.smooth_l1_loss(values / units, teacher_values / units, reduction="none", beta=_QUADRATIC_RANGE)
    if not has_visibility:
        return errors.mean(2)
    visibility = teacher_values[..., 2::3]
    position_errors = visibility * (errors[..., 0::3] + errors[..., 1::3]) / 2
    return (position_errors + compute_binary_divergence(values[..., 2::3], visibility)).mean(2)
