"""A dataset as the readers return it: paths and labels, without pixels."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpipe._utils.errors import QpipeError
from qpipe.data.geometry import Region
from qpipe.data.labels import BoxLabel, KeypointLabel, Label, RegionKeypointLabel, RegionLabel

_MAX_BOX_COUNT = 5_000  # for one image


@dataclass(frozen=True, eq=False)
class Sample:
    """One image, or one stored batch of custom data."""

    path: Path
    label: Label | None = None


@dataclass(frozen=True)
class Dataset:
    """The class names and the samples of the two splits."""

    classes: tuple[str, ...]
    train: Sequence[Sample]
    val: Sequence[Sample]
    notes: tuple[str, ...] = ()  # how the files were interpreted, as phrases for the console
    inspection: Mapping[str, Any] = field(default_factory=dict)  # see `qpipe.stages.data.open_data`

    def list_files(self) -> list[Path]:
        """Return the file of each sample, training samples first, and then the files of their labels."""
        samples = [*self.train, *self.val]
        label_paths = [path for sample in samples if sample.label for path in sample.label.get_files()]
        return [sample.path for sample in samples] + label_paths

    @property
    def label_type(self) -> type[Label] | None:
        """The class of every sample's label, or None without labels."""
        first_sample = next(chain(self.train, self.val), None)
        return type(first_sample.label) if first_sample and first_sample.label else None


def create_box_sample(
    path: Path,
    objects: Sequence[tuple[int, Sequence[float], bool]],
    annotation_path: Path | str,
    flag_means_crowd: bool = False,
    *,
    regions: Sequence[Region | None] = (),
    keypoints: NDArray[np.float32] | None = None,
    flip_indices: tuple[int, ...] | None = None,
) -> Sample:
    """Return an image with its boxes clipped to it, without those that have no area or repeat another.

    Args:
        path: The image file.
        objects: Each object's class index, its x1, y1, x2, y2 as fractions of the image, and its ignore flag.
        annotation_path: For error messages.
        flag_means_crowd: Whether a flagged object is a COCO crowd, and not a VOC `difficult` object.
        regions: Each object's region, or None. See `unify_label_types` for a dataset in which only some have one.
        keypoints: Each object's keypoints, [objects, N, 3].
        flip_indices: The keypoint that each one becomes in a mirror image.
    """
    if len(objects) > _MAX_BOX_COUNT:
        raise QpipeError(
            f"'{annotation_path}': '{path.name}' has {len(objects):,} boxes, and the limit is {_MAX_BOX_COUNT:,}."
        )
    class_indices = np.array([class_index for class_index, _, _ in objects], np.int64)
    is_flagged = np.array([flag for _, _, flag in objects], bool)
    corners = np.array([box for _, box, _ in objects], np.float32).reshape(-1, 2, 2)
    if not np.isfinite(corners).all():
        raise QpipeError(f"'{annotation_path}': a box of '{path.name}' is not a finite number.")
    boxes = np.sort(corners.clip(0, 1), axis=1).reshape(-1, 4)  # some tools store the corners in drawing order
    indices_with_area = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))

    # A detection matches one box only, so a repeated box would always count as missed.
    first_indices: dict[tuple[object, ...], int] = {}
    for index in indices_with_area.tolist():
        first_indices.setdefault((class_indices[index], boxes[index].tobytes(), is_flagged[index]), index)
    kept_indices = list(first_indices.values())
    label = BoxLabel(
        classes=class_indices[kept_indices],
        boxes=boxes[kept_indices],
        crowd=is_flagged[kept_indices] & flag_means_crowd,
        difficult=is_flagged[kept_indices] & (not flag_means_crowd),
        dropped_count=len(objects) - len(indices_with_area),
        duplicate_count=len(indices_with_area) - len(kept_indices),
    )
    if keypoints is not None:
        label = KeypointLabel(**vars(label), keypoints=keypoints[kept_indices], flip_indices=flip_indices)
    if any(regions):
        label = _add_regions(label, tuple(regions[index] for index in kept_indices))
    return Sample(path, label)


def unify_label_types(dataset: Dataset) -> Dataset:
    """Return a dataset of boxes in which every label is a RegionLabel if any is."""
    if not any(isinstance(sample.label, RegionLabel) for sample in chain(dataset.train, dataset.val)):
        return dataset

    def convert_sample(sample: Sample) -> Sample:
        if isinstance(sample.label, RegionLabel) or not isinstance(sample.label, BoxLabel):
            return sample
        return Sample(sample.path, _add_regions(sample.label, (None,) * len(sample.label.classes)))

    return replace(dataset, train=list(map(convert_sample, dataset.train)), val=list(map(convert_sample, dataset.val)))


def _add_regions(label: BoxLabel, regions: tuple[Region | None, ...]) -> RegionLabel:
    label_type = RegionKeypointLabel if isinstance(label, KeypointLabel) else RegionLabel
    return label_type(**vars(label), regions=regions)


def normalize_class_name(name: object) -> str:
    """Return `name` without surrounding spaces, in Unicode's NFC form: macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", "" if name is None else str(name)).strip()


def get_natural_sort_key(name: object) -> list[tuple[int, str]]:
    """Return a sort key for `name` under which `type2` precedes `type10`."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", str(name))]


def remap_classes(dataset: Dataset, classes: Sequence[str] | None) -> Dataset:
    """Return `dataset` with its labels numbered as in a model's `classes`, matched by name."""
    if classes is None or not dataset.classes or tuple(classes) == dataset.classes:
        return dataset
    indices = {normalize_class_name(name): index for index, name in enumerate(classes)}
    unknown_names = [name for name in dataset.classes if name not in indices]
    if unknown_names:
        raise QpipeError(f"The data has classes that the model does not know: {', '.join(unknown_names[:10])}.")
    table = np.array([indices[name] for name in dataset.classes])

    def remap_split(samples: Sequence[Sample]) -> list[Sample]:
        return [Sample(sample.path, sample.label and sample.label.remap_classes(table)) for sample in samples]

    return replace(dataset, classes=tuple(classes), train=remap_split(dataset.train), val=remap_split(dataset.val))


def draw_samples(samples: Sequence[Sample], count: int, seed: int) -> list[Sample]:
    """Return up to `count` of `samples`, drawn with `seed`: a split is often sorted by class."""
    return [samples[index] for index in np.random.default_rng(seed).permutation(len(samples))[:count]]
