"""Moves an image's boxes with it: into the input's frame, through augmentation, and into a padded batch."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qpipe.data.augment import draw_affine_map, jitter_hsv, warp_image
from qpipe.data.geometry import Geometry, Region
from qpipe.data.labels import BoxLabel
from qpipe.data.settings import Augmentation
from qpipe.data.transforms import get_fill_colour
from qpipe.tasks.task import AnnotatedImage

# An object that augmentation leaves smaller than this is too little to recognize, so its label is dropped.
_MIN_SIDE_PIXELS = 2
_MIN_VISIBLE_FRACTION = 0.2


class Objects(NamedTuple):
    """The objects to train on."""

    boxes: NDArray[np.float32]  # fractions of the image when loaded, and input pixels once cropped or augmented
    classes: NDArray[np.int64]
    geometries: Sequence[Any] = ()  # a Geometry for each object in the boxes' unit, or none for plain detection

    def select(self, is_kept: NDArray[np.bool_]) -> Objects:
        """Return the objects whose flag in `is_kept` is true."""
        return Objects(self.boxes[is_kept], self.classes[is_kept], tuple(compress(self.geometries, is_kept)))


def select_objects(label: BoxLabel | None, geometries: Sequence[Geometry] = ()) -> Objects:
    """Return the objects of `label` that are not ignored, with their `geometries`."""
    if label is None:
        return Objects(np.zeros((0, 4), np.float32), np.zeros(0, np.int64))
    return Objects(label.boxes, label.classes, geometries).select(~label.ignored)


def create_label(objects: Objects, image_area: NDArray[np.float32]) -> BoxLabel:
    """Return the label of one image's padded `objects`, whose boxes are in input pixels."""
    is_object = objects.classes >= 0
    corner = image_area[:2]
    extent = image_area[2:] - corner
    fractional_boxes = (objects.boxes[is_object] - np.tile(corner, 2)) / np.tile(extent, 2)
    no_flags = np.zeros(len(fractional_boxes), bool)
    return BoxLabel(objects.classes[is_object], fractional_boxes, crowd=no_flags, difficult=no_flags)


def scale_boxes(fractional_boxes: NDArray[np.float32], image_area: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return boxes in pixels, for an image that occupies the box `image_area`."""
    corner = image_area[:2]
    extent = image_area[2:] - corner
    return fractional_boxes * np.tile(extent, 2) + np.tile(corner, 2)


def scale_geometries(geometries: Sequence[Geometry], image_area: NDArray[np.float32]) -> list[Geometry]:
    """Return fractional `geometries` in pixels, for an image that occupies the box `image_area`."""
    linear = np.diag(image_area[2:] - image_area[:2])
    return [geometry.transform(linear, image_area[:2]) for geometry in geometries]


def scale_objects(objects: Objects, image_area: NDArray[np.float32]) -> Objects:
    """Return fractional `objects` in pixels, for an image that occupies the box `image_area`."""
    boxes = scale_boxes(objects.boxes, image_area)
    return Objects(boxes, objects.classes, scale_geometries(objects.geometries, image_area))


def map_to_image(
    points: NDArray[np.floating], image_area: NDArray[np.float32], size: tuple[int, int]
) -> NDArray[np.float64]:
    """Return `points` [N, 2] in input pixels as pixels of the image at `size` (width, height)."""
    return (points.astype(np.float64) - image_area[:2]) * size / (image_area[2:] - image_area[:2])


def pad_objects(images: Sequence[Objects]) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Return boxes [B, M, 4] and classes [B, M], padded with the class -1."""
    max_count = max(1, *(len(objects.classes) for objects in images))
    boxes = np.zeros((len(images), max_count, 4), np.float32)
    classes = np.full((len(images), max_count), -1, np.int64)
    for row, objects in enumerate(images):
        boxes[row, : len(objects.boxes)] = objects.boxes
        classes[row, : len(objects.classes)] = objects.classes
    return boxes, classes


def augment_tiles(
    tiles: Sequence[AnnotatedImage], size: tuple[int, int], settings: Augmentation, random: np.random.Generator
) -> AnnotatedImage:
    """Return one image, or a mosaic of four (Bochkovskiy et al., YOLOv4, 2020), under a random affine map."""
    height, width = size
    canvas, objects = _join_tiles(tiles, size)
    # The point where a mosaic's tiles meet may lie anywhere in the input.
    max_shift = 0.5 if len(tiles) > 1 else settings.translate
    linear, offset = draw_affine_map(canvas.size, size, max_shift, settings, random)
    image = warp_image(canvas, size, linear, offset, Image.Resampling.BILINEAR, get_fill_colour(canvas.mode))

    corners = objects.boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2) @ linear.T + offset
    whole_boxes = np.concatenate([corners.min(1), corners.max(1)], 1)
    geometries = [geometry.transform(linear, offset) for geometry in objects.geometries]
    for index, geometry in enumerate(geometries):
        if isinstance(geometry, Region):  # the box around a rotated box is larger than that around its object
            vertices = geometry.get_vertices()
            whole_boxes[index] = (*vertices.min(0), *vertices.max(0))
    visible_boxes = whole_boxes.clip(0, (width, height, width, height)).astype(np.float32)
    whole_sides = whole_boxes[:, 2:] - whole_boxes[:, :2]
    visible_sides = visible_boxes[:, 2:] - visible_boxes[:, :2]
    keep = (visible_sides >= _MIN_SIDE_PIXELS).all(1)
    keep &= visible_sides.prod(1) >= _MIN_VISIBLE_FRACTION * whole_sides.prod(1)
    visible_objects = Objects(visible_boxes, objects.classes, geometries).select(keep)
    return AnnotatedImage(jitter_hsv(image, settings.hsv, random), visible_objects)


def _join_tiles(tiles: Sequence[AnnotatedImage], size: tuple[int, int]) -> tuple[Image.Image, Objects]:
    """Paste one image at the centre of a canvas of twice `size`, or four so that their corners meet there."""
    height, width = size
    mode = tiles[0].image.mode
    canvas = Image.new(mode, (2 * width, 2 * height), get_fill_colour(mode))
    tile_objects = []
    for index, tile in enumerate(tiles):
        column, row = (index % 2, index // 2) if len(tiles) > 1 else (0.5, 0.5)
        left = width - round(tile.image.width * (1 - column))
        top = height - round(tile.image.height * (1 - row))
        canvas.paste(tile.image, (left, top))
        image_area = np.array([left, top, left + tile.image.width, top + tile.image.height], np.float32)
        tile_objects.append(scale_objects(tile.label, image_area))
    boxes = np.concatenate([objects.boxes for objects in tile_objects])
    classes = np.concatenate([objects.classes for objects in tile_objects])
    geometries = [geometry for objects in tile_objects for geometry in objects.geometries]
    return canvas, Objects(boxes, classes, geometries)
