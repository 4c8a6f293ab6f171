"""A run's directory, which an earlier run or the user may already have files in."""

import contextlib
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from qpipe._utils.progress import console
from qpipe.pipeline import summary as summaries

_MANIFEST_FILE = ".qpipe-files"
_LOCK_FILE = ".qpipe-lock"


class RunDirectory:
    """Writes a run's files, and records them in a manifest.

    Only a file that the manifest lists, and that is unchanged since, is ever replaced or removed. Any other file that
    has the name of a new one is renamed to `NAME.bak`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._earlier_files: dict[Path, list[int]] = {}  # the size and modification time of each, by path
        self._current_files: set[Path] = set()
        with contextlib.suppress(OSError):
            for line in (path / _MANIFEST_FILE).read_bytes().splitlines():
                with contextlib.suppress(ValueError, TypeError):  # a killed run may leave half a line
                    relative_path, state = json.loads(line)
                    if ".." not in Path(relative_path).parts and not Path(relative_path).is_absolute():
                        self._earlier_files[path / relative_path] = state

    def protect_inputs(self, setting_values: Iterable[str]) -> None:
        """Treat the files that `setting_values` name as the user's, even if an earlier run wrote them."""
        input_paths = {Path(value).resolve() for value in setting_values if Path(value).exists()}
        input_paths = {path for path in input_paths if self.path.resolve() in path.parents}
        for path in list(self._earlier_files):
            if input_paths.intersection([path.resolve(), *path.resolve().parents]):
                del self._earlier_files[path]

    def remove_verdict(self) -> None:
        """Remove an earlier run's summary and report, so that neither can outlast the files that it describes."""
        summary_path = self.path / summaries.SUMMARY_FILE
        if summaries.is_summary_file(summary_path):
            summary_path.unlink()
        self._vacate_path(summary_path)
        self._vacate_path(self.path / summaries.REPORT_FILE)

    @contextmanager
    def create_file(self, *parts: str) -> Iterator[Path]:
        """Yield the path at which the block is to write a file, given relative to the directory."""
        path = self.path.joinpath(*parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._vacate_path(path)
        try:
            yield path
        finally:
            if path.is_file():
                self._current_files.add(path)
                self._append_to_manifest(path)

    def copy_tree(self, source: Path, *parts: str) -> Path:
        """Copy the file or directory `source` to the relative path `parts`, and return its new path."""
        if source.is_dir():
            self.path.joinpath(*parts).mkdir(parents=True, exist_ok=True)
            for child in source.iterdir():
                self.copy_tree(child, *parts, child.name)
        else:
            with self.create_file(*parts) as path:
                shutil.copyfile(source, path)
        return self.path.joinpath(*parts)

    def remove_stale_files(self) -> None:
        """Remove the files of earlier runs that this run has not written again."""
        for path in self._earlier_files.keys() - self._current_files:
            if self._is_unchanged_output(path):
                path.unlink()
                with contextlib.suppress(OSError):  # stops at the first directory that is not empty
                    for parent in path.relative_to(self.path).parents[:-1]:
                        (self.path / parent).rmdir()
        (self.path / _MANIFEST_FILE).unlink(missing_ok=True)
        for path in sorted(filter(Path.is_file, self._current_files)):
            self._append_to_manifest(path)

    def _vacate_path(self, path: Path) -> None:
        if path in self._current_files or self._is_unchanged_output(path):
            path.unlink(missing_ok=True)
        elif path.is_file() or path.is_symlink():
            backup_paths = (path.with_name(f"{path.name}.bak{index or ''}") for index in count())
            path.rename(next(backup for backup in backup_paths if not backup.exists(follow_symlinks=False)))

    def _is_unchanged_output(self, path: Path) -> bool:
        return path.is_file() and not path.is_symlink() and self._earlier_files.get(path) == _get_file_state(path)

    def _append_to_manifest(self, path: Path) -> None:
        with (self.path / _MANIFEST_FILE).open("a") as manifest:
            manifest.write(json.dumps([path.relative_to(self.path).as_posix(), _get_file_state(path)]) + "\n")


@contextmanager
def open_run_directory(path: Path) -> Iterator[RunDirectory]:
    """Create and lock the directory `path` for the block, and remove an earlier run's verdict from it."""
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / _LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        console.print(f"Waiting for another run that is writing to {path}")
        lock.acquire()
    try:
        run_directory = RunDirectory(path)
        run_directory.remove_verdict()
        yield run_directory
    finally:
        lock.release()


def _get_file_state(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
