"""Moves a mask with its image. In memory, a mask is an image of each pixel's class index plus 1, and 0 if ignored."""

import colorsys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qpipe.data.augment import draw_affine_map, jitter_hsv, warp_image
from qpipe.data.labels import MaskLabel
from qpipe.data.settings import Augmentation
from qpipe.data.transforms import get_fill_colour
from qpipe.tasks.task import AnnotatedImage

IGNORED_TARGET = -100  # the default `ignore_index` of PyTorch's losses
_OVERLAY_ALPHA = 140
_HUE_STEP = 0.618  # the golden ratio keeps any number of consecutive classes far apart


def load_mask(label: MaskLabel | None, size: tuple[int, int]) -> Image.Image:
    """Return the mask of `label` at `size` (width, height). Without a label, every pixel is ignored."""
    if label is None:
        return Image.new("L", size)
    values = label.read_classes() - MaskLabel.IGNORED
    dtype = np.uint8 if values.max() <= 255 else np.int32
    return Image.fromarray(values.astype(dtype)).resize(size, Image.Resampling.NEAREST)


def crop_mask(mask: Image.Image, image_area: NDArray[np.float32], size: tuple[int, int]) -> Image.Image:
    """Return `mask` for an input of `size` (height, width) in which its image occupies `image_area`."""
    height, width = size
    left, top = image_area[:2].astype(int).tolist()
    return mask.crop((-left, -top, width - left, height - top))


def augment_with_mask(
    example: AnnotatedImage, size: tuple[int, int], settings: Augmentation, random: np.random.Generator
) -> AnnotatedImage:
    """Return the image and its mask under one random affine map, with the image recoloured."""
    linear, offset = draw_affine_map(example.image.size, size, settings.translate, settings, random)
    fill_colour = get_fill_colour(example.image.mode)
    image = warp_image(example.image, size, linear, offset, Image.Resampling.BILINEAR, fill_colour)
    mask = warp_image(example.label, size, linear, offset, Image.Resampling.NEAREST, 0)
    return AnnotatedImage(jitter_hsv(image, settings.hsv, random), mask)


def stack_masks(masks: Sequence[Image.Image]) -> NDArray[np.int64]:
    """Return class indices [B, H, W], with IGNORED_TARGET for the ignored pixels."""
    values = np.stack([np.asarray(mask) for mask in masks]).astype(np.int64)
    return np.where(values == 0, IGNORED_TARGET, values + MaskLabel.IGNORED)


def colour_classes(classes: NDArray[np.int64]) -> Image.Image:
    """Return a translucent image with one colour for each class index. Negative indices are transparent."""
    colours = [colorsys.hsv_to_rgb(index * _HUE_STEP % 1, 0.9, 255) for index in range(classes.max() + 1)]
    palette = np.array([*((*colour, _OVERLAY_ALPHA) for colour in colours), (0, 0, 0, 0)], np.uint8)
    return Image.fromarray(palette[classes.clip(-1)])
