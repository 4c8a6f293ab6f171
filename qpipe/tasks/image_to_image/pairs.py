"""Moves a target image with its input."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qpipe.data.images import open_image, read_upright_size
from qpipe.data.settings import Augmentation
from qpipe.data.transforms import find_visible_boxes, paste_on_canvas
from qpipe.ir.preprocessing import Preprocessing
from qpipe.tasks.task import AnnotatedImage


@dataclass(frozen=True)
class TargetImage:
    image: Image.Image
    scale: int  # its size as a multiple of the input image's


def load_target(path: Path, input_path: Path, input_image: Image.Image) -> TargetImage:
    """Return the target at `path`, resized as much as `input_image` has been since it was read from `input_path`."""
    image = open_image(path, input_image.mode)
    scale = round(image.width / read_upright_size(input_path)[0])
    size = (scale * input_image.width, scale * input_image.height)
    return TargetImage(image.resize(size, Image.Resampling.BICUBIC), scale)


def crop_target(target: TargetImage, image_area: NDArray[np.number], preprocessing: Preprocessing) -> TargetImage:
    """Return `target` for an input in which the input image has its top left corner at that of `image_area`."""
    left, top = (target.scale * int(value) for value in image_area[:2])
    height, width = (target.scale * side for side in preprocessing.size)
    return TargetImage(paste_on_canvas(target.image, (left, top), (height, width), preprocessing), target.scale)


def augment_pair(
    example: AnnotatedImage, preprocessing: Preprocessing, settings: Augmentation, random: np.random.Generator
) -> AnnotatedImage:
    """Return the same random crop and flip of both images. Neither is resampled or recoloured."""
    margins = np.subtract(preprocessing.size[::-1], example.image.size)
    corner = random.integers(margins.clip(None, 0), margins.clip(0), endpoint=True)
    left, top = corner.tolist()
    image = paste_on_canvas(example.image, (left, top), preprocessing.size, preprocessing)
    target = example.label and crop_target(example.label, corner, preprocessing)
    if random.random() < settings.flip:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        target = target and TargetImage(target.image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), target.scale)
    return AnnotatedImage(image, target)


def create_overlay(
    prediction: Image.Image, image_area: NDArray[np.float32], input_size: tuple[int, int], size: tuple[int, int]
) -> Image.Image:
    """Return `prediction` over the part of an image of `size` (width, height) that the input shows."""
    _, (left, top, right, bottom) = find_visible_boxes(image_area, input_size, size)
    overlay = Image.new("RGBA", size)
    overlay.paste(prediction.convert("RGB").resize((max(1, right - left), max(1, bottom - top))), (left, top))
    return overlay
