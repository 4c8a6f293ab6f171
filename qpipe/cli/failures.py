"""Records a run that ended without closing itself: it was refused, it raised outside a node, or it was killed."""

import contextlib
import traceback
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qpipe._utils.errors import QpipeError
from qpipe._utils.secrets import redact_secrets
from qpipe.pipeline import summary as summaries
from qpipe.pipeline import tracking

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_MAX_RUN_NAME_LENGTH = 250  # `tracking.start` truncates a longer name


def describe_error(error: Exception, traceback_directory: Path | None = None) -> str:
    """Return the message for `error`, without secrets. An unexpected error's traceback is saved in the directory."""
    if isinstance(error, QpipeError | OSError):
        return redact_secrets(str(error))
    message = f"{type(error).__name__}: {error}"
    if traceback_directory is not None:
        path = traceback_directory / "traceback.txt"
        with contextlib.suppress(OSError):
            path.write_text(redact_secrets("".join(traceback.format_exception(error))), encoding="utf-8")
            message += f" (see {path})"
    return redact_secrets(message)


def create_failure_summary(message: str, trial_name: str | None) -> dict[str, Any]:
    """Return the summary of a run that failed with `message` and has no results."""
    summary: dict[str, Any] = {
        "status": "failed",
        "mlflow_run_id": None,
        "error": message,
        "model": {"uses": "model", "inputs": {}, **summaries.Outcome().to_json()},
        "stages": {},
    }
    if trial_name is not None:
        summary["trial"] = trial_name
    return summary


def record_failure(
    message: str,
    run_directory: Path,
    recipe: str,
    trial: tracking.Trial | None,
    settings: tracking.TrackingSettings | None,
) -> dict[str, Any]:
    """Write and return the summary of a failed run. A trial also gets a failed MLflow run.

    Args:
        message: Why the run failed.
        run_directory: Where the summary is written.
        recipe: The recipe's name.
        trial: The run's sweep and name, or None for a single run.
        settings: The `tracking` section, or None if it is invalid.
    """
    summary = create_failure_summary(message, trial.name if trial else None)
    if trial and settings:
        summary["mlflow_run_id"] = _fail_mlflow_run(message, recipe, trial, settings)
    with contextlib.suppress(OSError):
        summaries.write_summary(summary, run_directory)
    return summary


def end_running_trials(client: MlflowClient, run_id: str) -> None:
    """Mark the children of the MLflow run `run_id` that are still RUNNING as KILLED."""
    for run in _find_running_trials(client, run_id):
        client.set_terminated(run.info.run_id, "KILLED")


def _fail_mlflow_run(
    message: str, recipe: str, trial: tracking.Trial, settings: tracking.TrackingSettings
) -> str | None:
    """Mark the trial's MLflow run as failed and return its id. The run is created if the trial had not started it."""
    tracker = tracking.open_parent_run(settings, trial.sweep_directory).try_operation(partial(_reopen_run, trial.name))
    if tracker is None:
        try:
            tracker = tracking.start_run(settings, recipe, trial)
        except QpipeError:
            return None
    tracker.set_tag("error", message)
    tracker.end_run("FAILED")
    return tracker.run_id


def _reopen_run(trial_name: str, client: MlflowClient, run_id: str) -> tracking.Tracker | None:
    """Return a tracker for the child of the run `run_id` that the trial has left RUNNING, or None."""
    for run in _find_running_trials(client, run_id):
        # Of identical trials, the earliest does the work while the others wait for its cache entry.
        if not trial_name or run.info.run_name == trial_name[:_MAX_RUN_NAME_LENGTH]:
            return tracking.Tracker(client, run.info.run_id)
    return None


def _find_running_trials(client: MlflowClient, parent_run_id: str) -> list[Run]:
    experiment_id = client.get_run(parent_run_id).info.experiment_id
    condition = f"tags.`mlflow.parentRunId` = '{parent_run_id}' AND attributes.status = 'RUNNING'"
    return list(client.search_runs([experiment_id], condition, order_by=["start_time"]))
