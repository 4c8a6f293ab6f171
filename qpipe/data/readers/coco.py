"""COCO JSON, in COCO's own layout or Roboflow's."""

import json
import mmap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import (
    Dataset,
    Sample,
    create_box_sample,
    get_natural_sort_key,
    normalize_class_name,
    unify_label_types,
)
from qpipe.data.files import FileIndex, count_common_ending, find_files, find_images, format_names, read_bytes
from qpipe.data.geometry import Region
from qpipe.data.inspection import Inspector
from qpipe.data.readers import coco_geometry
from qpipe.data.readers.boxes import get_reference_size, normalize_box
from qpipe.data.settings import DataSettings
from qpipe.data.splits import ROOT_SPLIT, assign_splits, get_split_role, resolve_splits

_MAX_FILE_MEGABYTES = 1000
_KEYPOINT_PREFIX = "person_keypoints_"
_OTHER_TASK_PREFIXES = ("captions_", "image_info_", "panoptic_", "stuff_", _KEYPOINT_PREFIX)
_USUAL_IMAGE_DIRECTORIES = ("images", "data", "jpegimages")


class _ImageEntry(NamedTuple):
    path: Path
    annotation_path: Path
    declared_size: tuple[object, object]
    class_names: list[str]
    boxes: list[list[float]]  # x1, y1, x2, y2 in pixels
    crowd_flags: list[bool]
    regions: list[Region | None]
    keypoints: list[NDArray[np.float32] | None]


def read_coco_dataset(root: Path, settings: DataSettings, inspector: Inspector) -> Dataset:
    """Return the COCO dataset under `root`. Categories are matched by name, since their ids may differ by split."""
    paths_by_split = _find_annotation_files(root, settings)
    image_index = FileIndex(find_images(root), lambda path: path.name)
    categories: list[dict[str, str]] = []
    keypoint_name_lists: list[Any] = []

    def read_split(split: str) -> list[_ImageEntry]:
        annotation_path, *other_paths = paths_by_split[split]
        if other_paths:
            raise QpipeError(f"The split '{split}' has several files: {format_names(paths_by_split[split])}. Keep one.")
        with _report_invalid_document(annotation_path):
            document = json.loads(read_bytes(annotation_path, _MAX_FILE_MEGABYTES))
            split_categories = _parse_categories(document)
            categories.extend(split_categories)
            keypoint_name_lists.extend(filter(None, (category.get("keypoints") for category in document["categories"])))
            file_names = [image["file_name"].replace("\\", "/") for image in document["images"]]
            image_paths = _locate_images(
                file_names, image_index, root, split.removeprefix(_KEYPOINT_PREFIX), annotation_path
            )
            return _parse_images(document, split_categories, image_paths, annotation_path)

    train_entries, val_entries = resolve_splits(paths_by_split, settings).read_each(read_split)
    entries = train_entries + val_entries
    inspector.inspect_files(entry.path for entry in entries)
    classes = _list_classes(categories, entries)
    class_indices = {name: index for index, name in enumerate(classes)}
    keypoint_count = max(
        (len(points) for entry in entries for points in entry.keypoints if points is not None), default=0
    )
    flip_indices = coco_geometry.find_flip_indices(keypoint_name_lists, keypoint_count)
    samples = [_create_sample(entry, class_indices, inspector, keypoint_count, flip_indices) for entry in entries]
    return unify_label_types(Dataset(classes, samples[: len(train_entries)], samples[len(train_entries) :]))


def _find_annotation_files(root: Path, settings: DataSettings) -> dict[str, list[Path]]:
    """Return the annotation files by split. A split is named by its directory, or else by its file."""
    paths = find_files(root, {".json"})
    named_stems = (settings.train, settings.val)
    paths = (
        [path for path in paths if path.stem in named_stems or not path.name.startswith(_OTHER_TASK_PREFIXES)]
        or [path for path in paths if path.name.startswith(_KEYPOINT_PREFIX)]
        or paths
    )
    directory_splits = assign_splits([path.relative_to(root) for path in paths], settings)
    paths_by_split = defaultdict(list)
    for path, split in zip(paths, directory_splits, strict=True):
        stem = path.stem.removeprefix("instances_")
        if stem not in named_stems:
            stem = stem.removeprefix(_KEYPOINT_PREFIX)
        if split == ROOT_SPLIT:
            is_named_by_file = path.parent == root or path.parent.name.lower() == "annotations" or get_split_role(stem)
            split = stem if is_named_by_file or stem in named_stems else path.parent.name
        paths_by_split[split].append(path)

    annotation_paths = {}
    for split, split_paths in paths_by_split.items():
        coco_paths = [path for path in split_paths if has_coco_keys(path)]
        # A damaged file of an evident split is kept, so that it is reported and not skipped.
        if coco_paths or get_split_role(split) or len(paths) == 1:
            annotation_paths[split] = coco_paths or split_paths[:1]
    if not annotation_paths:
        raise QpipeError(
            f"data.root: there are no COCO annotations in '{root}'. Expected annotations/instances_SPLIT.json, "
            "SPLIT/_annotations.coco.json or one JSON file."
        )
    return annotation_paths


def has_coco_keys(path: Path) -> bool:
    """Return whether `path` may be a COCO file, without parsing it."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(b'"images"') >= 0 and content.find(b'"file_name"') >= 0
    except OSError, ValueError:
        return False


@contextmanager
def _report_invalid_document(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise QpipeError(f"'{path}' is not valid COCO JSON ({type(error).__name__}: {error}).") from None


def _parse_categories(document: Any) -> list[dict[str, str]]:
    categories = [
        {key: normalize_class_name(category.get(key)) for key in ("id", "name", "supercategory")}
        for category in document["categories"]
    ]
    names_by_id: dict[str, str] = {}
    for category in categories:
        if not category["name"]:
            raise ValueError(f"the category {category['id']} has no name")
        if names_by_id.setdefault(category["id"], category["name"]) != category["name"]:
            raise ValueError(f"two categories have the id {category['id']}")
    return sorted(categories, key=lambda category: get_natural_sort_key(category["id"]))


def _list_classes(categories: Sequence[Mapping[str, str]], entries: Sequence[_ImageEntry]) -> tuple[str, ...]:
    """Return the categories' names, without an unused one that is the others' parent, as in Roboflow's exports."""
    used_names = {name for entry in entries for name in entry.class_names}
    parent_names = {
        category["supercategory"] for category in categories if category["supercategory"] != category["name"]
    }
    names = dict.fromkeys(category["name"] for category in categories)
    return tuple(name for name in names if name in used_names or name not in parent_names)


def _locate_images(
    file_names: Sequence[str], image_index: FileIndex, root: Path, split: str, annotation_path: Path
) -> list[Path]:
    """Return the file for each of `file_names`. Splits often reuse names, so the split's own directory is preferred."""

    @cache
    def rank_directory(directory: Path) -> int:
        parts = directory.relative_to(root).parts
        roles = set(filter(None, map(get_split_role, parts)))
        is_usual = directory in (root, annotation_path.parent) or directory.name.lower() in _USUAL_IMAGE_DIRECTORIES
        preferences = (split in parts, get_split_role(split) in roles, is_usual and not roles, not roles, True)
        return preferences.index(True)

    image_paths = []
    bare_name_paths = []  # those whose directory the annotation does not state
    for file_name in file_names:
        written_path = PurePath(file_name)
        candidates = image_index.find_paths(written_path.name, written_path.parent.name)
        if not candidates or written_path.is_absolute() or ".." in written_path.parts:
            direct_paths = [base / written_path for base in (annotation_path.parent, root)]
            direct_path = next(filter(Path.is_file, direct_paths), None)
            if direct_path:
                image_paths.append(direct_path)
                continue
        if not candidates:
            raise QpipeError(f"'{annotation_path}' lists the image '{file_name}', which is not under '{root}'.")
        scores = {path: (-count_common_ending(path, written_path), rank_directory(path.parent)) for path in candidates}
        best_score = min(scores.values())
        best_paths = [path for path in candidates if scores[path] == best_score]
        if len(best_paths) > 1:
            raise QpipeError(
                f"'{annotation_path}' lists the image '{file_name}', which may be any of {format_names(best_paths)}. "
                f"Name the directory of this split's images '{split}'."
            )
        image_paths.append(best_paths[0])
        if count_common_ending(best_paths[0], written_path) == 1:
            bare_name_paths.append(best_paths[0])

    # An image that its split's directory lacks must not be replaced by another split's image of the same name.
    paths_by_rank = {rank_directory(path.parent): path for path in bare_name_paths}
    if len(paths_by_rank) > 1:
        expected_directory = paths_by_rank[min(paths_by_rank)].parent
        other_path = paths_by_rank[max(paths_by_rank)]
        raise QpipeError(
            f"'{annotation_path}' lists the image '{other_path.name}', which is not with the others in "
            f"'{expected_directory}'. '{other_path}' may be a different image."
        )
    return image_paths


def _parse_images(
    document: Any, categories: Sequence[Mapping[str, str]], image_paths: Sequence[Path], annotation_path: Path
) -> list[_ImageEntry]:
    names_by_id = {category["id"]: category["name"] for category in categories}
    entries_by_id = {
        str(image["id"]): _ImageEntry(
            path, annotation_path, (image.get("width"), image.get("height")), [], [], [], [], []
        )
        for image, path in zip(document["images"], image_paths, strict=True)
    }
    if len(entries_by_id) != len(image_paths):
        raise QpipeError(f"'{annotation_path}' gives two images the same id.")
    for annotation in document.get("annotations", []):
        category_id = str(annotation["category_id"])
        image_id = str(annotation["image_id"])
        if category_id not in names_by_id:
            raise QpipeError(f"'{annotation_path}' uses the category id {category_id} without declaring it.")
        if image_id not in entries_by_id:
            raise QpipeError(f"'{annotation_path}' annotates the image id {image_id} without declaring it.")
        entry = entries_by_id[image_id]
        try:
            left, top, width, height = map(float, annotation["bbox"])
        except KeyError, TypeError, ValueError:
            raise QpipeError(
                f"'{annotation_path}': the annotation {annotation.get('id')!r} of '{entry.path.name}' needs a bbox of "
                "four numbers."
            ) from None
        entry.class_names.append(names_by_id[category_id])
        entry.boxes.append([left, top, left + width, top + height])
        entry.crowd_flags.append(bool(int(annotation.get("iscrowd") or 0)))
        entry.regions.append(coco_geometry.parse_region(annotation.get("segmentation")))
        entry.keypoints.append(coco_geometry.parse_keypoints(annotation.get("keypoints")))
    return list(entries_by_id.values())


def _create_sample(
    entry: _ImageEntry,
    class_indices: Mapping[str, int],
    inspector: Inspector,
    keypoint_count: int,
    flip_indices: tuple[int, ...] | None,
) -> Sample:
    image_size = inspector.get_size(entry.path)
    size = get_reference_size(entry.boxes, image_size, entry.declared_size, entry.path, entry.annotation_path)
    objects = [
        (class_indices[name], normalize_box(box, size), is_crowd)
        for name, box, is_crowd in zip(entry.class_names, entry.boxes, entry.crowd_flags, strict=True)
    ]
    return create_box_sample(
        entry.path,
        objects,
        entry.annotation_path,
        flag_means_crowd=True,
        regions=coco_geometry.normalize_regions(entry.regions, size),
        keypoints=coco_geometry.stack_keypoints(entry.keypoints, keypoint_count, size) if keypoint_count else None,
        flip_indices=flip_indices,
    )
