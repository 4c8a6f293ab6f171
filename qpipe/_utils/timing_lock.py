"""Keeps the runs that share a machine from disturbing each other's timings.

Each run holds its own busy lock while it computes. To take a timing, a run acquires the shared timing lock and then
waits for every other busy lock. The other runs release theirs at their next batch, and wait for the timing lock.
"""

import contextlib
import os
import platform
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

_POLL_INTERVAL_SECONDS = 0.05  # the delay before a timing starts, against lock calls in every batch
_PAUSE_TIMEOUT_SECONDS = 120  # another run may be suspended, or in user code that never polls


class _ProcessLocks:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.process_id = os.getpid()
        self.last_poll_time = 0.0
        self.timing_lock = FileLock(directory / "timing", thread_local=False)
        self.busy_lock = FileLock(directory / f"{self.process_id}.busy", thread_local=False)

    def acquire_busy_lock(self) -> None:
        """Wait until no timing is in progress, then mark this process as busy."""
        with self.timing_lock:
            self.busy_lock.acquire()


_registered_locks: list[_ProcessLocks] = []


def _get_busy_locks() -> _ProcessLocks | None:
    """Return this process's locks while it is busy: not in a forked child, and not while it waits or times."""
    if not _registered_locks:
        return None
    locks = _registered_locks[-1]
    return locks if locks.process_id == os.getpid() and locks.busy_lock.is_locked else None


@contextlib.contextmanager
def register_process(lock_directory: Path) -> Iterator[None]:
    """Within the block, coordinate timings with the other processes on this machine that use `lock_directory`."""
    if _get_busy_locks():
        yield
        return
    locks = _ProcessLocks(lock_directory / f"on-{platform.node()}")
    _registered_locks.append(locks)
    try:
        locks.acquire_busy_lock()
        yield
    finally:
        _registered_locks.remove(locks)
        locks.busy_lock.release(force=True)
        Path(locks.busy_lock.lock_file).unlink(missing_ok=True)


def yield_to_timing() -> None:
    """Wait while another run takes a timing."""
    locks = _get_busy_locks()
    if locks is None or time.monotonic() - locks.last_poll_time <= _POLL_INTERVAL_SECONDS:
        return
    try:
        locks.timing_lock.acquire(blocking=False)
        locks.timing_lock.release()
    except Timeout:
        locks.busy_lock.release()
        locks.acquire_busy_lock()
    locks.last_poll_time = time.monotonic()


@contextlib.contextmanager
def release_busy_lock() -> Iterator[None]:
    """Let other runs take timings while this one waits in the block."""
    locks = _get_busy_locks()
    if locks:
        locks.busy_lock.release()
    yield
    if locks:
        locks.acquire_busy_lock()


@contextlib.contextmanager
def acquire_timing_lock() -> Iterator[None]:
    """Pause the other runs on this machine for the block, which takes a timing."""
    locks = _get_busy_locks()
    if locks is None:
        yield
        return
    locks.busy_lock.release()
    with locks.timing_lock:
        try:
            for path in locks.directory.glob("*.busy"):
                _wait_for_pause(path)
            yield
        finally:
            locks.busy_lock.acquire()


def _wait_for_pause(busy_lock_path: Path) -> None:
    try:
        with FileLock(busy_lock_path, _PAUSE_TIMEOUT_SECONDS):
            return
    except Timeout:
        message = f"Process {busy_lock_path.stem} did not pause in {_PAUSE_TIMEOUT_SECONDS} s, and may slow a timing."
        warnings.warn(message, stacklevel=4)
