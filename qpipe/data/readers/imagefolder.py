"""A directory of images for each class, and images without labels."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import NamedTuple

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Dataset, Sample, normalize_class_name
from qpipe.data.files import find_images, format_names
from qpipe.data.inspection import Inspector
from qpipe.data.labels import ClassLabel
from qpipe.data.settings import DataSettings
from qpipe.data.splits import ROOT_SPLIT, get_split_role, group_by_split, resolve_splits


class _ClassDirectory(NamedTuple):
    name: str
    path: Path


def read_class_dataset(root: Path, settings: DataSettings, inspector: Inspector) -> Dataset:
    """Return the dataset in SPLIT/CLASS/, CLASS/SPLIT/ or CLASS/ under `root`. Classes are ordered by name."""
    paths = [path for path in find_images(root) if path.parent != root]
    if not paths:
        raise QpipeError(
            f"data.root: '{root}' must hold a directory of images for each class, or train/ and val/ that do. For "
            "images without labels, use data=images."
        )
    paths_by_split = group_by_split(paths, root, settings)
    _merge_class_named_train(paths_by_split, root, settings)
    splits = resolve_splits(paths_by_split, settings)
    notes = []

    def read_split(split: str) -> list[tuple[Path, _ClassDirectory]]:
        split_paths = paths_by_split[split]
        directories = dict.fromkeys(path.parent for path in split_paths)
        classes = {directory: _find_class_directory(directory, root, split) for directory in directories}
        entries = [(path, directory) for path in split_paths if (directory := classes[path.parent])]
        if not entries:
            raise QpipeError(
                f"'{split_paths[0].parent}' looks like a split, but has no class directories. Sort its images into a "
                "directory for each class, or choose other splits with data.train and data.val, or with data.train "
                "and data.val_fraction."
            )
        if len(entries) < len(split_paths):
            notes.append(f"{len(split_paths) - len(entries)} images of '{split}' skipped for having no class")
        return entries

    train_entries, val_entries = splits.read_each(read_split)
    class_names = tuple(dict.fromkeys(directory.name for _, directory in train_entries))
    if len(class_names) < 2:
        raise QpipeError(
            f"data.root: '{root}' gives only the class '{class_names[0]}', on which any model scores 100%. If the "
            f"classes are inside that directory, set data.root={train_entries[0][1].path}."
        )
    if splits.train == ROOT_SPLIT and settings.train is None:
        _refuse_unnamed_splits(paths_by_split[ROOT_SPLIT], root)
    unknown_names = sorted({directory.name for _, directory in val_entries}.difference(class_names))
    if unknown_names:
        raise QpipeError(
            f"The split '{splits.val}' has classes that '{splits.train}' lacks: {format_names(unknown_names)}."
        )
    labels = {name: ClassLabel(index) for index, name in enumerate(class_names)}
    train = [Sample(path, labels[directory.name]) for path, directory in train_entries]
    val = [Sample(path, labels[directory.name]) for path, directory in val_entries]
    return Dataset(class_names, train, val, tuple(notes))


def read_unlabelled_dataset(root: Path, settings: DataSettings, inspector: Inspector) -> Dataset:
    """Return the images at any depth under `root`, without labels."""
    paths_by_split = group_by_split(find_images(root), root, settings)
    if not paths_by_split:
        raise QpipeError(f"data.root: there are no images under '{root}'.")
    splits = resolve_splits(paths_by_split, settings)
    train, val = splits.read_each(lambda split: [Sample(path) for path in paths_by_split[split]])
    return Dataset((), train, val)


def _merge_class_named_train(paths_by_split: dict[str, list[Path]], root: Path, settings: DataSettings) -> None:
    """Move a `train/` that holds images directly, beside `bus/` and `car/`, to the root split: it is a class."""
    if ROOT_SPLIT not in paths_by_split:
        return
    for split, paths in list(paths_by_split.items()):
        is_flat = all(path.parent == root / split for path in paths)
        if is_flat and get_split_role(split) == "train" and split not in (settings.train, settings.val):
            paths_by_split[ROOT_SPLIT] = sorted(paths_by_split[ROOT_SPLIT] + paths_by_split.pop(split))


def _find_class_directory(directory: Path, root: Path, split: str) -> _ClassDirectory | None:
    """Return the class of the images in `directory`, which belongs to `split`, or None if it has none."""
    parts = directory.relative_to(root).parts
    split_parts = PurePath(split).parts
    start = next(index for index in range(len(parts)) if parts[index : index + len(split_parts)] == split_parts)
    end = start + len(split_parts)
    if len(parts) > end + 1 and parts[end] == split:  # an archive that was extracted into a directory of its own name
        end += 1
    if start and (start > 1 or end < len(parts)):
        raise QpipeError(
            f"data.root: the split '{split}' is not directly under '{root}'. "
            f"Set data.root={root.joinpath(*parts[:start])}."
        )
    class_index = 0 if start else end
    if class_index == len(parts):
        return None
    return _ClassDirectory(normalize_class_name(parts[class_index]), root.joinpath(*parts[: class_index + 1]))


def _refuse_unnamed_splits(paths: Iterable[Path], root: Path) -> None:
    """Refuse `a/{cat,dog}` beside `b/{cat,dog}`, where `a` and `b` may be splits with unusual names."""
    subdirectories = defaultdict(set)
    for directory in {path.parent for path in paths}:
        name, *inner_names = directory.relative_to(root).parts
        subdirectories[name].update(inner_names[:1])
    name_counts = Counter(name for names in subdirectories.values() for name in names)
    shared_names = sorted(name for name, count in name_counts.items() if count > 1)
    if len(shared_names) > 1 and all(subdirectories.values()):
        raise QpipeError(
            f"data.root: the directories {format_names(sorted(subdirectories))} of '{root}' each hold "
            f"{format_names(shared_names)}, so they may be splits or classes. If they are splits, set data.train and "
            f"data.val. If they are classes, set data.train={ROOT_SPLIT}"
        )
