"""Finds the formats that a dataset's files fit, for `data=PATH`.

Only the layout counts. A dataset with a damaged label file so keeps its format, whose reader then reports the damage.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from qpipe.data.files import IMAGE_SUFFIXES, find_files
from qpipe.data.readers import coco, masks, pairs
from qpipe.data.readers.pairing import PairLayout, classify_files
from qpipe.data.readers.yolo_paths import find_label_file
from qpipe.data.splits import get_split_role

_YAML_SUFFIXES = (".yaml", ".yml")
_HEADER_BYTE_COUNT = 4096  # an XML file's root element starts within these


def find_formats(path: Path) -> list[str]:
    """Return the name of each format that the file or directory `path` fits."""
    if not path.is_dir():
        return ["yolo"] if path.suffix.lower() in _YAML_SUFFIXES else []
    paths_by_suffix = defaultdict(list)
    for file_path in find_files(path, {*IMAGE_SUFFIXES, *_YAML_SUFFIXES, ".json", ".xml"}):
        paths_by_suffix[file_path.suffix.lower()].append(file_path)
    image_paths = [image_path for suffix in IMAGE_SUFFIXES for image_path in paths_by_suffix[suffix]]
    yaml_paths = [yaml_path for suffix in _YAML_SUFFIXES for yaml_path in paths_by_suffix[suffix]]

    is_match_by_format = {
        "yolo": any(yaml_path.parent == path and _has_yolo_keys(yaml_path) for yaml_path in yaml_paths),
        "coco": any(map(coco.has_coco_keys, paths_by_suffix[".json"])),
        "voc": any(map(_is_voc_annotation, paths_by_suffix[".xml"])),
        "masks": _has_file_pairs(path, masks.LAYOUT),
        "pairs": _has_file_pairs(path, pairs.LAYOUT),
    }
    formats = [name for name, is_match in is_match_by_format.items() if is_match]
    if formats or not image_paths:
        return formats
    if _has_yolo_labels(image_paths):
        return ["yolo"]  # its reader asks for the missing YAML file
    # Any of the formats above would fit these two as well.
    return ["imagefolder" if _has_class_directories(path, image_paths) else "images"]


def _has_yolo_keys(path: Path) -> bool:
    content = path.read_bytes()
    return b"train" in content and (b"names" in content or b"nc:" in content)


def _has_yolo_labels(image_paths: Sequence[Path]) -> bool:
    label_paths = (find_label_file(path) for path in image_paths if "images" in path.parts)
    return any(path.is_file() for path in label_paths)


def _is_voc_annotation(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<annotation" in file.read(_HEADER_BYTE_COUNT).replace(b"\0", b"")  # UTF-16 has zero bytes


def _has_file_pairs(root: Path, layout: PairLayout) -> bool:
    files = classify_files(root, layout)
    input_keys = {file.key for file in files if not file.is_target}
    return any(file.is_target and file.key in input_keys for file in files)


def _has_class_directories(root: Path, image_paths: Collection[Path]) -> bool:
    """Return whether the images lie in at least two directories that differ by more than their split."""
    directories = {path.parent.relative_to(root) for path in image_paths}
    names = {tuple(part for part in directory.parts if not get_split_role(part)) for directory in directories}
    return len(names - {()}) > 1
