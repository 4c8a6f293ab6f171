"""The kinds of label that the readers return. A task states which kind it learns from."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from qpipe.data.geometry import Region
from qpipe.data.images import read_mask_values


class Label:
    """What a dataset says about one image."""

    description: ClassVar[str]  # completes "The data has ..." in messages

    def get_fingerprint(self) -> Any:
        """Return plain data that differs whenever the label does, apart from the content of its files."""
        raise NotImplementedError

    def get_files(self) -> tuple[Path, ...]:
        """Return the image files that the label is stored in. Their content enters the cache key."""
        return ()

    def get_stratum(self) -> int:
        """Return the group within which a holdout keeps its fraction."""
        return 0

    def is_empty(self) -> bool:
        """Return whether the label gives nothing to score against."""
        return False

    def remap_classes(self, table: NDArray[np.int64]) -> Self:
        """Return a copy in which each class index `i` is `table[i]`."""
        return self

    @classmethod
    def summarize_labels(cls, labels: Sequence[Self]) -> tuple[dict[str, int], str]:
        """Return counts for the run's summary, and the same as a phrase for the console."""
        return {}, ""


@dataclass(frozen=True, eq=False)
class ClassLabel(Label):
    """The one class that an image shows."""

    description = "one class for each image"
    index: int

    def get_fingerprint(self) -> int:
        return self.index

    def get_stratum(self) -> int:
        return self.index

    def remap_classes(self, table: NDArray[np.int64]) -> Self:
        return replace(self, index=int(table[self.index]))


@dataclass(frozen=True, eq=False)
class BoxLabel(Label):
    """An image's objects. Each array has one row for each object."""

    description = "bounding boxes"
    classes: NDArray[np.int64]
    boxes: NDArray[np.float32]  # x1, y1, x2, y2 as fractions of the upright image
    crowd: NDArray[np.bool_]  # COCO's regions, inside which any number of detections is ignored
    difficult: NDArray[np.bool_]  # VOC's objects, for which a matching detection is ignored
    dropped_count: int = 0  # boxes without area
    duplicate_count: int = 0  # boxes that repeated another

    @property
    def ignored(self) -> NDArray[np.bool_]:
        """The objects that are neither trained on nor required of a detector."""
        return self.crowd | self.difficult

    def get_fingerprint(self) -> list[Any]:
        return [array.tolist() for array in (self.classes, self.boxes, self.crowd, self.difficult)]

    def is_empty(self) -> bool:
        return bool(self.ignored.all())

    def remap_classes(self, table: NDArray[np.int64]) -> Self:
        return replace(self, classes=table[self.classes])

    @classmethod
    def summarize_labels(cls, labels: Sequence[Self]) -> tuple[dict[str, int], str]:
        background_count = sum(not len(label.classes) for label in labels)
        dropped_count = sum(label.dropped_count for label in labels)
        duplicate_count = sum(label.duplicate_count for label in labels)
        counts = {"backgrounds": background_count, "dropped_boxes": dropped_count, "duplicate_boxes": duplicate_count}
        phrase = f"{background_count} backgrounds, {dropped_count} boxes dropped for having no area"
        if duplicate_count:
            phrase += f", {duplicate_count} duplicate boxes dropped"
        return counts, phrase


@dataclass(frozen=True, eq=False, kw_only=True)
class RegionLabel(BoxLabel):
    """An image's objects, with the polygons or the mask of each."""

    description = "bounding boxes with polygons"
    regions: tuple[Region | None, ...]  # None for an object that only has a box

    def get_fingerprint(self) -> list[Any]:
        content = b"\n".join(region.serialize() if region else b"" for region in self.regions)
        return [*super().get_fingerprint(), hashlib.sha256(content).hexdigest()]

    @classmethod
    def summarize_labels(cls, labels: Sequence[Self]) -> tuple[dict[str, int], str]:
        counts, phrase = super().summarize_labels(labels)
        missing_count = sum(label.regions.count(None) for label in labels)
        if missing_count:
            counts["boxes_without_polygon"] = missing_count
            phrase += f", {missing_count} boxes without a polygon"
        return counts, phrase


@dataclass(frozen=True, eq=False, kw_only=True)
class KeypointLabel(BoxLabel):
    """An image's objects, with the keypoints of each."""

    description = "bounding boxes with keypoints"
    keypoints: NDArray[np.float32]  # [objects, N, 3] as fractional x and y, and visibility, which is 0 if not labelled
    flip_indices: tuple[int, ...] | None = None  # the keypoint that each one becomes in a mirror image, if known

    def get_fingerprint(self) -> list[Any]:
        digest = hashlib.sha256(self.keypoints.tobytes()).hexdigest()
        return [*super().get_fingerprint(), digest, list(self.flip_indices or ())]


@dataclass(frozen=True, eq=False, kw_only=True)
class RegionKeypointLabel(RegionLabel, KeypointLabel):
    """An image's objects with both, as in COCO's `person_keypoints` files."""

    description = "bounding boxes with polygons and keypoints"


@dataclass(frozen=True, eq=False)
class MaskLabel(Label):
    """A class for each pixel, stored as an image of integers."""

    description = "segmentation masks"
    IGNORED: ClassVar[int] = -1
    path: Path
    class_table: NDArray[np.int64]  # the class index of each stored value, or IGNORED; shared by a dataset's masks

    def get_fingerprint(self) -> str:
        return hashlib.sha256(self.class_table.tobytes()).hexdigest()

    def get_files(self) -> tuple[Path, ...]:
        return (self.path,)

    def remap_classes(self, table: NDArray[np.int64]) -> Self:
        is_ignored = self.class_table == self.IGNORED
        return replace(self, class_table=np.where(is_ignored, self.IGNORED, table[self.class_table]))

    def read_classes(self) -> NDArray[np.int64]:
        """Return the class index of each pixel of the upright image, [H, W]."""
        return self.class_table[read_mask_values(self.path)]


@dataclass(frozen=True, eq=False)
class ImageLabel(Label):
    """The image that a model is to make of its input. It may be larger by a constant factor."""

    description = "pairs of images"
    path: Path

    def get_fingerprint(self) -> None:
        return None

    def get_files(self) -> tuple[Path, ...]:
        return (self.path,)
