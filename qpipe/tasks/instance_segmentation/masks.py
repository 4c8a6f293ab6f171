"""Masks of detections and of objects, and their IoU. A mask is stored within its box, so memory follows its area."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qpipe.data.geometry import Region
from qpipe.data.labels import BoxLabel


class CroppedMask(NamedTuple):
    """A bitmap, and the box x1, y1, x2, y2 that it occupies in a grid of pixels."""

    bitmap: NDArray[np.bool_]
    box: tuple[int, int, int, int]

    def crop(self, left: int, top: int, right: int, bottom: int) -> NDArray[np.bool_]:
        """Return the part of the bitmap in a box of the grid that lies within `box`."""
        return self.bitmap[top - self.box[1] : bottom - self.box[1], left - self.box[0] : right - self.box[0]]


class MaskDecoder:
    """Makes one image's masks from its prototypes.

    Args:
        prototypes: [K, h, w].
        input_size: The height and width of the input.
        grid_size: The height and width of the masks, which cover the input.
        pixel_anchor: A mask is cropped to the pixels whose point at this fraction of their sides lies in its box.
    """

    def __init__(
        self,
        prototypes: NDArray[np.float32],
        input_size: tuple[int, int],
        grid_size: tuple[int, int],
        pixel_anchor: float = 0.5,
    ) -> None:
        self._pixel_anchor = pixel_anchor
        self._prototypes = prototypes
        self._grid_size = grid_size
        self._ratios = np.tile(np.divide(grid_size, input_size)[::-1], 2)
        self._row_weights = _create_interpolation_matrix(prototypes.shape[1], grid_size[0])
        self._column_weights = _create_interpolation_matrix(prototypes.shape[2], grid_size[1])

    def scale_boxes(self, boxes: NDArray[np.float32]) -> NDArray[np.int64]:
        """Return the ranges of the grid's pixels that lie in `boxes` [N, 4], which are in input pixels."""
        grid_boxes = np.ceil(boxes * self._ratios - self._pixel_anchor)
        grid_boxes = grid_boxes.clip(0, np.tile(self._grid_size[::-1], 2)).astype(np.int64)
        grid_boxes[:, 2:] = np.maximum(grid_boxes[:, 2:], grid_boxes[:, :2])
        return grid_boxes

    def decode_mask(self, coefficients: NDArray[np.float32], grid_box: NDArray[np.int64]) -> CroppedMask:
        """Return the mask of `coefficients` [K] within `grid_box`, which is a row of `scale_boxes`."""
        left, top, right, bottom = grid_box.tolist()
        row_weights = self._row_weights[top:bottom]
        column_weights = self._column_weights[left:right]
        rows = _find_extent(row_weights.any(0))
        columns = _find_extent(column_weights.any(0))
        logits = np.einsum("k,kyx->yx", coefficients, self._prototypes[:, rows, columns])
        bitmap = row_weights[:, rows] @ logits @ column_weights[:, columns].T > 0
        return CroppedMask(bitmap, (left, top, right, bottom))


def rasterize_regions(
    regions: Sequence[Region], input_size: tuple[int, int], grid_size: tuple[int, int]
) -> list[CroppedMask]:
    """Return the masks of `regions`, which are in input pixels, on a grid of `grid_size` that covers `input_size`."""
    linear = np.diag(np.divide(grid_size, input_size)[::-1])
    return [crop_bitmap(region.transform(linear, np.zeros(2)).rasterize(grid_size)) for region in regions]


def downsample_regions(
    regions: Sequence[Region], input_size: tuple[int, int], grid_size: tuple[int, int]
) -> list[CroppedMask]:
    """Like `rasterize_regions`, but a cell is in a mask if any of the central 2 x 2 of its 4 x 4 subcells is.

    This enlarges masks slightly, as rasterizing at the input's size and resizing does in the `yolo` protocol.
    """
    height, width = grid_size
    linear = np.diag(4 * np.divide(grid_size, input_size)[::-1])
    masks = []
    for region in regions:
        bitmap = region.transform(linear, np.zeros(2)).rasterize((4 * height, 4 * width))
        rows = bitmap[1::4] | bitmap[2::4]
        masks.append(crop_bitmap(rows[:, 1::4] | rows[:, 2::4]))
    return masks


def crop_bitmap(bitmap: NDArray[np.bool_]) -> CroppedMask:
    """Return `bitmap` without its empty margins."""
    rows = _find_extent(bitmap.any(1))
    columns = _find_extent(bitmap.any(0))
    return CroppedMask(bitmap[rows, columns].copy(), (columns.start, rows.start, columns.stop, rows.stop))


def paint_index_mask(masks: Sequence[CroppedMask], grid_size: tuple[int, int]) -> NDArray[np.int32]:
    """Return a grid that is 0 for the background and `i + 1` for `masks[i]`. Smaller masks cover larger ones."""
    index_mask = np.zeros(grid_size, np.int32)
    for index in np.argsort([-np.count_nonzero(mask.bitmap) for mask in masks], kind="stable").tolist():
        left, top, right, bottom = masks[index].box
        index_mask[top:bottom, left:right][masks[index].bitmap] = index + 1
    return index_mask


def compute_mask_ious(
    detections: NDArray[np.float32], decoder: MaskDecoder, object_masks: Sequence[CroppedMask], label: BoxLabel
) -> NDArray[np.float64]:
    """Return the IoU [detections, objects] of the pairs of the same class, and 0 for the others.

    Args:
        detections: Rows of x1, y1, x2, y2, score, class and mask coefficients.
        decoder: Holds the image's prototypes.
        object_masks: The mask of each object of `label`, on the decoder's grid.
        label: Gives the objects' classes and crowd flags.
    """
    grid_boxes = decoder.scale_boxes(detections[:, :4])
    object_boxes = np.array([mask.box for mask in object_masks], np.int64).reshape(-1, 4)
    object_areas = [np.count_nonzero(mask.bitmap) for mask in object_masks]
    lows = np.maximum(grid_boxes[:, None, :2], object_boxes[:, :2])
    highs = np.minimum(grid_boxes[:, None, 2:], object_boxes[:, 2:])
    is_candidate = (highs > lows).all(2) & (detections[:, 5:6] == label.classes)
    ious = np.zeros(is_candidate.shape)
    for row in np.flatnonzero(is_candidate.any(1)):
        mask = decoder.decode_mask(detections[row, 6:], grid_boxes[row])
        area = np.count_nonzero(mask.bitmap)
        for column in np.flatnonzero(is_candidate[row]).tolist():
            shared_box = (*lows[row, column], *highs[row, column])
            intersection = np.count_nonzero(mask.crop(*shared_box) & object_masks[column].crop(*shared_box))
            union = area if label.crowd[column] else area + object_areas[column] - intersection
            ious[row, column] = intersection / max(1, int(union))
    return ious


def _create_interpolation_matrix(source_length: int, length: int) -> NDArray[np.float32]:
    """Return the weights [length, source_length] of linear interpolation between pixel centres."""
    positions = ((np.arange(length) + 0.5) * source_length / length - 0.5).clip(0, source_length - 1)
    return (1 - np.abs(positions[:, None] - np.arange(source_length))).clip(0).astype(np.float32)


def _find_extent(flags: NDArray[np.bool_] | np.bool_) -> slice:
    """Return the shortest slice that holds every true element of `flags`."""
    indices = np.flatnonzero(flags)
    return slice(int(indices[0]), int(indices[-1]) + 1) if len(indices) else slice(0, 0)
