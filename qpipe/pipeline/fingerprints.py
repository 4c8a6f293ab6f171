"""Digests of plain data and of files."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from qpipe._utils.cpus import get_cpu_count


def compute_digest(value: Any) -> str:
    """Return a hash of the plain data `value`. A Path counts by its content, not by its location."""
    return hashlib.sha256(json.dumps(value, default=_encode_value).encode()).hexdigest()[:32]


def compute_content_digest(path: Path, pattern: str = "*") -> str:
    """Return a hash of the file `path`, or of the files that match `pattern` below the directory `path`."""
    if path.is_dir():
        files = [file for file in sorted(path.rglob(pattern)) if file.is_file()]
        return compute_digest([(file.relative_to(path).as_posix(), file) for file in files])
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def get_cached_file_digests(paths: Iterable[Path], memo: Path, check: Callable[[Path], None]) -> list[str]:
    """Return the content hash of each file. A file is read again only if its size, inode or times have changed.

    Args:
        paths: The files.
        memo: The JSON file that stores the hashes between runs.
        check: Called on each file before it is read.
    """
    try:
        stored_digests = dict(json.loads(memo.read_bytes()))
    except OSError, ValueError, TypeError:
        stored_digests = {}
    stamped_paths = [(_get_file_stamp(path), path) for path in paths]
    changed_paths = {stamp: path for stamp, path in stamped_paths if stamp not in stored_digests}

    def check_and_hash(path: Path) -> str:
        check(path)
        return compute_content_digest(path)

    digests = dict(stored_digests)
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        digests.update(zip(changed_paths, pool.map(check_and_hash, changed_paths.values()), strict=True))
    current_digests = {stamp: digests[stamp] for stamp, _ in stamped_paths}
    if current_digests != stored_digests:
        memo.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=memo.parent, delete=False) as stream:
            json.dump(current_digests, stream)
        Path(stream.name).replace(memo)
    return [current_digests[stamp] for stamp, _ in stamped_paths]


def _get_file_stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {path}"


def _encode_value(value: Any) -> Any:
    if isinstance(value, Path):
        return compute_content_digest(value) if value.exists() else str(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return repr(value)
