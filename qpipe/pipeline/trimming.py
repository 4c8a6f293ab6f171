"""Lists the cache and keeps it under its size limit. Run directories and MLflow hold copies, so no run needs it."""

import contextlib
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from qpipe.pipeline.cache import RECORD_FILE, Entry, get_entry_lock

_ENTRY_NAME = re.compile(r"(?P<key>[0-9a-f]{32})(?P<suffix>\.partial|\.progress)?")
_RECORD_KEYS = {"stage", "metrics", "failure", "files", "curves", "digest"}


@dataclass(frozen=True)
class EntryInfo:
    """One directory of the cache."""

    directory: Path
    key: str
    stage: str
    size_bytes: int
    last_use_time: float


def list_entries(cache_directory: Path) -> list[EntryInfo]:
    """Return the directories that qpipe provably made in `cache_directory`, the least recently used first."""
    entries = []
    for directory in cache_directory.glob("*"):
        match = _ENTRY_NAME.fullmatch(directory.name)
        if not match or directory.is_symlink():
            continue
        if match["suffix"]:
            stage = "(unfinished)" if Entry(cache_directory, match["key"]).unfinished_marker.exists() else None
        else:
            stage = _read_stage_name(directory)
        if stage is None:
            continue
        with contextlib.suppress(OSError):  # another run has just published or removed it
            size_bytes = sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
            entries.append(EntryInfo(directory, match["key"], stage, size_bytes, directory.stat().st_mtime))
    return sorted(entries, key=lambda entry: entry.last_use_time)


def trim_cache(cache_directory: Path, max_gigabytes: float | None) -> int:
    """Remove entries that no run is using until the rest fit in `max_gigabytes`, and return the bytes freed."""
    if max_gigabytes is None:
        return 0
    entries = list_entries(cache_directory)
    excess_bytes = sum(entry.size_bytes for entry in entries) - max_gigabytes * 1e9
    freed_bytes = 0
    for entry in entries:
        if freed_bytes >= excess_bytes:
            break
        with contextlib.suppress(Timeout), get_entry_lock(cache_directory, entry.key).acquire(blocking=False):
            shutil.rmtree(entry.directory, ignore_errors=True)
            Entry(cache_directory, entry.key).release_marker()
            freed_bytes += entry.size_bytes
    return freed_bytes


def _read_stage_name(directory: Path) -> str | None:
    """Return the stage of a published entry, or None if `directory` does not hold a record of qpipe's."""
    try:
        record = json.loads((directory / RECORD_FILE).read_bytes())
    except OSError, ValueError:
        return None
    return str(record["stage"]) if isinstance(record, dict) and record.keys() == _RECORD_KEYS else None
