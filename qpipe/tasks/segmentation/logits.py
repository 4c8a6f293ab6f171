"""Losses and predictions from per-pixel logits."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from qpipe.data.transforms import find_visible_boxes
from qpipe.tasks.segmentation.masks import IGNORED_TARGET

_MAX_RESAMPLED_VALUE_COUNT = 2**24  # logits held at once; a large mask is predicted a few classes at a time


def compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy of the pixels whose target is a class, and 0 if there are none."""
    logits = _resize_logits(_expand_binary_logits(logits), targets.shape[1:])
    is_labelled = (targets >= 0) & (targets < logits.shape[1])
    targets = torch.where(is_labelled, targets, IGNORED_TARGET)
    return functional.cross_entropy(logits, targets, reduction="sum") / is_labelled.sum().clamp_min(1)


def compute_divergence(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return the mean over pixels of the divergence from the teacher's class distribution (Liu et al., 2019)."""
    student = _expand_binary_logits(student_logits).log_softmax(1)
    teacher = _expand_binary_logits(teacher_logits).log_softmax(1)
    return (teacher.exp() * (teacher - student)).sum(1).mean()


def predict_classes(
    logits: Tensor, input_size: Sequence[int], image_area: Tensor, size: tuple[int, int]
) -> NDArray[np.int64]:
    """Return the class of each pixel of an image, [height, width], and -1 where the input cropped the image.

    Args:
        logits: One image's logits [C, H, W].
        input_size: The height and width of the model's input.
        image_area: The box that the image occupies in the input. It may overhang the input.
        size: The width and height to predict at.
    """
    logits = _expand_binary_logits(logits[None].float())
    input_box, (left, top, right, bottom) = find_visible_boxes(image_area.numpy(), input_size, size)
    if input_box != [0, 0, *input_size[::-1]]:
        x1, y1, x2, y2 = input_box
        logits = _resize_logits(logits, input_size)[..., y1:y2, x1:x2]
    classes = np.full(size[::-1], -1)
    classes[top:bottom, left:right] = _find_best_classes(logits, (bottom - top, right - left)).cpu().numpy()
    return classes


def _find_best_classes(logits: Tensor, size: tuple[int, int]) -> Tensor:
    chunk_size = max(1, _MAX_RESAMPLED_VALUE_COUNT // (size[0] * size[1]))
    best_logits = logits.new_full(size, -torch.inf)
    best_classes = logits.new_zeros(size, dtype=torch.int64)
    for index, chunk in enumerate(logits.split(chunk_size, 1)):
        # With channels last, the maximum reads neighbouring values, which is several times as fast.
        chunk = chunk.contiguous(memory_format=torch.channels_last)
        chunk_logits, chunk_classes = _resize_logits(chunk, size)[0].movedim(0, -1).max(-1)
        best_classes = torch.where(chunk_logits > best_logits, chunk_classes + index * chunk_size, best_classes)
        best_logits = best_logits.maximum(chunk_logits)
    return best_classes


def _expand_binary_logits(logits: Tensor) -> Tensor:
    """A softmax over [0, x] is the sigmoid of x."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def _resize_logits(logits: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(logits.shape[2:]) == tuple(size):
        return logits
    return functional.interpolate(logits, tuple(size), mode="bilinear")
