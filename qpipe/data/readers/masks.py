"""Semantic segmentation: for each image, a mask whose values are class indices."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Dataset, Sample, normalize_class_name
from qpipe.data.files import format_names, list_directory, read_lines
from qpipe.data.inspection import Inspector, MaskValue
from qpipe.data.labels import MaskLabel
from qpipe.data.readers.pairing import PairLayout, find_file_pairs
from qpipe.data.settings import DataSettings

LAYOUT = PairLayout(
    input_names=frozenset(
        ["images", "image", "imgs", "img", "imgdir", "jpegimages", "input", "inputs", "frames", "photos", "rgb", "sat"]
    ),
    target_names=frozenset(
        {
            *("masks", "mask", "labels", "label", "annotations", "annotation", "ann", "annot", "anndir", "gt"),
            *("groundtruth", "seg", "segmentation", "segmentations", "segmentationclass", "target", "targets"),
            *("trimaps",),
        }
    ),
    target_noun="mask",
    example="images/SPLIT/ and masks/SPLIT/, SPLIT/images/ and SPLIT/masks/, or images/ and masks/",
)
_CLASS_FILE_NAMES = ("classes.txt", "class_names.txt", "classes.names", "labels.txt")
_BACKGROUND_NAMES = ("background", "bg", "unlabeled", "unlabelled", "void", "other")
_WHITE = 255  # the foreground of a binary mask, and the usual ignore value of an index mask


def read_mask_dataset(root: Path, settings: DataSettings, inspector: Inspector) -> Dataset:
    """Return the images under `root` with their masks. Each stored value must be a class or the ignore value."""
    train_pairs, val_pairs = find_file_pairs(root, settings, LAYOUT)
    pairs = train_pairs + val_pairs
    mask_paths = [pair.target_path for pair in pairs]
    inspector.inspect_files([pair.input_path for pair in pairs], mask_paths)
    for image_path, mask_path in pairs:
        width, height = inspector.get_size(image_path)
        mask_width, mask_height = inspector.get_size(mask_path)
        if (mask_width, mask_height) != (width, height):
            raise QpipeError(
                f"The mask '{mask_path}' has {mask_width} x {mask_height} pixels, but its image '{image_path}' has "
                f"{width} x {height}."
            )

    values = inspector.count_mask_values(mask_paths)
    names_by_value, ignore_value = _interpret_values(values, _read_class_names(root), settings.ignore_value)
    _require_known_values(values, names_by_value, ignore_value, mask_paths)
    class_table = np.full(max([_WHITE, *values, *names_by_value]) + 1, MaskLabel.IGNORED, np.int64)
    classes = tuple(dict.fromkeys(names_by_value.values()))
    class_indices = {name: index for index, name in enumerate(classes)}
    for value, name in names_by_value.items():
        if value != ignore_value:
            class_table[value] = class_indices[name]
    if len(values.keys() - {ignore_value}) < 2:
        raise QpipeError(
            f"The masks under '{root}' hold only the values {list(values)}, so fewer than two classes are labelled."
        )
    samples = [Sample(image_path, MaskLabel(mask_path, class_table)) for image_path, mask_path in pairs]
    notes = (f"mask value {ignore_value} is unlabelled",) if ignore_value in values else ()
    return Dataset(classes, samples[: len(train_pairs)], samples[len(train_pairs) :], notes)


def _read_class_names(root: Path) -> dict[int, str]:
    """Return the name of each mask value. A line holds a name, or a value and a name; empty without a class file."""
    paths = {path.name.lower(): path for path in list_directory(root)}
    path = next((paths[name] for name in _CLASS_FILE_NAMES if name in paths), None)
    if path is None:
        return {}
    lines = [normalize_class_name(line) for line in read_lines(path, 10) if line.strip()]
    matches = [match for line in lines if (match := re.fullmatch(r"(\d{1,5})[\s:,]+(.+)", line))]
    if len(matches) < len(lines):
        return dict(enumerate(lines))
    names_by_value = dict(sorted((int(match[1]), match[2]) for match in matches))
    if len(names_by_value) < len(lines):
        raise QpipeError(f"'{path}' names a mask value twice.")
    return names_by_value


def _interpret_values(
    values: Mapping[int, MaskValue], names_by_value: dict[int, str], ignore_value: int | None
) -> tuple[dict[int, str], int | None]:
    """Return the class name of each stored value, and the value that marks unlabelled pixels."""
    class_values = values.keys() - {ignore_value}
    names = list(names_by_value.values())
    has_consecutive_values = list(names_by_value) == list(range(len(names)))

    is_black_and_white = _WHITE in class_values and class_values <= {0, _WHITE}
    is_zero_and_one = class_values - {_WHITE} == {0, 1}
    if has_consecutive_values and len(names) <= 2 and (is_black_and_white or is_zero_and_one):
        if len(names) < 2:
            names = ["background", *(names or ["foreground"])]
        if is_black_and_white:
            return {0: names[0], _WHITE: names[1]}, ignore_value
        names_by_value = dict(enumerate(names))
    elif ignore_value is None and names and has_consecutive_values and _is_next_value_unlabelled(values, names):
        return names_by_value, len(names)

    if ignore_value is None and _WHITE not in names_by_value:
        ignore_value = _WHITE
    if not names_by_value:
        class_values = values.keys() - {ignore_value}
        class_count = max(class_values, default=0) + 1
        # Mostly unused indices are grey levels or compression noise, and are left without a name.
        is_dense = 2 * len(class_values) >= class_count and class_count < _WHITE
        names_by_value = {value: str(value) for value in range(class_count if is_dense else 1)}
    return names_by_value, ignore_value


def _is_next_value_unlabelled(values: Mapping[int, MaskValue], names: Sequence[str]) -> bool:
    """Return whether the value after the last class marks unlabelled pixels.

    The other reading is that the class file omits a background of value 0, so that every name is off by one. That is
    likely if 0 is absent or the most frequent value, unless the first name is itself a background.
    """
    if max(values) != len(names) or 0 not in values:
        return False
    most_frequent_value = max(values, key=lambda value: values[value].pixel_count)
    return most_frequent_value != 0 or names[0].strip("_").lower() in _BACKGROUND_NAMES


def _require_known_values(
    values: Mapping[int, MaskValue], names_by_value: Mapping[int, str], ignore_value: int | None, paths: Sequence[Path]
) -> None:
    unknown_values = [value for value in values if value not in names_by_value and value != ignore_value]
    if not unknown_values:
        return
    value = unknown_values[0]
    path = paths[values[value].first_mask_index]
    raise QpipeError(
        f"The masks hold values that are no class: {format_names(unknown_values)} ({value} occurs in '{path}'). If "
        f"it marks unlabelled pixels, set data.ignore_value={value}. Otherwise list every class in classes.txt, the "
        "background too: one name a line from value 0, or lines of a value and a name. Masks must be saved "
        "losslessly, and resized with nearest-neighbour interpolation."
    )
