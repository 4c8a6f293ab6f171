"""Brings each layout of a detector's outputs into one form."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_convert

from qpipe._utils import torch_private
from qpipe.tasks.detection.suppression import flatten_detections
from qpipe.tasks.task import Outputs

# Rows that are this close to the lowest selected score fade out of a comparison. A smaller margin compares weak rows
# more closely, and lets rounding errors in the scores count for more.
_FADING_SCORE_MARGIN = 0.1
_NEGLIGIBLE_WEIGHTED_VALUE = 0.01


class Predictions(NamedTuple):
    """A prediction for every anchor."""

    boxes: Tensor  # [B, A, 4] as x1, y1, x2, y2; an oriented box before its rotation
    scores: Tensor  # [B, A, C]
    extras: Tensor  # [B, A, E]: mask coefficients, keypoints, an angle, or nothing


def decode_outputs(outputs: Outputs, class_count: int) -> tuple[Tensor, Tensor]:
    """Return corner boxes [B, A, 4] and scores [B, A, C], for the dense layouts of plain detection."""
    if "boxes" in outputs:
        return outputs["boxes"], outputs["scores"]
    has_objectness = "cxcywh_objectness_scores" in outputs
    rows = outputs["cxcywh_objectness_scores" if has_objectness else "cxcywh_scores"]
    column_count = 4 + has_objectness + class_count
    if not torch_private.statically_known_true(rows.shape[2] == column_count):
        rows = rows.transpose(1, 2)
    scores = rows[..., 4:5] * rows[..., 5:] if has_objectness else rows[..., 4:]
    return box_convert(rows[..., :4], "cxcywh", "xyxy"), scores


def split_channels(output: Tensor, class_count: int, box_format: str) -> Predictions:
    """Return the predictions in `output` [B, 4 + C + E, A], whose boxes have torchvision's `box_format`."""
    boxes, scores, extras = output.mT.tensor_split([4, 4 + class_count], 2)
    return Predictions(box_convert(boxes, box_format, "xyxy"), scores, extras)


def convert_selected_rows(rows: Tensor, box_format: str) -> Tensor:
    """Return `rows` [B, N, 6 + E], whose boxes have torchvision's `box_format`, with corner boxes."""
    return torch.cat([box_convert(rows[..., :4], box_format, "xyxy"), rows[..., 4:]], 2)


def split_suppressed_outputs(outputs: Outputs, image_count: int) -> list[Tensor] | None:
    """Return each image's rows [N, 6] if the outputs are those of an embedded NMS, and otherwise None."""
    if "detections" in outputs:
        rows = outputs["detections"]
    elif "pred_boxes" in outputs:
        rows = flatten_detections(outputs["pred_boxes"], outputs["pred_scores"], outputs["pred_classes"])
    else:
        return None
    return [rows[rows[:, 0] == image_index, 1:].cpu() for image_index in range(image_count)]


def remove_row_order(scores: Tensor, column_groups: Sequence[Tensor]) -> list[Tensor]:
    """Return each of `column_groups` [B, N, columns] in a form that is continuous in the network's values.

    Rounding reorders rows with nearly equal `scores` [B, N], and exchanges the last ones for others. So each row is
    weighted by its score's margin over the lowest, and then each column is sorted by itself.
    """
    margins = scores - scores.amin(1, keepdim=True)
    weights = (margins.square() / (margins + _FADING_SCORE_MARGIN))[..., None]
    return [(weights * columns).sort(1).values + _NEGLIGIBLE_WEIGHTED_VALUE for columns in column_groups]
