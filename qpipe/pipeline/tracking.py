"""One MLflow run for each pipeline run."""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from filelock import FileLock
from pydantic import Field

from qpipe._utils.errors import QpipeError
from qpipe._utils.progress import console
from qpipe._utils.secrets import redact_credentials, redact_secrets
from qpipe._utils.settings import Settings
from qpipe.pipeline.mlflow_client import create_client, get_experiment_id, is_outage
from qpipe.pipeline.result import Point

if TYPE_CHECKING:
    from mlflow import MlflowClient

# MLflow's limits.
_MAX_NAME_LENGTH = 250
_MAX_VALUE_LENGTH = 6000

_MAX_ERROR_LENGTH = 400  # the cause, against the SQL or HTML that may follow it
# After an outage, requests are skipped for this long: metrics that are lost against a run that stalls on each request.
_OUTAGE_PAUSE_SECONDS = 300
_PARENT_FILE = ".parent_run"

# A store's database and its artifact location fail independently.
type Service = Literal["records", "artifacts"]


class TrackingSettings(Settings):
    enabled: bool = Field(default=True, description="Log the run to MLflow; `tracking=none` turns it off.")
    uri: str | None = Field(
        default=None,
        description="The store: by default `MLFLOW_TRACKING_URI`, or `mlflow.db` in the working directory.",
    )
    experiment: str | None = Field(
        default=None,
        description="The experiment: by default `MLFLOW_EXPERIMENT_NAME`, `MLFLOW_EXPERIMENT_ID`, or `qpipe`.",
    )
    run_name: str | None = Field(default=None, description="The name of the MLflow run: by default the recipe's.")
    tags: dict[str, str | int | float | bool] = Field(default={}, description="Tags of the MLflow run.")


@dataclass(frozen=True)
class Trial:
    """A run's part in a sweep."""

    sweep_directory: Path
    name: str


class Tracker:
    """Writes to one MLflow run, or to none if it has no client. A failed operation does not affect the others.

    Attributes:
        run_id: The id of the MLflow run.
        error: The message of the first operation that failed.
        last_error: The message of the latest one.
    """

    def __init__(self, client: MlflowClient | None = None, run_id: str | None = None) -> None:
        self._client = client
        self.run_id = run_id
        self.error: str | None = None
        self.last_error: str | None = None
        self._resume_times: dict[Service, float] = {}

    def try_operation(self, action: Callable[..., Any], service: Service = "records") -> Any:
        """Return the result of `action(client=, run_id=)`, or None if it fails or `service` is having an outage."""
        if self._client is None or time.monotonic() < self._resume_times.get(service, -math.inf):
            return None
        try:
            return action(client=self._client, run_id=self.run_id)
        except Exception as error:
            if is_outage(error):
                self._resume_times[service] = time.monotonic() + _OUTAGE_PAUSE_SECONDS
            self.record_error(error)
            return None

    def record_error(self, error: Exception) -> None:
        """Mark the MLflow run as incomplete, and report `error` if it is the first."""
        self.last_error = redact_secrets(str(error) or type(error).__name__)[:_MAX_ERROR_LENGTH]
        if self.error is None:
            self.error = self.last_error
            console.print(f"An MLflow request failed, and the run continues: {self.error}", style="yellow")

    def end_outage_pause(self) -> None:
        """Try the store again at the next operation, even if it has just had an outage."""
        self._resume_times.clear()

    def log_parameters(self, values: Mapping[str, Any]) -> None:
        """Log the nested settings `values` under their dotted keys."""

        def log_batch(client: MlflowClient, run_id: str) -> None:
            from mlflow.entities import Param

            texts = {_sanitize_name(name): _format_value(value) for name, value in _flatten_settings(values)}
            client.log_batch(run_id, params=[Param(name, text) for name, text in texts.items()])

        self.try_operation(log_batch)

    def log_points(self, node_name: str, points: Sequence[Point]) -> None:
        """Log each point as the metric `node_name.point_name`."""

        def log_batch(client: MlflowClient, run_id: str) -> None:
            from mlflow.entities import Metric

            timestamp_ms = int(1000 * time.time())
            metrics = [
                Metric(_sanitize_name(f"{node_name}.{point.name}"), point.value, timestamp_ms, point.step)
                for point in points
            ]
            client.log_batch(run_id, metrics)

        if points:
            self.try_operation(log_batch)

    def log_file(self, path: Path, artifact_directory: str | None = None) -> None:
        """Log the file `path` as an artifact."""
        self.try_operation(
            lambda client, run_id: client.log_artifact(run_id, str(path), artifact_directory), "artifacts"
        )

    def set_tag(self, name: str, value: object) -> None:
        """Set a tag of the run."""
        self.try_operation(lambda client, run_id: client.set_tag(run_id, _sanitize_name(name), _format_value(value)))

    def end_run(self, status: str) -> None:
        """End the run with `status`, which is FINISHED, FAILED or KILLED."""
        self.end_outage_pause()
        self.try_operation(lambda client, run_id: client.set_terminated(run_id, status))


def start_run(settings: TrackingSettings, recipe: str, trial: Trial | None) -> Tracker:
    """Create an MLflow run. The trials of a sweep share a parent run, whichever process they are in.

    Args:
        settings: The `tracking` section.
        recipe: The run's name, unless `settings` or `trial` gives one.
        trial: The run's part in a sweep, or None for a single run.

    Raises:
        QpipeError: If the run cannot be created, unless an earlier trial of the same sweep could be.
    """
    if not settings.enabled:
        return Tracker()
    try:
        client = create_client(settings.uri)
        experiment_id = get_experiment_id(client, settings.experiment)
        tags = {_sanitize_name(name): _format_value(value) for name, value in settings.tags.items()}
        run_name = redact_credentials(settings.run_name or recipe)
        if trial:
            tags["mlflow.parentRunId"] = _get_or_create_parent_run(
                client, experiment_id, run_name, trial.sweep_directory
            )
            run_name = redact_credentials(trial.name) or run_name
        run = client.create_run(experiment_id, None, tags, run_name[:_MAX_NAME_LENGTH])
        return Tracker(client, run.info.run_id)
    except Exception as error:
        if (
            trial and (trial.sweep_directory / _PARENT_FILE).exists()
        ):  # the settings are right, and the store has failed since
            tracker = Tracker()
            tracker.record_error(error)
            return tracker
        if isinstance(error, QpipeError):
            raise
        raise QpipeError(
            f"tracking: MLflow cannot start a run ({redact_secrets(str(error))}). "
            "Check tracking.uri, MLFLOW_TRACKING_URI and tracking.experiment, or use tracking=none."
        ) from None


def open_parent_run(settings: TrackingSettings, sweep_directory: Path) -> Tracker:
    """Return the tracker of a sweep's own run. It has no client unless a trial has created that run."""
    id_path = sweep_directory / _PARENT_FILE
    tracker = Tracker()
    try:
        if id_path.exists():
            tracker = Tracker(create_client(settings.uri), id_path.read_text())
    except Exception as error:
        tracker.record_error(error)
    return tracker


def reset_parent_run(sweep_directory: Path) -> None:
    """Make the next trial in `sweep_directory` create a new parent run."""
    (sweep_directory / _PARENT_FILE).unlink(missing_ok=True)


def _get_or_create_parent_run(client: MlflowClient, experiment_id: str, name: str, sweep_directory: Path) -> str:
    id_path = sweep_directory / _PARENT_FILE
    with FileLock(f"{id_path}.lock"):
        if not id_path.exists():
            run = client.create_run(experiment_id, run_name=f"{name} sweep"[:_MAX_NAME_LENGTH])
            id_path.write_text(run.info.run_id)
        return id_path.read_text()


def _sanitize_name(name: str) -> str:
    """Return `name` with only the characters that MLflow allows."""
    return re.sub(r"[^\w. -]", "_", name.replace("@", "_at_"))[:_MAX_NAME_LENGTH]


def _format_value(value: object) -> str:
    return redact_credentials(str(value))[:_MAX_VALUE_LENGTH]


def _flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
