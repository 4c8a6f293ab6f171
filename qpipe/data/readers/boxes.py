"""Converts boxes from pixels to fractions of the image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qpipe._utils.errors import QpipeError

_MAX_OVERHANG = 0.05  # of an image's side; a box that extends further was drawn on an image of another size


def get_reference_size(
    boxes: Sequence[Sequence[float]],
    image_size: tuple[int, int],
    declared_size: tuple[object, object],
    image_path: Path,
    annotation_path: Path,
    is_declared_size_reliable: bool = True,
) -> tuple[float, float]:
    """Return the width and height that pixel coordinates refer to, since an image may be resized after labelling.

    Args:
        boxes: The image's boxes, as x1, y1, x2, y2 in pixels.
        image_size: The upright size of the image file.
        declared_size: The width and height that the annotation states. Anything but two positive numbers is ignored.
        image_path: For the error message.
        annotation_path: For the error message.
        is_declared_size_reliable: False for a format whose tools often state a wrong size. The image's own size is
            then used if the aspect ratios differ and the boxes fit the image.

    Raises:
        QpipeError: If the image may have been cropped, padded or rotated.
    """
    try:
        declared_width, declared_height = (float(str(side)) for side in declared_size)
    except ValueError:
        return image_size
    if not boxes or not (declared_width > 0 and declared_height > 0) or (declared_width, declared_height) == image_size:
        return image_size
    width, height = image_size
    extent = np.reshape(boxes, (-1, 2)).max(0) / (1 + _MAX_OVERHANG)
    fits_image = (extent <= image_size).all()
    fits_declared_size = (extent <= (declared_width, declared_height)).all()
    if fits_image and not fits_declared_size:
        return image_size
    rounding_tolerance = max(width + height, declared_width + declared_height)  # one pixel of the smaller image
    if abs(width * declared_height - height * declared_width) <= rounding_tolerance:
        return declared_width, declared_height
    if fits_image and not is_declared_size_reliable:
        return image_size
    raise QpipeError(
        f"'{annotation_path}' states {declared_width:g} x {declared_height:g} pixels for '{image_path}', which has "
        f"{width} x {height} when upright. It may have been stretched, cropped, padded or rotated after labelling. "
        "Restore the image, or correct the size and the boxes."
    )


def normalize_box(box: Sequence[float], size: tuple[float, float]) -> list[float]:
    """Return `box`, as x1, y1, x2, y2 in pixels, in fractions of the width and height `size`."""
    return [coordinate / side for coordinate, side in zip(box, (*size, *size), strict=True)]
