"""Connects to an MLflow store, and retries the requests that a busy store refuses."""

import os
import re
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from filelock import FileLock

from qpipe._utils.errors import QpipeError
from qpipe._utils.progress import console
from qpipe._utils.secrets import register_url_credentials

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

_SQLITE_PREFIX = "sqlite:///"
_DEFAULT_EXPERIMENT = "qpipe"
# Rate limits commonly last a minute. A longer timeout would only stall a run whose store stays overloaded.
_RETRY_TIMEOUT_SECONDS = 120
_MAX_RETRY_DELAY_SECONDS = 15
# HTTP 500 is left out: it usually repeats, as for a server that cannot write its artifact location.
_BUSY_STATUS_CODES = (408, 429, 502, 503, 504)
_BUSY_MESSAGE = re.compile(r"too many (?:408|429|502|503|504) error responses|database is locked")
_UNREACHABLE_MESSAGE = re.compile(r"Connection|timed out|timeout exception|Failed to (?:establish|resolve)|not connect")


class _RetryingClient:
    """An MlflowClient whose methods wait for a busy store, with exponential backoff."""

    def __init__(self, client: MlflowClient) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._client, name)
        return partial(_call_with_retries, attribute) if callable(attribute) else attribute


def is_outage(error: Exception) -> bool:
    """Return whether `error` is about the store's availability, so that other requests would fail too."""
    return _is_busy(error) or _UNREACHABLE_MESSAGE.search(str(error)) is not None


def create_client(uri: str | None) -> MlflowClient:
    """Return a client of the store `uri`: by default MLFLOW_TRACKING_URI, or mlflow.db in the working directory."""
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
    # MLflow's default also waits four minutes on every request to a server that is down.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    from mlflow import MlflowClient

    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE_PREFIX}mlflow.db"
    register_url_credentials(uri)
    database_path = _get_database_path(uri)
    if database_path is None:
        return cast("MlflowClient", _RetryingClient(MlflowClient(uri)))
    database_path.parent.mkdir(parents=True, exist_ok=True)
    _, separator, options = uri.partition("?")
    # Parallel jobs race to create the schema.
    with FileLock(f"{database_path}.lock"):
        client = MlflowClient(f"{_SQLITE_PREFIX}{database_path}{separator}{options}")
    return cast("MlflowClient", _RetryingClient(client))


def get_experiment_id(client: MlflowClient, name: str | None) -> str:
    """Return the id of an active experiment, and create the experiment if it is named but does not exist.

    Args:
        client: The store's client.
        name: `tracking.experiment`. Without it, MLFLOW_EXPERIMENT_NAME or MLFLOW_EXPERIMENT_ID chooses.
    """
    expected_id = None if name else os.environ.get("MLFLOW_EXPERIMENT_ID")
    name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
    if expected_id:
        experiment = _get_experiment_by_id(client, expected_id)
        if name and name != experiment.name:
            raise QpipeError(
                f"tracking: MLFLOW_EXPERIMENT_ID={expected_id} is the experiment '{experiment.name}', but "
                f"MLFLOW_EXPERIMENT_NAME is '{name}'. Unset one of them, or set tracking.experiment."
            )
    else:
        experiment = _get_or_create_experiment(client, name or _DEFAULT_EXPERIMENT)
    if experiment.lifecycle_stage == "deleted":
        raise QpipeError(
            f"tracking: the MLflow experiment '{experiment.name}' is deleted. Choose another with "
            f"tracking.experiment=NAME, or restore it: set MLFLOW_TRACKING_URI={client.tracking_uri} and run "
            f"`mlflow experiments restore --experiment-id {experiment.experiment_id}`."
        )
    return str(experiment.experiment_id)


def _get_experiment_by_id(client: MlflowClient, experiment_id: str) -> Experiment:
    from mlflow.exceptions import MlflowException

    try:
        return client.get_experiment(experiment_id)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
        raise QpipeError(
            f"tracking: MLFLOW_EXPERIMENT_ID={experiment_id} names no experiment in {client.tracking_uri}. "
            "Correct or unset it, or set tracking.experiment."
        ) from None


def _get_or_create_experiment(client: MlflowClient, name: str) -> Experiment:
    from mlflow.exceptions import MlflowException

    experiment = client.get_experiment_by_name(name)
    if experiment:
        return experiment
    database_path = _get_database_path(client.tracking_uri)
    artifact_location = (database_path.parent / "mlruns").as_uri() if database_path else None
    try:
        client.create_experiment(name, artifact_location, {"mlflow.experimentKind": "custom_model_development"})
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":  # a parallel job has created it
            raise
    experiment = client.get_experiment_by_name(name)
    assert experiment is not None
    return experiment


def _get_database_path(uri: str) -> Path | None:
    """Return the absolute path of an SQLite store, which must not follow the working directory."""
    if not uri.startswith(_SQLITE_PREFIX):
        return None
    return Path(uri.removeprefix(_SQLITE_PREFIX).partition("?")[0]).absolute()


def _is_busy(error: Exception) -> bool:
    # MLflow's exception drops the HTTP status if a gateway answers in JSON. The frame that raised it has the response.
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    response = getattr(error, "response", None)
    status_code = getattr(frame.f_locals.get("response") if response is None else response, "status_code", None)
    return status_code in _BUSY_STATUS_CODES or _BUSY_MESSAGE.search(str(error)) is not None


def _call_with_retries(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
    delay_seconds = 1
    while True:
        try:
            return method(*arguments, **options)
        except Exception as error:
            if not _is_busy(error) or time.monotonic() + delay_seconds > deadline:
                raise
        if delay_seconds == 1:
            console.print(f"  MLflow is busy. Retrying for up to {_RETRY_TIMEOUT_SECONDS} s.")
        time.sleep(delay_seconds)
        delay_seconds = min(2 * delay_seconds, _MAX_RETRY_DELAY_SECONDS)
