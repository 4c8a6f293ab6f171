"""Resolves the paths in a YOLO dataset's YAML file."""

import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from qpipe._utils.errors import QpipeError
from qpipe.data.files import find_images, format_names, read_lines


def resolve_base_directory(yaml_path: Path, written_base: str, first_entry: str) -> Path:
    """Return the directory that the splits' paths are relative to.

    ultralytics resolves a relative `path` against the working directory, and then against its `datasets_dir` setting.
    Other tools resolve it against the YAML file. Every reading that finds data must find the same data.

    Args:
        yaml_path: The dataset's YAML file.
        written_base: Its `path` entry, or an empty string.
        first_entry: A path of its training split, by which a directory is recognized as holding the data.
    """
    yaml_directory = yaml_path.parent
    if not written_base:
        return yaml_directory
    base = _parse_path(written_base)

    def has_data(directory: Path) -> bool:
        return directory.is_dir() and any(path.exists() for path in _list_readings(first_entry, directory))

    if _is_absolute(written_base):
        return base if has_data(base) else yaml_directory
    # A dataset that was moved keeps a `path` that names nothing, and lies beside its file.
    local_directories = [yaml_directory / base, yaml_directory]
    datasets_directory = _read_ultralytics_datasets_directory()
    ultralytics_directories = [Path.cwd() / base, *([datasets_directory / base] if datasets_directory else [])]
    readings = [
        next(filter(has_data, directories), None) for directories in (local_directories, ultralytics_directories)
    ]
    if _is_absolute(first_entry):
        return readings[0] or yaml_directory
    return _select_only_path(filter(None, readings), yaml_path, f"path: {written_base}") or yaml_directory


def list_entry_images(entry: str, base_directory: Path, yaml_path: Path) -> list[Path]:
    """Return the images of one path of a split: a directory, or a text file that lists images.

    Args:
        entry: The path as it is written.
        base_directory: The result of `resolve_base_directory`.
        yaml_path: The dataset's YAML file.
    """
    existing_paths = filter(Path.exists, _list_readings(entry, base_directory))
    source = _select_only_path(existing_paths, yaml_path, entry) or _find_foreign_path(entry, yaml_path.parent)
    if source is None:
        raise QpipeError(f"'{yaml_path}' names '{entry}', which is not in '{base_directory}'.")
    if source.is_dir():
        return find_images(source)
    image_paths = []
    for line_number, line in enumerate(map(str.strip, read_lines(source)), 1):
        if not line:
            continue
        readings = (directory / _parse_path(line) for directory in (source.parent, base_directory, yaml_path.parent))
        path = next(filter(Path.is_file, readings), None) or _find_foreign_path(line, yaml_path.parent)
        if path is None:
            raise QpipeError(f"'{source}', line {line_number}: there is no image '{line}'.")
        image_paths.append(path)
    return image_paths


def find_label_file(image_path: Path) -> Path:
    """Return the label file of `image_path`, in `labels/` or beside the image. For a background it may not exist."""
    parts = image_path.parts
    candidates = [image_path]
    image_directory_indices = [index for index, part in enumerate(parts[:-1]) if part.lower() == "images"]
    if image_directory_indices:
        index = image_directory_indices[-1]
        candidates[:0] = [Path(*parts[:index], name, *parts[index + 1 :]) for name in ("labels", "Labels")]
    label_paths = [path.with_suffix(suffix) for path in candidates for suffix in (".txt", ".TXT")]
    return next(filter(Path.is_file, label_paths), label_paths[0])


def _parse_path(written_path: str) -> Path:
    return Path(os.path.expanduser(written_path.replace("\\", "/")))  # noqa: PTH111  (keeps an unknown ~user as it is)


def _is_absolute(written_path: str) -> bool:
    return _parse_path(written_path).is_absolute() or PureWindowsPath(written_path).is_absolute()


def _list_readings(entry: str, directory: Path) -> list[Path]:
    """Return what `entry` may name. Roboflow writes `../train/images` for a directory beside the file."""
    path = _parse_path(entry)
    return [directory / path, directory.joinpath(*path.parts[1:])] if path.parts[:1] == ("..",) else [directory / path]


def _select_only_path(paths: Iterable[Path], yaml_path: Path, written_text: str) -> Path | None:
    paths_by_target: dict[Path, Path] = {}
    for path in paths:
        paths_by_target.setdefault(path.resolve(), path)
    if len(paths_by_target) > 1:
        raise QpipeError(
            f"'{yaml_path}': '{written_text}' may mean any of {format_names(list(paths_by_target))}, and all hold "
            "data. Write it as an absolute path."
        )
    return next(iter(paths_by_target.values()), None)


def _find_foreign_path(written_path: str, directory: Path) -> Path | None:
    """Return the longest ending of another machine's absolute path that exists under `directory`."""
    if not _is_absolute(written_path):
        return None
    parts = _parse_path(written_path).parts
    candidates = [directory.joinpath(*parts[start:]) for start in range(1, len(parts))]
    if (directory / "images" / "train").exists():  # a bare `images` would then hold every split
        candidates = [path for path in candidates if path != directory / "images"]
    return next(filter(Path.exists, candidates), None)


def _read_ultralytics_datasets_directory() -> Path | None:
    """Return `datasets_dir` from the user's ultralytics settings, without importing ultralytics."""
    default_parent = {"darwin": "Library/Application Support", "win32": "AppData/Roaming"}.get(sys.platform, ".config")
    parents = [os.environ.get("YOLO_CONFIG_DIR"), os.environ.get("XDG_CONFIG_HOME"), f"~/{default_parent}"]
    for parent in filter(None, parents):
        for name in ("Ultralytics/settings.json", "settings.json"):
            with suppress(OSError, ValueError, LookupError, TypeError):
                return Path(json.loads((_parse_path(parent) / name).read_bytes())["datasets_dir"])
    return None
