"""The files through which the processes of a sweep communicate. They may run on different machines."""

import contextlib
import json
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from qpipe._utils.errors import QpipeError
from qpipe.pipeline import summary as summaries
from qpipe.tasks.task import Metric

RECORD_FILE = "sweep.json"
FORMAT_VERSION = 2

# A trial needs this long to finish its current operator and close its MLflow run. Schedulers send SIGKILL after 30 s.
_STOP_TIMEOUT_SECONDS = 20


class SweepRecord(BaseModel):
    """The content of sweep.json. The defaults describe a sweep of release 0.2.0, which is format version 1."""

    format_version: int = 1
    started: float  # seconds since the epoch
    overrides: list[str]  # without secrets
    objective: list[str]
    directions: list[str]
    status: Literal["running", "completed", "interrupted", "aborted"] = "completed"
    error: str | None = None  # why the sweep was aborted
    constant_keys: list[str] = []  # the keys of the overrides that all trials share
    trial_count: int | None = None  # as planned, if the sweeper tells
    max_job_count: int | None = None  # the most trials that run at once; None leaves it to the launcher
    metrics: dict[str, Metric] = {}  # stored, since `qpipe log` imports no plug-in module
    latencies_ms: dict[str, float] = {}  # by trial number, from timing the trials' files together
    timing_converged: bool = True


@dataclass(frozen=True)
class TrialEntry:
    """A trial that has been started."""

    directory: Path
    name: str
    lock_path: Path  # locked by the trial's process for as long as the trial runs

    def is_running(self, timeout_seconds: float = 0) -> bool:
        """Return whether the trial still runs after waiting up to `timeout_seconds` for its end."""
        if not self.lock_path.exists():
            return False
        with contextlib.suppress(Timeout), FileLock(self.lock_path, timeout_seconds):
            return False
        return True


@dataclass(frozen=True)
class SweepDirectory:
    """The output directory of a sweep."""

    path: Path

    @property
    def stop_path(self) -> Path:
        """The file whose existence tells every trial to stop."""
        return self._entry_directory / "stop"

    @property
    def _entry_directory(self) -> Path:
        return self.path / ".trials"

    def initialize(self, record: SweepRecord) -> None:
        """Create the directory for a new sweep. The trials of an earlier sweep in it are no longer listed."""
        shutil.rmtree(self._entry_directory, ignore_errors=True)
        self._entry_directory.mkdir(parents=True, exist_ok=True)
        _write_atomically(self.path / RECORD_FILE, record.model_dump_json(indent=2))

    def read_record(self) -> SweepRecord:
        """Return the content of sweep.json."""
        try:
            return SweepRecord.model_validate_json((self.path / RECORD_FILE).read_bytes())
        except FileNotFoundError:
            raise QpipeError(
                f"'{self.path / RECORD_FILE}' does not exist. All machines of a sweep must share the working directory."
            ) from None

    def update_record(self, **changes: object) -> None:
        """Replace the fields of sweep.json that `changes` names."""
        record = self.read_record().model_copy(update=changes)
        _write_atomically(self.path / RECORD_FILE, record.model_dump_json(indent=2))

    def add_trial(self, job_number: int, trial_directory: Path, name: str) -> TrialEntry:
        """Record that a trial is about to run in `trial_directory`, and return its entry."""
        entry_path = self._entry_directory / f"{job_number}.json"
        # Relative, so that the sweep directory can be moved.
        relative_directory = os.path.relpath(trial_directory, self.path)
        _write_atomically(entry_path, json.dumps({"directory": relative_directory, "name": name}))
        return self._read_entry(entry_path)

    def list_trials(self) -> list[TrialEntry]:
        """Return the trials that have been started, in the order in which they were launched."""
        if not self._entry_directory.is_dir():
            return self._find_trials_by_summary()
        paths = sorted(self._entry_directory.glob("*.json"), key=lambda path: int(path.stem))
        entries = map(self._read_entry, paths)
        # A custom hydra.sweep.subdir can give repeated trials one directory, which then holds the last.
        return list({entry.directory: entry for entry in entries}.values())

    def stop_trials(self) -> None:
        """Tell every trial to stop, and wait until the running ones have recorded their interruption."""
        self.stop_path.touch()
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        for entry in self.list_trials():
            entry.is_running(timeout_seconds=max(0, deadline - time.monotonic()))

    def _read_entry(self, entry_path: Path) -> TrialEntry:
        values = json.loads(entry_path.read_bytes())
        trial_directory = Path(os.path.normpath(self.path / values["directory"]))
        return TrialEntry(trial_directory, values["name"], entry_path.with_suffix(".lock"))

    def _find_trials_by_summary(self) -> list[TrialEntry]:
        """Return the trials of a sweep of release 0.2.0, or of one that was copied without its hidden files."""
        # Older summaries belong to an earlier sweep. Some file systems round times down by up to 2 s.
        earliest_time = int(self.read_record().started) - 1
        paths = [path for path in self.path.rglob(summaries.SUMMARY_FILE) if path.stat().st_mtime >= earliest_time]
        directories = sorted((path.parent for path in paths), key=lambda path: (len(str(path)), path))
        return [TrialEntry(directory, "", directory / ".lock") for directory in directories]


def _write_atomically(path: Path, text: str) -> None:
    staging_path = path.with_suffix(".partial")
    staging_path.write_text(text + "\n", encoding="utf-8")
    staging_path.replace(path)
