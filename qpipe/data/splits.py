"""Decides which part of a dataset is for training and which for validation. Every reader uses this module."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from qpipe._utils.errors import QpipeError
from qpipe.data.files import FileIndex, find_images, format_names, list_directory, read_lines
from qpipe.data.settings import DataSettings

ROOT_SPLIT = "."  # the samples that are in no named split

_ROLE_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "validate", "minival", "dev", "eval", "evaluation", "holdout"),
    "test": ("test", "testing"),
    "trainval": ("trainval",),
}
_ROLES_BY_WORD = {
    word + ending: role
    for role, words in _ROLE_WORDS.items()
    for word in words
    for ending in ("", "set", "data", "images")
}
_GENERIC_WORDS = frozenset(
    {
        *("set", "data", "dataset", "split", "list", "dir", "image", "images", "img", "imgs", "instances"),
        *("annotation", "annotations", "label", "labels", "coco"),
    }
)
# Among several splits of one role, the first of these names is used.
_PREFERRED_NAMES = (
    *("train", "training", "train2017", "train2014"),
    *("val", "valid", "validation", "val2017", "val2014"),
    "test",
)
_LIST_SUFFIXES = (".txt", ".csv", ".json", ".lst")
_MAX_SEARCH_DEPTH = 5  # reaches VOCdevkit/VOC2012/ImageSets/Main/val.txt


class Splits(NamedTuple):
    """The names of the two splits to read. Without `val`, validation samples are held out from `train`."""

    train: str
    val: str | None

    def read_each[Item](self, read_split: Callable[[str], list[Item]]) -> tuple[list[Item], list[Item]]:
        """Return what `read_split` gives for the training and the validation split. An empty split is refused."""

        def read_items(split: str) -> list[Item]:
            items = read_split(split)
            if not items:
                raise QpipeError(f"The split '{split}' has no images.")
            return items

        return read_items(self.train), read_items(self.val) if self.val else []


def split_words(name: str) -> list[str]:
    """Return the lower-case words and numbers of `name`: `TrainSet_2` has `train`, `set` and `2`."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+", name)]


def get_split_role(name: str) -> str | None:
    """Return `train`, `val`, `test` or `trainval` if the words of `name` state that role."""
    roles = {_ROLES_BY_WORD[word] for word in split_words(name) if word in _ROLES_BY_WORD}
    if roles == {"train", "val"}:
        return "trainval"
    if roles == {"test", "val"}:  # test-dev
        return "test"
    return roles.pop() if len(roles) == 1 else None


def filter_split_names(names: Iterable[str]) -> set[str]:
    """Return those of `names` that denote a split, unlike `test_tube` or `bullet_train`.

    A name with a word of its own, such as `seg_train`, needs a counterpart with another role, such as `seg_test`.
    """
    names_by_qualifier = defaultdict(set)
    for name in set(names):
        if get_split_role(name):
            words = (word for word in split_words(name) if word not in _ROLES_BY_WORD and not word.isdecimal())
            qualifier = tuple(word for word in words if word not in _GENERIC_WORDS)
            names_by_qualifier[qualifier].add(name)
    split_names = set()
    for qualifier, related_names in names_by_qualifier.items():
        if not qualifier or len(set(map(get_split_role, related_names))) > 1:
            split_names |= related_names
    return split_names


def assign_splits(relative_paths: Sequence[PurePath], settings: DataSettings) -> list[str]:
    """Return the split of each file: its outermost directory that denotes one, or else ROOT_SPLIT.

    Args:
        relative_paths: The files, relative to `data.root`.
        settings: Its `train` and `val` may name directories with any name, or paths to them.
    """
    directories = {path.parent for path in relative_paths}
    split_names = filter_split_names(part for directory in directories for part in directory.parts)
    selected_names = [name for name in (settings.val, settings.train) if name]

    def find_split(directory: PurePath) -> str:
        for name in selected_names:
            if name == ROOT_SPLIT or f"/{name}/" in f"/{directory.as_posix()}/":
                return name
        return next((part for part in directory.parts if part in split_names), ROOT_SPLIT)

    splits_by_directory = {directory: find_split(directory) for directory in directories}
    return [splits_by_directory[path.parent] for path in relative_paths]


def group_by_split(paths: Sequence[Path], root: Path, settings: DataSettings) -> dict[str, list[Path]]:
    """Return `paths`, which are under `root`, by the split that `assign_splits` gives each."""
    paths_by_split = defaultdict(list)
    for path, split in zip(paths, assign_splits([path.relative_to(root) for path in paths], settings), strict=True):
        paths_by_split[split].append(path)
    return dict(paths_by_split)


def resolve_splits(names: Collection[str], settings: DataSettings) -> Splits:
    """Choose the training and the validation split.

    Args:
        names: Every split that the reader found. Not empty.
        settings: Its `train` and `val` take precedence over the usual names.

    Raises:
        QpipeError: If the choice is ambiguous, ignores a setting, or needs a holdout while a split is unused.
    """
    listing = f"The splits of {settings.describe_source()} are {format_names(sorted(names))}"
    listing += (
        f" ('{ROOT_SPLIT}' is what lies in no named split; as data.train, all but data.val)."
        if ROOT_SPLIT in names
        else "."
    )
    for setting, name in (("train", settings.train), ("val", settings.val)):
        if name is not None and name not in names:
            raise QpipeError(f"data.{setting}: there is no split '{name}'. {listing}")
    if settings.train is not None and settings.train == settings.val:
        raise QpipeError(f"data.train and data.val are both '{settings.train}'. Validation needs other samples.")

    train = settings.train or _choose_training_split([name for name in names if name != settings.val])
    if train is None:
        raise QpipeError(f"Cannot tell which split to train on. {listing} Set data.train.")
    if settings.requests_holdout:
        return Splits(train, None)

    unused_names = [name for name in names if name != train]
    roles = ("test",) if get_split_role(train) == "trainval" else ("val", "test")
    val = settings.val or _choose_by_role(unused_names, roles, "val")
    holdout_advice = f"To hold out training samples instead, set both data.train={train} and data.val_fraction."
    if val is None and unused_names:
        raise QpipeError(f"Cannot tell which split to validate on. {listing} Set data.val. {holdout_advice}")
    if val is not None and settings.val_fraction is not None:
        raise QpipeError(f"data.val_fraction has no effect, since the split '{val}' validates. {holdout_advice}")
    is_whole_root_selected = settings.train == ROOT_SPLIT
    if val is None and settings.root_directory and not is_whole_root_selected:
        unread_paths = _find_unread_splits(settings.root_directory, train)
        if unread_paths:
            raise QpipeError(
                f"data={settings.format} found one split, but {format_names(unread_paths)} looks like another. "
                f"Give it the layout of the first, or name it in the dataset's description. {holdout_advice}"
            )
    return Splits(train, val)


def find_split_lists(
    root: Path, task_directory: str, directory_splits: Collection[str], settings: DataSettings
) -> dict[str, Path]:
    """Return the text files that list each split's images, by split. Empty if directories give the splits.

    Args:
        root: The dataset's directory.
        task_directory: The subdirectory of `ImageSets` that holds this task's lists in VOC's layout.
        directory_splits: The splits that the images' directories give.
        settings: Its `train` and `val` may name lists with any name.
    """
    selected_names = {name for name in (settings.train, settings.val) if name}
    has_split_directories = len(directory_splits) > 1 or settings.train in directory_splits
    if has_split_directories and selected_names.issubset(directory_splits):
        return {}
    directories = (root / "ImageSets" / task_directory, root / "ImageSets", root / "splits", root)
    for directory in filter(Path.is_dir, directories):
        paths = {path.stem: path for path in list_directory(directory) if path.suffix.lower() == ".txt"}
        if directory == root:
            names = filter_split_names(paths)
        else:  # VOC's `cat_train.txt`, beside `train.txt`, says which of its images show a cat
            names = {name for name in paths if "_" not in name or name.rpartition("_")[2] not in paths}
        split_lists = {name: path for name, path in paths.items() if name in names or name in selected_names}
        if split_lists:
            return split_lists
    return {}


def select_listed_images(list_path: Path, image_paths: Iterable[Path]) -> list[Path]:
    """Return the image for each line of `list_path`. A line holds the end of a path, with or without its suffix."""
    index = FileIndex(image_paths, lambda path: path.stem)
    selected_paths = []
    for line_number, line in enumerate(read_lines(list_path), 1):
        entry = PurePath(line.strip().replace("\\", "/"))
        if not entry.name:
            continue
        candidates = index.find_paths(entry.name, entry.parent.name) or index.find_paths(entry.stem, entry.parent.name)
        if len(candidates) != 1:
            raise QpipeError(
                f"'{list_path}', line {line_number}: '{entry}' must name one image; found {format_names(candidates)}."
            )
        selected_paths.append(candidates[0])
    return selected_paths


def _find_unread_splits(root: Path, train: str) -> list[Path]:
    """Return the directories of images and the lists under `root` that are named like other splits than `train`."""
    train_role = get_split_role(train)
    roles = {"train", "val", "test"} - {train_role} if train_role in ("val", "test") else {"val", "test"}
    names_by_path = dict(_iterate_possible_splits(root, train, depth=1))
    split_names = {name for name in filter_split_names(names_by_path.values()) if get_split_role(name) in roles}
    return [
        path for path, name in names_by_path.items() if name in split_names and (path.is_file() or find_images(path))
    ]


def _iterate_possible_splits(directory: Path, train: str, depth: int) -> Iterator[tuple[Path, str]]:
    """Yield each directory and list file outside the training split `train`, with its name."""
    for path in list_directory(directory):
        if path.suffix.lower() in _LIST_SUFFIXES:
            # The label file of `test_01.jpg` is not a list. A list's number is a year, or is absent.
            if not re.search(r"\d", re.sub(r"(19|20)\d\d$", "", path.stem)):
                yield path, path.stem
        elif path.name != train and path.is_dir():
            yield path, path.name
            if depth < _MAX_SEARCH_DEPTH:
                yield from _iterate_possible_splits(path, train, depth + 1)


def _choose_training_split(names: Sequence[str]) -> str | None:
    if len(names) == 1:
        return names[0]
    name = _choose_by_role(names, ("train", "trainval"), "train")
    names_without_role = [name for name in names if get_split_role(name) is None]
    if name is None and len(names_without_role) == 1:
        return names_without_role[0]
    return name


def _choose_by_role(names: Sequence[str], roles: Sequence[str], setting: str) -> str | None:
    """Return the split that has the first of `roles` that occurs among `names`."""
    for role in roles:
        candidates = sorted(name for name in names if get_split_role(name) == role)
        for preferred_name in _PREFERRED_NAMES:
            candidates = [name for name in candidates if name.lower() == preferred_name] or candidates
        if len(candidates) > 1:
            raise QpipeError(f"The splits {format_names(candidates)} have the same role. Set data.{setting} to one.")
        if candidates:
            return candidates[0]
    return None
