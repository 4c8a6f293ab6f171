"""Decodes images as they are saved in practice: rotated by EXIF, grey, 16-bit, float, CMYK, palette or transparent."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from qpipe._utils.errors import QpipeError

_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_JPEG_FORMATS = ("JPEG", "MPO")
_MAX_DECODED_PIXEL_COUNT = 89_000_000  # Pillow's own threshold for a decompression bomb
_MAX_JPEG_PIXEL_COUNT = 260_000_000  # admits phones' 200 megapixels, and is below the above at half the size
_MAX_UINT8 = 255
_MAX_UINT16 = 65_535
_FLOAT_OVERSHOOT = 0.25  # resampling leaves values outside the nominal range, by up to this fraction of it
_MIN_BYTE_RANGE_PEAK = 16  # a float image whose maximum is lower would be black on a scale of 0 to 255

_pixel_limit_lock = threading.Lock()


def read_upright_size(path: Path) -> tuple[int, int]:
    """Return the width and height of the image `path` after its EXIF rotation, from the header alone."""
    with _open_file(path) as image:
        # The base method reads only the header; PNG's override would decode every pixel.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return (image.height, image.width) if orientation in _TRANSPOSING_ORIENTATIONS else image.size


def open_image(path: Path, mode: str = "RGB", min_side: int | None = None) -> Image.Image:
    """Return the upright image with 8 bits for each channel.

    Args:
        path: The image file.
        mode: The Pillow mode of the result.
        min_side: If given, a JPEG may be decoded at a reduced size, with at least this many pixels on each side.
            A JPEG above 89 megapixels is always reduced, by half or more.
    """
    with _open_file(path) as stored_image:
        min_size = (min_side, min_side) if min_side else stored_image.size
        if stored_image.width * stored_image.height > _MAX_DECODED_PIXEL_COUNT:
            min_size = (min(min_size[0], stored_image.width // 2), min(min_size[1], stored_image.height // 2))
        stored_image.draft(None, min_size)
        image = ImageOps.exif_transpose(stored_image)
        if image.mode.startswith(("I", "F")):
            image = _scale_to_bytes(np.asarray(image))
        if "transparency" in image.info:
            image = image.convert("RGBA")
        return image.convert(mode)


def read_mask_values(path: Path) -> NDArray[np.integer]:
    """Return the stored integer of each pixel of the upright mask `path`, [H, W]. A palette is not applied."""
    with _open_file(path) as image:
        values = np.asarray(ImageOps.exif_transpose(image))
        if values.ndim == 3:
            has_alpha = image.mode.endswith("A")
            colours = values[..., :-1] if has_alpha else values
            if (colours != colours[..., :1]).any() or (has_alpha and np.ptp(values[..., -1])):
                raise ValueError(
                    f"it is a colour mask ({image.mode}). Replace each colour by its class index, and save the mask "
                    "as a one-channel or palette PNG"
                )
            values = colours[..., 0]
        if values.dtype.kind == "f" or values.min() < 0 or values.max() > _MAX_UINT16:
            raise ValueError(f"a mask must hold integers from 0 to {_MAX_UINT16:,}")
    return values.astype(np.uint8) if values.dtype == bool else values


def read_palette(path: Path) -> list[int]:
    """Return the colour of each palette index of the image `path`, as 0xRRGGBB. Empty without a palette."""
    with _open_file(path) as image:
        channels = image.getpalette() if image.mode == "P" else None
    return [int.from_bytes(channels[start : start + 3]) for start in range(0, len(channels), 3)] if channels else []


@contextmanager
def _open_file(path: Path) -> Iterator[Image.Image]:
    """Open `path` without decoding it. A decoding error within the block becomes a QpipeError that names the file."""
    try:
        with _read_header(path) as image:
            max_pixel_count = _MAX_JPEG_PIXEL_COUNT if image.format in _JPEG_FORMATS else _MAX_DECODED_PIXEL_COUNT
            if image.width * image.height > max_pixel_count:
                raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {max_pixel_count:,}")
            yield image
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise QpipeError(f"Cannot read the image '{path}': {error}") from None


def _read_header(path: Path) -> Image.Image:
    """Open `path` with Pillow's process-wide pixel limit raised for that call: a JPEG can be decoded reduced."""
    with path.open("rb") as file:
        file.read(1)  # wait for slow storage before taking the lock
    with _pixel_limit_lock:
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = previous_limit and max(previous_limit, _MAX_JPEG_PIXEL_COUNT)
        try:
            return Image.open(path)
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _scale_to_bytes(values: NDArray[np.generic]) -> Image.Image:
    """Return a 16-bit, 32-bit or float image as 8-bit grey. Pillow's own conversion clips instead of scaling."""
    pixels = values.astype(np.float32)
    minimum = float(pixels.min())
    maximum = float(pixels.max())
    is_float = values.dtype.kind == "f"
    overshoot = _FLOAT_OVERSHOOT if is_float else 0
    if not is_float:
        white_level = _MAX_UINT8 if maximum <= _MAX_UINT8 else _MAX_UINT16
    else:
        white_level = 1 if maximum < _MIN_BYTE_RANGE_PEAK else _MAX_UINT8
    if not -overshoot * white_level <= minimum <= maximum <= (1 + overshoot) * white_level:
        raise ValueError(
            f"its {values.dtype} values range from {minimum:g} to {maximum:g}, so their scale is unknown. Scale them "
            "to floats from 0 to 1, or save the image with 8 or 16 bits"
        )
    return Image.fromarray((pixels * (_MAX_UINT8 / white_level)).round().clip(0, _MAX_UINT8).astype(np.uint8))
