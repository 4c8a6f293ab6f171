"""Completes a run directory, and logs its content to MLflow, during the run or later."""

import contextlib
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from qpipe._utils.errors import QpipeError
from qpipe._utils.progress import console
from qpipe._utils.secrets import redact_secrets
from qpipe.pipeline import summary as summaries
from qpipe.pipeline import tracking
from qpipe.pipeline.dag import SOURCE
from qpipe.pipeline.mlflow_client import create_client
from qpipe.pipeline.result import Point
from qpipe.pipeline.run_directory import RunDirectory
from qpipe.pipeline.saved_config import CONFIG_FILE, read_config, read_unresolved_config

# In a summary: every gate was met, and the run has failed only because `register_as` did not succeed.
_UNREGISTERED_KEY = "unregistered"


def log_start(summary: Mapping[str, Any], run_directory: Path, tracker: tracking.Tracker) -> None:
    """Log the run's settings and the description of its data."""
    tracker.log_parameters(read_unresolved_config(run_directory))
    tracker.set_tag("data", summary.get("data_description", ""))
    tracker.log_file(run_directory / CONFIG_FILE)


def finish_run(summary: dict[str, Any], run_directory: RunDirectory, tracker: tracking.Tracker) -> None:
    """Write the summary and the report, log the final files, and end the MLflow run. `summary` is updated."""
    try:
        run_directory.remove_stale_files()
        _publish_results(summary, run_directory, tracker)
    except OSError as error:
        summary["status"] = "failed"
        summary["error"] = redact_secrets(f"The run cannot write its files: {error}")
        with contextlib.suppress(OSError):
            (run_directory.path / summaries.SUMMARY_FILE).unlink(missing_ok=True)  # it may say "passed"
            summaries.write_summary(summary, run_directory.path)
        tracker.end_run("FAILED")
    except BaseException:
        tracker.end_run("FAILED")
        raise


def log_finished_run(
    path: Path, settings: tracking.TrackingSettings, sweep_directory: Path | None, checks_store: bool = False
) -> bool:
    """Log a finished run that MLflow lacks, or has only in part. Return False if it has the whole run.

    Args:
        path: The run directory.
        settings: Where to log it.
        sweep_directory: The directory of the sweep that the run is a trial of, if any.
        checks_store: Also log a run that was logged completely, if this store does not have it.
    """
    summary = summaries.read_summary(path)
    earlier_run_id = summary["mlflow_run_id"]
    is_incomplete = bool(summary.pop("mlflow_error", None))
    if summary.pop(_UNREGISTERED_KEY, False):
        is_incomplete = True
        summary["status"] = "passed"
        del summary["error"]
    if earlier_run_id and not is_incomplete and (not checks_store or _has_run(settings, earlier_run_id)):
        return False

    trial = tracking.Trial(sweep_directory, summary.get("trial", path.name)) if sweep_directory else None
    tracker = tracking.start_run(settings, summary.get("recipe", "qpipe"), trial)
    log_start(summary, path, tracker)
    for name, node in {SOURCE: summary[SOURCE], **summary["stages"]}.items():
        node.pop("mlflow_model", None)
        node.pop("registered_model", None)
        _log_node(name, node, path, tracker)
    if tracker.error:
        tracker.end_run("FAILED")
        _delete_run(settings, tracker.run_id)
        raise QpipeError(f"'{path}' was not logged: {tracker.error}")
    summary["mlflow_run_id"] = tracker.run_id
    _publish_results(summary, RunDirectory(path), tracker, keeps_report=True)
    if is_incomplete:
        _delete_run(settings, earlier_run_id)
    if tracker.error:
        raise QpipeError(f"'{path}' was logged only in part: {tracker.error}")
    console.print(f"Logged {path} as run {tracker.run_id}")
    return True


def _publish_results(
    summary: dict[str, Any], run_directory: RunDirectory, tracker: tracking.Tracker, keeps_report: bool = False
) -> None:
    """With `keeps_report`, an existing report stays unless a registration may have changed the verdict."""
    path = run_directory.path
    if "error" in summary:
        summary["error"] = redact_secrets(summary["error"])
    registered_names = _get_registered_names(summary, path) if tracker.run_id or tracker.error else {}
    # Written first, so that it survives whatever happens to the store.
    pending_error = "The run ended before its model was registered."
    summaries.write_summary(_mark_unregistered(dict(summary), pending_error) if registered_names else summary, path)

    tracker.end_outage_pause()
    _log_models(summary, path, tracker, registered_names)
    report_path = path / summaries.REPORT_FILE
    if registered_names or not (keeps_report and report_path.exists()):
        from qpipe.report.run_page import write_report

        with run_directory.create_file(summaries.REPORT_FILE):
            write_report(summary, path, report_path)
    tracker.log_file(report_path)
    errors = summaries.list_errors(summary)
    if errors:
        tracker.set_tag("error", "\n".join(errors))
    summaries.write_summary(summary, path)
    tracker.log_file(path / summaries.SUMMARY_FILE)
    if "interrupted" in summary:
        tracker.end_run("KILLED")
    else:
        tracker.end_run("FINISHED" if summary["status"] == "passed" else "FAILED")
    if tracker.error:
        summary["mlflow_error"] = tracker.error
        summaries.write_summary(summary, path)


def _get_registered_names(summary: Mapping[str, Any], path: Path) -> dict[str, str]:
    """Return the `register_as` of each export node that has one, if the run has passed."""
    if summary["status"] != "passed":
        return {}
    nodes = read_config(path)["stages"]
    return {name: node["register_as"] for name, node in nodes.items() if _is_export(node) and node.get("register_as")}


def _is_export(node: Mapping[str, Any]) -> bool:
    return node.get("uses") == "export"


def _log_models(
    summary: dict[str, Any], path: Path, tracker: tracking.Tracker, registered_names: Mapping[str, str]
) -> None:
    """Log the files that are fit to deploy as MLflow models. The others stay artifacts of the run."""
    from qpipe.onnx.mlflow_model import log_model, register_model

    deployable_names = [name for name in summaries.list_final_exports(summary) if _is_deployable(summary, name)]
    for name in dict.fromkeys([*deployable_names, *registered_names]):
        node = summary["stages"][name]
        onnx_path = path / name / Path(node["files"]["onnx"]).name  # the directory may have moved
        model_uri = tracker.try_operation(partial(log_model, onnx_path, name), "artifacts")
        if model_uri:
            node["mlflow_model"] = model_uri
        if name not in registered_names:
            continue
        version_uri = model_uri and tracker.try_operation(partial(register_model, model_uri, registered_names[name]))
        if version_uri:
            node["registered_model"] = version_uri
        else:
            setting = f"stages.{name}.register_as={registered_names[name]}"
            _mark_unregistered(summary, f"{setting}: MLflow did not register the model ({tracker.last_error}).")


def _is_deployable(summary: Mapping[str, Any], export_name: str) -> bool:
    """Return whether the run has passed, or else whether this file has gates and has met all of them."""
    if summary["status"] == "passed":
        return True
    readers = [node for node in summary["stages"].values() if node.get("inputs", {}).get("input") == export_name]
    has_gate = any(node.get("uses") == "validate" for node in readers)
    return has_gate and all(map(summaries.has_succeeded, readers))


def _mark_unregistered(summary: dict[str, Any], message: str) -> dict[str, Any]:
    summary["status"] = "failed"
    summary["error"] = redact_secrets(message)
    summary[_UNREGISTERED_KEY] = True
    return summary


def _log_node(name: str, node: Mapping[str, Any], path: Path, tracker: tracking.Tracker) -> None:
    curves_path = path / name / summaries.CURVES_FILE
    points = [Point(*point) for point in json.loads(curves_path.read_bytes())] if curves_path.exists() else []
    points += [Point(key, 0, value) for key, value in node["metrics"].items() if value is not None]
    tracker.log_points(name, points)
    for recorded_path in node["files"].values():
        file_path = path / name / Path(recorded_path).name  # the directory may have moved
        if file_path.is_file():
            tracker.log_file(file_path, name)


def _has_run(settings: tracking.TrackingSettings, run_id: str) -> bool:
    try:
        return bool(create_client(settings.uri).get_run(run_id).info.lifecycle_stage == "active")
    except Exception:  # if the store is unusable, starting the run reports why
        return False


def _delete_run(settings: tracking.TrackingSettings, run_id: str | None) -> None:
    with contextlib.suppress(Exception):  # the run may be in another store
        if run_id:
            create_client(settings.uri).delete_run(run_id)
