"""From an image to an input: the one preprocessing that training, calibration and every scorer share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qpipe.ir.preprocessing import Preprocessing

if TYPE_CHECKING:
    from torch import Tensor

_PADDING_VALUE = 114  # the grey that YOLO detectors are trained with
_IMAGE_MODES = {"rgb": "RGB", "bgr": "RGB", "gray": "L", "rgba": "RGBA"}


def get_image_mode(preprocessing: Preprocessing) -> str:
    """Return the Pillow mode that holds the input's channels."""
    return _IMAGE_MODES[preprocessing.channels]


def get_fill_colour(mode: str) -> tuple[int, ...]:
    """Return the colour that pads an image of the Pillow mode `mode`."""
    return (_PADDING_VALUE,) * Image.getmodebands(mode)


def scale_to_fit(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Scale `image` as `preprocessing.resize` says, before it is padded or cropped."""
    if preprocessing.resize == "none":
        return image
    height, width = preprocessing.size
    ratios = np.array([width / image.width, height / image.height])
    if preprocessing.resize == "crop":
        ratios[:] = ratios.max()
    elif preprocessing.resize.startswith("letterbox"):
        ratios[:] = ratios.min()
    if preprocessing.resize.endswith("crop"):
        ratios /= preprocessing.crop_fraction
    scaled_width, scaled_height = (max(1, round(side)) for side in (ratios * image.size).tolist())
    return image.resize((scaled_width, scaled_height), Image.Resampling[preprocessing.interpolation.upper()])


def pad_or_crop(image: Image.Image, preprocessing: Preprocessing) -> tuple[Image.Image, NDArray[np.float32]]:
    """Return a scaled image at the input's size, and the box that the image occupies in it."""
    height, width = preprocessing.size
    left, top = (width - image.width) // 2, (height - image.height) // 2
    if preprocessing.resize == "letterbox_top_left":
        left = top = 0
    canvas = paste_on_canvas(image, (left, top), preprocessing.size, preprocessing)
    return canvas, np.array([left, top, left + image.width, top + image.height], np.float32)


def paste_on_canvas(
    image: Image.Image, corner: tuple[int, int], size: tuple[int, int], preprocessing: Preprocessing
) -> Image.Image:
    """Return padding of `size` (height, width), with the top left corner of `image` at `corner` (x, y)."""
    fill_colour = get_fill_colour(image.mode)
    if preprocessing.resize == "letterbox_crop":  # as timm's `border` mode
        fill_colour = tuple(round(255 * value) for value in preprocessing.mean)
    canvas = Image.new(image.mode, size[::-1], fill_colour)
    canvas.paste(image, corner)
    return canvas


def find_visible_boxes(
    image_area: NDArray[np.floating], input_size: Sequence[int], size: tuple[int, int]
) -> tuple[list[int], list[int]]:
    """Return the part of an image that an input shows: as a box of the input, and of the image at `size`.

    Args:
        image_area: The box that the image occupies in the input. It may overhang the input.
        input_size: The input's height and width.
        size: The image's width and height.
    """
    corner, far_corner = image_area.reshape(2, 2)
    input_box = np.stack([corner.clip(0), far_corner.clip(None, input_size[::-1])])
    image_box = (input_box - corner) * size / (far_corner - corner)
    return input_box.round().astype(int).flatten().tolist(), image_box.round().astype(int).flatten().tolist()


def normalize_pixels(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Return bytes [B, C, H, W], with colours in RGB order, as the model's input in the same memory layout."""
    import torch

    values = (pixels.flip(1) if preprocessing.channels == "bgr" else pixels).float()
    mean = torch.tensor([[[255 * value]] for value in preprocessing.mean])
    std = torch.tensor([[[255 * value]] for value in preprocessing.std])
    return (values - mean) / std
