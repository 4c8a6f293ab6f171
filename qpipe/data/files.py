"""Lists and reads the files of a dataset."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path, PurePath

from qpipe._utils.errors import QpipeError

# HEIF and JPEG XL need a Pillow plug-in. They are listed so that such files are reported, not skipped.
IMAGE_SUFFIXES = frozenset(
    {
        *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".jxl", ".mpo"),
        *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
    }
)
_HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir")  # left by file managers, archivers and NAS indexers
_MAX_LISTED_COUNT = 10


class FileIndex:
    """Finds files by name in constant time, also if many directories reuse the same names.

    Args:
        paths: The files.
        get_name: Returns the name under which a file is found, such as its stem.
    """

    def __init__(self, paths: Iterable[Path], get_name: Callable[[Path], str]) -> None:
        self._paths: dict[tuple[str | None, str], list[Path]] = defaultdict(list)
        for path in paths:
            for directory_name in (path.parent.name, None):
                self._paths[directory_name, get_name(path)].append(path)

    def find_paths(self, name: str, directory_name: str) -> list[Path]:
        """Return the files called `name` in directories called `directory_name`, or else in any directory."""
        return self._paths.get((directory_name, name)) or self._paths.get((None, name), [])


def list_directory(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, without hidden ones."""
    return [directory / entry.name for entry in _scan_directory(directory)]


def find_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the sorted, visible files at any depth under `directory`. Directory links are followed.

    Args:
        directory: The directory to search.
        suffixes: The accepted file suffixes, in lower case and with their dot.
    """
    return list(_walk_directory(directory, suffixes, frozenset()))


def find_images(directory: Path) -> list[Path]:
    """Return the sorted, visible image files at any depth under `directory`."""
    return find_files(directory, IMAGE_SUFFIXES)


def read_bytes(path: Path, max_megabytes: int) -> bytes:
    """Return the content of the annotation file `path`, which may have up to `max_megabytes`."""
    try:
        megabytes = path.stat().st_size / 1e6
        if megabytes > max_megabytes:
            raise QpipeError(
                f"'{path}' has {megabytes:,.0f} MB, and the limit for such a file is {max_megabytes:,} MB."
            )
        return path.read_bytes()
    except OSError as error:
        raise QpipeError(f"Cannot read '{path}': {error.strerror}.") from None


def read_lines(path: Path, max_megabytes: int = 200) -> list[str]:
    """Return the lines of the UTF-8 file `path`, which may have up to `max_megabytes`."""
    try:
        return read_bytes(path, max_megabytes).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise QpipeError(f"'{path}' is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


def count_common_ending(first_path: PurePath, second_path: PurePath) -> int:
    """Return the number of trailing components that two paths share."""
    part_pairs = zip(reversed(first_path.parts), reversed(second_path.parts), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], part_pairs))


def format_names(names: Sequence[object]) -> str:
    """Return the first few of `names`, quoted, for an error message."""
    text = ", ".join(f"'{name}'" for name in names[:_MAX_LISTED_COUNT])
    omitted_count = len(names) - _MAX_LISTED_COUNT
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text or "none"


def _scan_directory(directory: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            visible_entries = [entry for entry in entries if not entry.name.startswith(_HIDDEN_PREFIXES)]
    except OSError as error:
        raise QpipeError(f"Cannot list the directory '{directory}': {error.strerror}.") from None
    return sorted(visible_entries, key=lambda entry: entry.name)


def _walk_directory(directory: Path, suffixes: Collection[str], ancestors: frozenset[Path]) -> Iterator[Path]:
    real_directory = directory.resolve()
    if any(ancestor.is_relative_to(real_directory) for ancestor in ancestors):  # a link that forms a cycle
        return
    for entry in _scan_directory(directory):
        path = directory / entry.name
        if entry.is_dir():
            yield from _walk_directory(path, suffixes, ancestors | {real_directory})
        elif path.suffix.lower() in suffixes:
            yield path
        elif entry.is_symlink() and not path.suffix and not path.exists():
            raise QpipeError(f"'{path}' links to '{path.readlink()}', which does not exist. Restore or remove it.")
