"""Pairs each input image with the image file that holds its label."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePath
from typing import NamedTuple

from qpipe._utils.errors import QpipeError
from qpipe.data.files import find_images, format_names
from qpipe.data.settings import DataSettings
from qpipe.data.splits import (
    assign_splits,
    find_split_lists,
    get_split_role,
    resolve_splits,
    select_listed_images,
    split_words,
)

_SCALE_SUFFIX = re.compile(r"[_-]?[xX][2-8]$")  # as in lr_x2/0001x2.png


@dataclass(frozen=True)
class PairLayout:
    """The names, in lower case and without separators, that mark a directory or end a file's stem."""

    input_names: Collection[str]
    target_names: Collection[str]
    target_noun: str  # for error messages
    example: str


class FilePair(NamedTuple):
    """An input image, and the mask or image that is its label."""

    input_path: Path
    target_path: Path


class PairedFile(NamedTuple):
    path: Path
    is_target: bool | None  # None if no name says so
    key: PurePath  # the relative path without the names that tell inputs from targets, and without the suffix


def find_file_pairs(root: Path, settings: DataSettings, layout: PairLayout) -> tuple[list[FilePair], list[FilePair]]:
    """Return the training pairs and the validation pairs under `root`.

    Args:
        root: The dataset's directory.
        settings: The `data` section.
        layout: The names of input and target directories.
    """
    files = classify_files(root, layout)
    if {file.is_target for file in files} != {False, True}:
        raise QpipeError(f"data.root: '{root}' must hold {layout.example}.")
    files_by_split = defaultdict(list)
    for file, split in zip(files, assign_splits([file.key for file in files], settings), strict=True):
        files_by_split[split].append(file)
    split_lists = find_split_lists(root, "Segmentation", files_by_split, settings)

    def pair_split(split: str) -> list[FilePair]:
        split_files = files if split_lists else files_by_split[split]
        inputs = _index_by_key([file for file in split_files if not file.is_target])
        targets = _index_by_key([file for file in split_files if file.is_target])
        if split_lists:
            listed_paths = set(select_listed_images(split_lists[split], inputs.values()))
            inputs = {key: path for key, path in inputs.items() if path in listed_paths}
            targets = {key: path for key, path in targets.items() if key in inputs}
        for paths, counterparts, noun in ((inputs, targets, layout.target_noun), (targets, inputs, "input image")):
            unpaired_paths = [path for key, path in paths.items() if key not in counterparts]
            if unpaired_paths:
                raise QpipeError(
                    f"In the split '{split}', there is no {noun} of the same name for {format_names(unpaired_paths)}."
                )
        return [FilePair(path, targets[key]) for key, path in inputs.items()]

    return resolve_splits(split_lists or files_by_split, settings).read_each(pair_split)


def classify_files(root: Path, layout: PairLayout) -> list[PairedFile]:
    """Return the inputs and targets under `root`, told apart by their directories, or else by their stems."""
    classify_directory = cache(lambda directory: _classify_directory(directory.relative_to(root), layout))
    files = []
    for path in find_images(root):
        is_target, directory = classify_directory(path.parent)
        files.append(PairedFile(path, is_target, directory / path.stem))
    has_input_directory = any(file.is_target is False for file in files)
    has_target_directory = any(file.is_target for file in files)
    if has_input_directory and has_target_directory:
        files = [file for file in files if file.is_target is not None]  # the rest are previews and the like

    # A stem that both sides share is complete, even if it ends like a marker.
    input_keys = {file.key for file in files if not file.is_target}
    shared_keys = {file.key for file in files if file.is_target and file.key in input_keys}
    classified_files = []
    for path, is_target, key in files:
        stem, marker = _split_marker(key.name, layout)
        is_target = bool(is_target) if has_target_directory else marker in layout.target_names
        classified_files.append(PairedFile(path, is_target, key if key in shared_keys else key.parent / stem))
    if not has_target_directory:
        return classified_files
    return _restore_input_stems(classified_files)


def _restore_input_stems(files: list[PairedFile]) -> list[PairedFile]:
    """Undo the removal of a marker from inputs whose targets repeat it, as `1_img_mask.png` does for `1_img.png`."""
    target_keys = {file.key for file in files if file.is_target}
    restored_files = []
    for file in files:
        full_key = file.key.parent / file.path.stem
        restored_files.append(file._replace(key=full_key) if not file.is_target and full_key in target_keys else file)
    return restored_files


def _classify_directory(directory: PurePath, layout: PairLayout) -> tuple[bool | None, PurePath]:
    """Return whether `directory` holds targets, and its path without the name that says so."""
    matches = []
    for index, part in enumerate(directory.parts):
        words = split_words(_SCALE_SUFFIX.sub("", part))
        split_name = "".join(word for word in words if get_split_role(word) or word.isdecimal())
        name = "".join(word for word in words if not get_split_role(word) and not word.isdecimal())
        if name in layout.input_names or name in layout.target_names:
            matches.append((name, PurePath(*directory.parts[:index], split_name, *directory.parts[index + 1 :])))
    if not matches:
        return None, directory
    # The innermost name decides, but `a` and `b` are also common names of subdirectories.
    name, remainder = max(reversed(matches), key=lambda match: len(match[0]) > 1)
    return name in layout.target_names, remainder


def _split_marker(stem: str, layout: PairLayout) -> tuple[str, str | None]:
    """Return `stem` without an ending such as `_mask`, and that ending's name."""
    match = re.fullmatch(r"(.+)[_.-]([A-Za-z]+)", stem)
    if match and (match[2].lower() in layout.input_names or match[2].lower() in layout.target_names):
        return match[1], match[2].lower()
    return _SCALE_SUFFIX.sub("", stem) or stem, None


def _index_by_key(files: list[PairedFile]) -> dict[PurePath, Path]:
    paths_by_key: dict[PurePath, Path] = {}
    for file in files:
        other_path = paths_by_key.setdefault(file.key, file.path)
        if other_path != file.path:
            raise QpipeError(f"'{other_path}' and '{file.path}' belong to the same pair. Remove or rename one.")
    return paths_by_key
