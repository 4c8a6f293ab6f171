"""What a label may say about an object beyond its box: its region, or its keypoints.

Readers give coordinates as fractions of the upright image. `transform` moves them into pixels.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qpipe._utils.errors import QpipeError
from qpipe.data.augment import warp_image

type Array = NDArray[np.floating]

_MAX_MASK_PIXEL_COUNT = 2**28


class Geometry:
    """The geometry of one object."""

    __slots__ = ()

    def transform(self, linear: Array, offset: Array) -> Self:
        """Return a copy under the map `linear @ point + offset`."""
        raise NotImplementedError


class Region(Geometry):
    """The area that an object covers."""

    __slots__ = ()

    def get_vertices(self) -> Array:
        """Return points [V, 2] whose convex hull is that of the region."""
        raise NotImplementedError

    def rasterize(self, size: tuple[int, int]) -> NDArray[np.bool_]:
        """Return whether the region holds the centre of each pixel of an image of `size` (height, width)."""
        raise NotImplementedError

    def serialize(self) -> bytes:
        """Return bytes that differ whenever the region does."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, slots=True)
class Polygons(Region):
    """The union of polygons, each of which is at least three vertices [V, 2]."""

    parts: tuple[Array, ...]

    @classmethod
    def from_box(cls, box: Array) -> Self:
        """Return the rectangle of `box`, which is x1, y1, x2, y2."""
        return cls((box[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2),))

    def transform(self, linear: Array, offset: Array) -> Self:
        return type(self)(tuple(vertices @ linear.T + offset for vertices in self.parts))

    def get_vertices(self) -> Array:
        return np.concatenate(self.parts)

    def rasterize(self, size: tuple[int, int]) -> NDArray[np.bool_]:
        # Pillow also fills every pixel that an edge touches, which enlarges small objects.
        from faster_coco_eval.core import mask

        encoded_parts = mask.frPyObjects([vertices.flatten().tolist() for vertices in self.parts], *size)
        return np.asarray(mask.decode(mask.merge(encoded_parts)), bool)

    def serialize(self) -> bytes:
        return b"|".join(vertices.tobytes() for vertices in self.parts)


@dataclass(frozen=True, eq=False, slots=True)
class RunLengthMask(Region):
    """A bitmap in COCO's encoding: alternating runs of background and object, column by column.

    It is decoded on use, so that a detector never pays for it.
    """

    run_lengths: NDArray[np.int64] | str  # a string is COCO's compressed form
    size: tuple[int, int]  # height and width
    linear: Array  # with `offset`, maps the bitmap's pixels to the current coordinates
    offset: Array

    @classmethod
    def from_bitmap(cls, bitmap: NDArray[np.bool_]) -> Self:
        """Return the region of `bitmap` [H, W], in its own pixels."""
        changes = np.flatnonzero(np.diff(bitmap.T.flatten(), prepend=False))
        run_lengths = np.diff(changes, prepend=0, append=bitmap.size)
        return cls(run_lengths, (bitmap.shape[0], bitmap.shape[1]), np.eye(2), np.zeros(2))

    def transform(self, linear: Array, offset: Array) -> Self:
        return replace(self, linear=linear @ self.linear, offset=linear @ self.offset + offset)

    def get_vertices(self) -> Array:
        bitmap = self._decode_bitmap()
        rows = np.flatnonzero(bitmap.any(1))
        if not len(rows):
            return self.offset[None]
        lefts = bitmap[rows].argmax(1)
        rights = self.size[1] - bitmap[rows, ::-1].argmax(1)
        corners = [np.column_stack([x, y]) for x in (lefts, rights) for y in (rows, rows + 1)]
        return np.concatenate(corners) @ self.linear.T + self.offset

    def rasterize(self, size: tuple[int, int]) -> NDArray[np.bool_]:
        image = Image.fromarray(self._decode_bitmap().astype(np.uint8))
        linear = self.linear.astype(np.float64)
        offset = self.offset.astype(np.float64)
        return np.asarray(warp_image(image, size, linear, offset, Image.Resampling.NEAREST, 0), bool)

    def serialize(self) -> bytes:
        content = self.run_lengths.encode() if isinstance(self.run_lengths, str) else self.run_lengths.tobytes()
        return repr(self.size).encode() + content

    def _decode_bitmap(self) -> NDArray[np.bool_]:
        lengths = _decompress_runs(self.run_lengths) if isinstance(self.run_lengths, str) else self.run_lengths.tolist()
        height, width = self.size
        if min(lengths, default=-1) < 0 or not sum(lengths) == height * width <= _MAX_MASK_PIXEL_COUNT:
            raise QpipeError(
                f"A run-length `segmentation` in the annotations is invalid: its `counts` must add up to its `size` of "
                f"{height} x {width} pixels, with at most {_MAX_MASK_PIXEL_COUNT:,} in all."
            )
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(width, height).T


@dataclass(frozen=True, eq=False, slots=True)
class Keypoints(Geometry):
    """One object's keypoints."""

    points: Array  # [N, 3] as x, y and visibility, which is 0 for a keypoint that is not labelled
    flip_indices: tuple[int, ...] | None = None  # the keypoint that each one becomes in a mirror image

    def transform(self, linear: Array, offset: Array) -> Self:
        points = np.column_stack([self.points[:, :2] @ linear.T + offset, self.points[:, 2]])
        is_mirrored = linear[0, 0] * linear[1, 1] < linear[0, 1] * linear[1, 0]
        if is_mirrored and self.flip_indices:
            points = points[list(self.flip_indices)]
        return replace(self, points=points)


def _decompress_runs(text: str) -> list[int]:
    """Decode COCO's signed integers of five bits a character. From the fourth on, each is a difference."""
    lengths: list[int] = []
    value = 0
    shift = 0
    for character in text:
        code = ord(character) - ord("0")
        value |= (code & 0x1F) << shift
        shift += 5
        if code & 0x20:  # more characters follow
            continue
        if code & 0x10:  # the sign bit
            value -= 1 << shift
        lengths.append(value + lengths[-2] if len(lengths) > 2 else value)
        value = 0
        shift = 0
    return lengths
