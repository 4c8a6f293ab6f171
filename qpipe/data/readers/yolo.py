"""YOLO text: a `data.yaml`, and one label file for each image."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from numpy.typing import NDArray

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Dataset, Sample, create_box_sample, normalize_class_name, unify_label_types
from qpipe.data.files import format_names, list_directory, read_bytes, read_lines
from qpipe.data.geometry import Polygons
from qpipe.data.inspection import Inspector
from qpipe.data.readers.yolo_paths import find_label_file, list_entry_images, resolve_base_directory
from qpipe.data.settings import DataSettings
from qpipe.data.splits import filter_split_names, resolve_splits

_MAX_CLASS_COUNT = 100_000
_MAX_KEYPOINT_COUNT = 10_000
_MAX_FILE_MEGABYTES = 10
_MAX_COORDINATE = 2  # boxes may overhang the image, but a larger value is in pixels
_BOX_VALUE_COUNT = 4
_TRIANGLE_VALUE_COUNT = 6
_NULL_VALUES: tuple[object, ...] = ("", "null", "Null", "NULL", "None", "~", [])


class _KeypointLayout(NamedTuple):
    keypoint_count: int  # 0 without `kpt_shape`
    values_per_keypoint: int
    flip_indices: tuple[int, ...] | None


def read_yolo_dataset(root: Path, settings: DataSettings, inspector: Inspector) -> Dataset:
    """Return the dataset that the YAML file `root`, or the one in the directory `root`, describes."""
    yaml_path = root if root.is_file() else _find_yaml_file(root)
    try:
        # Every scalar stays a string: a class may be called `no` or `010`.
        document = yaml.load(read_bytes(yaml_path, _MAX_FILE_MEGABYTES), yaml.BaseLoader)
        if not isinstance(document, dict):
            raise ValueError("it has no keys")
        document = {key: value for key, value in document.items() if value not in _NULL_VALUES}
        classes = _parse_classes(document)
        keypoint_layout = _parse_keypoint_layout(document)
        entries_by_split = _parse_splits(document, settings)
    except (yaml.YAMLError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise QpipeError(
            f"'{yaml_path}' must be YAML with `train` and `names` ({type(error).__name__}: {error})."
        ) from None
    splits = resolve_splits(entries_by_split, settings)
    base_directory = resolve_base_directory(yaml_path, document.get("path", ""), entries_by_split[splits.train][0])

    def read_split(split: str) -> list[Sample]:
        entries = entries_by_split[split]
        image_paths = [path for entry in entries for path in list_entry_images(entry, base_directory, yaml_path)]
        label_paths = [find_label_file(path) for path in image_paths]
        if label_paths and not any(path.is_file() for path in label_paths):
            raise QpipeError(f"No image of the split '{split}' has a label file; looked for '{label_paths[0]}'.")
        parser = _LabelParser(label_paths, len(classes), keypoint_layout)
        return list(map(parser.read_sample, image_paths, label_paths, strict=True))

    train, val = splits.read_each(read_split)
    return unify_label_types(Dataset(classes, train, val))


def _find_yaml_file(root: Path) -> Path:
    paths = [path for path in list_directory(root) if path.suffix.lower() in (".yaml", ".yml")]
    paths = [path for path in paths if path.stem.lower() in ("data", "dataset")] or paths
    if len(paths) != 1:
        raise QpipeError(f"data.root: '{root}' must hold one data.yaml, or be that file. Found {format_names(paths)}.")
    return paths[0]


def _parse_classes(document: dict[str, Any]) -> tuple[str, ...]:
    if int(document.get("nc", 0)) > _MAX_CLASS_COUNT:
        raise ValueError(f"the limit for `nc` is {_MAX_CLASS_COUNT:,}")
    names = document["names"] if "names" in document else [str(index) for index in range(int(document["nc"]))]
    if isinstance(names, dict):
        names_by_index = {int(index): name for index, name in names.items()}
        names = [names_by_index[index] for index in range(len(names))]
    if not isinstance(names, list) or len(names) != int(document.get("nc", len(names))):
        raise ValueError("`names` must list `nc` classes")
    if not all(isinstance(name, str) for name in names):
        raise ValueError("each of `names` must be one name")
    return tuple(map(normalize_class_name, names))


def _parse_keypoint_layout(document: dict[str, Any]) -> _KeypointLayout:
    if "kpt_shape" not in document:
        return _KeypointLayout(0, 0, None)
    shape = document["kpt_shape"]
    if not isinstance(shape, list) or len(shape) != 2 or int(shape[1]) not in (2, 3):
        raise ValueError("`kpt_shape` must be [keypoints, 2 or 3 values for each]")
    keypoint_count = int(shape[0])
    if not 0 <= keypoint_count <= _MAX_KEYPOINT_COUNT:
        raise ValueError(f"`kpt_shape` must have 0 to {_MAX_KEYPOINT_COUNT:,} keypoints")
    flip_indices = tuple(map(int, document.get("flip_idx", ())))
    if flip_indices and sorted(flip_indices) != list(range(keypoint_count)):
        raise ValueError(f"`flip_idx` must list each index of the {keypoint_count} keypoints once")
    return _KeypointLayout(keypoint_count, int(shape[1]), flip_indices or None)


def _parse_splits(document: dict[str, Any], settings: DataSettings) -> dict[str, list[str]]:
    """Return the paths of each split, as they are written."""
    names = filter_split_names(document) | {settings.train, settings.val}
    entries_by_split = {
        name: value if isinstance(value, list) else [value] for name, value in document.items() if name in names
    }
    if not entries_by_split:
        raise ValueError("it names no split; set data.train to the key of one with an unusual name")
    for name, entries in (*entries_by_split.items(), ("path", [document.get("path", "")])):
        if not all(isinstance(entry, str) for entry in entries):
            raise ValueError(f"`{name}` must name directories or files")
    return entries_by_split


class _LabelParser:
    """Reads the label files of one split.

    A row is a class index and then a box, a box with keypoints, or a polygon. A confidence, a track id or both may
    follow a box, and a track id may follow a polygon.
    """

    def __init__(self, label_paths: Sequence[Path], class_count: int, keypoint_layout: _KeypointLayout) -> None:
        self._label_paths = label_paths
        self._class_count = class_count
        self._keypoint_layout = keypoint_layout
        self._keypoint_value_count = keypoint_layout.keypoint_count * keypoint_layout.values_per_keypoint

    def read_sample(self, image_path: Path, label_path: Path) -> Sample:
        """Return `image_path` with the objects of `label_path`. A missing file means that there are none."""
        objects = []
        regions = []
        keypoints = []
        for line_number, fields in _iterate_rows(label_path):
            try:
                class_index, *values = map(float, fields)
                if not (class_index.is_integer() and 0 <= class_index < self._class_count):
                    raise ValueError(f"class {fields[0]} is not one of the {self._class_count} in `names`")
                box, region = self._parse_outline(values)
                objects.append((int(class_index), box, False))
                regions.append(region)
                if self._keypoint_value_count:
                    keypoints.append(self._parse_keypoints(values))
            except ValueError as error:
                raise QpipeError(f"'{label_path}', line {line_number}: {error}.") from None
        keypoint_count, _, flip_indices = self._keypoint_layout
        points = np.array(keypoints, np.float32).reshape(-1, keypoint_count, 3) if keypoint_count else None
        return create_box_sample(
            image_path, objects, label_path, regions=regions, keypoints=points, flip_indices=flip_indices
        )

    def _parse_keypoints(self, values: list[float]) -> NDArray[np.float32]:
        """Return x, y and visibility [N, 3] from the values that follow a row's class index."""
        keypoint_count, values_per_keypoint, _ = self._keypoint_layout
        keypoint_values = values[_BOX_VALUE_COUNT : _BOX_VALUE_COUNT + self._keypoint_value_count]
        if not keypoint_values:
            return np.zeros((keypoint_count, 3), np.float32)
        points = np.ones((keypoint_count, 3), np.float32)
        points[:, :values_per_keypoint] = np.reshape(keypoint_values, (keypoint_count, values_per_keypoint))
        # Without a visibility, negative coordinates mark a keypoint that is not labelled.
        is_labelled = points[:, 2] > 0 if values_per_keypoint == 3 else (points >= 0).all(1)
        points[~is_labelled] = 0
        _require_fractions(points[:, :2].flatten().tolist())
        return points

    @cached_property
    def _has_track_ids(self) -> bool:
        """Whether rows of six values end in a track id: some then end in an integer that is too large for a vertex."""
        rows = (fields for path in self._label_paths for _, fields in _iterate_rows(path))
        last_fields = (fields[-1] for fields in rows if len(fields) == 1 + _TRIANGLE_VALUE_COUNT)
        return any(field.isdecimal() and int(field) > 1 for field in last_fields)

    def _parse_outline(self, values: list[float]) -> tuple[list[float], Polygons | None]:
        """Return x1, y1, x2, y2 and the polygon, if any, from the values that follow a row's class index."""
        extra_values = values[_BOX_VALUE_COUNT + self._keypoint_value_count :]
        if self._keypoint_value_count and len(values) != _BOX_VALUE_COUNT:
            if len(values) < _BOX_VALUE_COUNT + self._keypoint_value_count or len(extra_values) > 2:
                raise ValueError(f"expected a box and the {self._keypoint_value_count} values that `kpt_shape` states")
        elif len(values) < _BOX_VALUE_COUNT:
            raise ValueError("expected `class x y width height` or `class` and a polygon, separated by spaces")
        elif len(extra_values) > 2 or (
            len(extra_values) == 2 and not (values[-1].is_integer() and self._has_track_ids)
        ):
            return _parse_polygon(values)
        _require_fractions(values[:_BOX_VALUE_COUNT])
        if not all(0 <= value <= 1 or value.is_integer() for value in extra_values):
            raise ValueError("expected only a confidence or a track id after the box")
        x, y, width, height = values[:_BOX_VALUE_COUNT]
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2], None


def _iterate_rows(label_path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the fields of each row that is not empty or a comment."""
    lines = read_lines(label_path, _MAX_FILE_MEGABYTES) if label_path.is_file() else []
    for line_number, line in enumerate(lines, 1):
        fields = line.partition("#")[0].split()
        if fields:
            yield line_number, fields


def _parse_polygon(values: list[float]) -> tuple[list[float], Polygons]:
    """Return the bounding box and the polygon of the vertices `values`, which a track id may follow."""
    visibilities = set(values[_BOX_VALUE_COUNT + 2 :: 3])
    if (len(values) - _BOX_VALUE_COUNT) % 3 == 0 and 2 in visibilities and visibilities <= {0, 1, 2}:
        raise ValueError("this looks like a box with keypoints, but the YAML file has no `kpt_shape`")
    if len(values) % 2:
        if not values[-1].is_integer():
            raise ValueError("expected an x and a y for each vertex; keypoints need `kpt_shape` in the YAML file")
        values = values[:-1]
    _require_fractions(values)
    x_values = values[0::2]
    y_values = values[1::2]
    box = [min(x_values), min(y_values), max(x_values), max(y_values)]
    return box, Polygons((np.array(values, np.float32).reshape(-1, 2),))


def _require_fractions(coordinates: Sequence[float]) -> None:
    if not all(abs(coordinate) <= _MAX_COORDINATE for coordinate in coordinates):
        raise ValueError("coordinates must be fractions of the image, not pixels")
