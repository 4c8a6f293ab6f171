"""The content-addressed cache. An entry is published by one rename under a lock, so it is complete or absent."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path

from filelock import FileLock, Timeout

from qpipe._utils import timing_lock
from qpipe._utils.errors import QpipeError
from qpipe._utils.progress import console
from qpipe.pipeline.fingerprints import compute_digest
from qpipe.pipeline.result import Point, Result

RECORD_FILE = "record.json"
_FILES_DIRECTORY = "files"


class Entry:
    """The cache's directories for one key. Only the holder of the key's lock may write to them.

    Attributes:
        staging_directory: Holds the files of a node while it runs.
        progress_directory: Holds what a killed or failed node resumes from.
        unfinished_marker: A file that proves to trimming that qpipe made those two directories.
        digest: The hash of the result, after `read` has found one or `publish` has stored one.
    """

    def __init__(self, cache_directory: Path, key: str) -> None:
        self._directory = cache_directory / key
        self.staging_directory = cache_directory / f"{key}.partial"
        self.progress_directory = cache_directory / f"{key}.progress"
        self.unfinished_marker = cache_directory / "locks" / f"{key}.unfinished"
        self.digest = ""

    def read(self) -> tuple[Result, list[Point]] | None:
        """Return the stored result and curves, or None if there are none or they are corrupt."""
        files_directory = self._directory / _FILES_DIRECTORY
        try:
            record = json.loads((self._directory / RECORD_FILE).read_bytes())
            digest = record.pop("digest")
            if digest != compute_digest([record, files_directory]):
                return None
            os.utime(self._directory)  # trimming removes the least recently used first
        except OSError, ValueError, LookupError, AttributeError, TypeError:
            return None
        self.digest = digest
        files = {name: files_directory / path for name, path in record["files"].items()}
        curves = [Point(*point) for point in record["curves"]]
        return Result(record["metrics"], files, record["failure"]), curves

    def create_output_directory(self) -> Path:
        """Create and return an empty output directory."""
        self.unfinished_marker.touch()
        shutil.rmtree(self.staging_directory, ignore_errors=True)  # left by a process that was killed
        output_directory = self.staging_directory / _FILES_DIRECTORY
        output_directory.mkdir(parents=True)
        return output_directory

    def publish(self, stage: str, result: Result, curves: Sequence[Point]) -> Result:
        """Store the output directory, and return `result` with the final paths of its files.

        Args:
            stage: The name under which `qpipe cache` lists the entry.
            result: A result whose files are in the directory that `create_output_directory` returned.
            curves: The points that the node has logged.
        """
        output_directory = self.staging_directory / _FILES_DIRECTORY
        relative_paths = get_relative_paths(result, output_directory)
        record = {
            "stage": stage,
            "metrics": result.metrics,
            "failure": result.failure,
            "files": {name: path.as_posix() for name, path in relative_paths.items()},
            "curves": [astuple(point) for point in curves],
        }
        self.digest = compute_digest([record, output_directory])
        (self.staging_directory / RECORD_FILE).write_text(json.dumps({**record, "digest": self.digest}))
        shutil.rmtree(self._directory, ignore_errors=True)
        self.staging_directory.rename(self._directory)
        shutil.rmtree(self.progress_directory, ignore_errors=True)
        files = {name: self._directory / _FILES_DIRECTORY / path for name, path in relative_paths.items()}
        return Result(result.metrics, files, result.failure)

    def release_marker(self) -> None:
        """Remove `unfinished_marker` once neither unfinished directory exists."""
        if not self.staging_directory.exists() and not self.progress_directory.exists():
            self.unfinished_marker.unlink(missing_ok=True)


def get_entry_lock(cache_directory: Path, key: str) -> FileLock:
    """Return the lock that guards the entry `key`."""
    return FileLock(cache_directory / "locks" / key)


@contextmanager
def open_entry(cache_directory: Path, key: str) -> Iterator[Entry]:
    """Lock the entry `key` for the block. Another process waits, and then reads the result or computes it."""
    lock = get_entry_lock(cache_directory, key)
    entry = Entry(cache_directory, key)
    with timing_lock.release_busy_lock():
        try:
            lock.acquire(timeout=1)
        except Timeout:
            console.print("  waiting for another run that is computing the same result")
            lock.acquire()
    try:
        yield entry
    finally:
        shutil.rmtree(entry.staging_directory, ignore_errors=True)
        entry.release_marker()
        lock.release()


def get_relative_paths(result: Result, output_directory: Path) -> dict[str, Path]:
    """Return the paths of the result's files relative to `output_directory`, or raise if one is not inside it."""
    relative_paths = {}
    for name, path in result.files.items():
        normalized_path = Path(os.path.normpath(path))
        if not (normalized_path.exists() and normalized_path.is_relative_to(os.path.normpath(output_directory))):
            raise QpipeError(f"The stage's file '{name}' must exist inside context.folder; it is '{path}'.")
        relative_paths[name] = normalized_path.relative_to(os.path.normpath(output_directory))
    return relative_paths
