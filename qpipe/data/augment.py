"""Random changes to training images. Each draws from a generator, so any worker gives the same result."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qpipe.data.settings import Augmentation

_MAX_ASPECT_CHANGE = 4 / 3


def draw_affine_map(
    source_size: tuple[int, int],
    size: tuple[int, int],
    max_shift: float,
    settings: Augmentation,
    random: np.random.Generator,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the matrix and offset of a random rotation, scaling, flip and shift.

    It maps the centre of an image of `source_size` (width, height) to within `max_shift` of the centre of an input of
    `size` (height, width), as a fraction of each side.
    """
    height, width = size
    angle = math.radians(random.uniform(-settings.degrees, settings.degrees))
    linear = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    linear *= random.uniform(1 - settings.scale, 1 + settings.scale)
    if random.random() < settings.flip:
        linear[0] *= -1
    centre = (0.5 + random.uniform(-max_shift, max_shift, 2)) * (width, height)
    return linear, centre - linear @ np.divide(source_size, 2)


def warp_image(
    image: Image.Image,
    size: tuple[int, int],
    linear: NDArray[np.float64],
    offset: NDArray[np.float64],
    resampling: Image.Resampling,
    fill_colour: int | tuple[int, ...],
) -> Image.Image:
    """Return `image` under the map `linear @ point + offset`, at `size` (height, width)."""
    height, width = size
    inverse = np.linalg.inv(linear)
    coefficients = np.column_stack([inverse, -inverse @ offset]).flatten().tolist()
    return image.transform((width, height), Image.Transform.AFFINE, coefficients, resampling, fillcolor=fill_colour)


def augment_by_cropping(
    image: Image.Image, size: tuple[int, int], settings: Augmentation, random: np.random.Generator
) -> Image.Image:
    """Return a random crop of roughly the input's aspect ratio, flipped and recoloured."""
    height, width = size
    zoom = min(image.width / width, image.height / height) * random.uniform(1 - settings.scale, 1, 2)
    zoom = zoom.clip(None, zoom.min() * _MAX_ASPECT_CHANGE)
    crop_size = np.minimum(zoom * (width, height), image.size)
    left, top = corner = random.random(2) * (image.size - crop_size)
    right, bottom = np.minimum(corner + crop_size, image.size)
    image = image.resize((width, height), Image.Resampling.BILINEAR, (left, top, right, bottom))
    if random.random() < settings.flip:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return jitter_hsv(image, settings.hsv, random)


def jitter_hsv(image: Image.Image, gains: tuple[float, float, float], random: np.random.Generator) -> Image.Image:
    """Rotate the hue and scale saturation and value, as one colour matrix: far cheaper than converting to HSV."""
    if not any(gains):
        return image
    hue, saturation, value = random.uniform(-1, 1, 3) * gains
    grey_projection = np.full((3, 3), 1 / 3)
    grey_cross_product = np.cross(np.eye(3), np.ones(3) / math.sqrt(3))
    angle = 2 * math.pi * hue
    rotation = math.cos(angle) * (np.eye(3) - grey_projection) + math.sin(angle) * grey_cross_product
    matrix = (1 + value) * (grey_projection + (1 + saturation) * rotation)
    coefficients = tuple(np.column_stack([matrix, np.zeros(3)]).flatten())
    if image.mode == "RGB":
        return image.convert("RGB", coefficients)
    result = image.convert("RGB").convert("RGB", coefficients).convert(image.mode)
    if image.mode == "RGBA":
        result.putalpha(image.getchannel("A"))
    return result
