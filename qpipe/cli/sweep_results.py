"""Reads a sweep's trials, and reports the outcome on the sweep's page, in its MLflow run and on the console."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qpipe._utils.progress import console
from qpipe._utils.secrets import redact_secrets
from qpipe.cli import failures
from qpipe.cli.sweep_directory import FORMAT_VERSION, SweepDirectory, SweepRecord, TrialEntry
from qpipe.cli.sweep_timing import SweepTiming, create_timing_request, time_trials
from qpipe.pipeline import summary as summaries
from qpipe.pipeline import tracking
from qpipe.pipeline.result import Point
from qpipe.pipeline.saved_config import read_config
from qpipe.report import objective
from qpipe.report.comparison import Selection, TrialResult, TrialStatus, select_trial
from qpipe.report.scores import SELECTION_PREFIX, find_final_validation, find_gated_metric, get_score, read_review
from qpipe.report.sweep_page import write_sweep_page
from qpipe.tasks.registry import get_metrics

if TYPE_CHECKING:
    from mlflow import MlflowClient

_TABLE_FILE = "trials.json"


def time_sweep(directory: SweepDirectory) -> SweepTiming:
    """Time together the files of all trials that measured a latency."""
    record = directory.read_record()
    requests = {}
    cache_directory = Path()
    for entry in directory.list_trials():
        summary = _read_summary(entry)
        trial = _create_result(directory, record, entry, summary)
        validation_name = find_final_validation(summary)
        if validation_name and trial.file and trial.latency_ms is not None:
            config = read_config(entry.directory)
            requests[trial.number] = create_timing_request(config, validation_name, trial.file, trial.size_mb or 0)
            cache_directory = Path(config["cache_dir"]).expanduser().absolute()
    return time_trials(requests, cache_directory)


def report_sweep(directory: SweepDirectory, settings: tracking.TrackingSettings | None) -> str | None:
    """Select the trial to ship from the stored results, and report it.

    Args:
        directory: The sweep directory.
        settings: Where the sweep's MLflow runs are, or None to leave MLflow out.

    Returns:
        Why the sweep has failed, or None if it has not.
    """
    record = directory.read_record()
    entries = directory.list_trials()
    trials = [_create_result(directory, record, entry, _read_summary(entry)) for entry in entries]
    if record.status == "completed":
        selection = select_trial(trials, dict(zip(record.objective, record.directions, strict=False)))
    else:
        selection = _describe_incomplete_sweep(record, trials)
    notes = _list_notes(record, trials)
    failure = _describe_failure(record, trials, selection)

    paths = write_sweep_page(trials, selection, notes, directory.path)
    paths.append(_write_table(trials, selection, directory.path))
    parent = tracking.open_parent_run(settings, directory.path) if settings else tracking.Tracker()
    _log_selection(parent, selection, paths)
    if not any(entry.is_running() for entry in entries):
        parent.try_operation(failures.end_running_trials)
    if record.status in ("running", "interrupted"):
        parent.end_run("KILLED")
    else:
        parent.end_run("FAILED" if failure else "FINISHED")
    # Last, since printing fails once the terminal has closed.
    _print_report(trials, selection, notes, paths[0])
    return failure


def _read_summary(entry: TrialEntry) -> dict[str, Any]:
    """Return the trial's summary. A trial that was stopped before it wrote one counts as interrupted."""
    if (entry.directory / summaries.SUMMARY_FILE).exists():
        return summaries.read_summary(entry.directory)
    return failures.create_failure_summary("The trial did not finish.", entry.name) | {"interrupted": True}


def _create_result(
    directory: SweepDirectory, record: SweepRecord, entry: TrialEntry, summary: Mapping[str, Any]
) -> TrialResult:
    number = os.path.relpath(entry.directory, directory.path)
    validation_name = find_final_validation(summary)
    metrics = summary["stages"][validation_name]["metrics"] if validation_name else {}
    review = read_review(entry.directory / validation_name) if validation_name else {}
    gated_metric = find_gated_metric(metrics, review, record.metrics | get_metrics())
    # Release 0.2.0 measured no selection scores.
    selection_prefix = SELECTION_PREFIX if record.format_version == FORMAT_VERSION else ""

    latency_ms = record.latencies_ms.get(number, metrics.get("latency_ms"))
    stored_values = summary.get("objective", [])
    values = stored_values if isinstance(stored_values, list) else [stored_values]
    objective_values = dict(zip(record.objective, values, strict=False))
    for name in objective_values.keys() & {"latency", f"{validation_name}.latency_ms"}:
        objective_values[name] = latency_ms

    return TrialResult(
        number=number,
        name=redact_secrets(summary.get("trial", entry.name)),
        status=_get_status(summary),
        missed_only_accuracy_gates=_missed_only_accuracy_gates(summary),
        selection_score=get_score(metrics, gated_metric, selection_prefix),
        validation_score=get_score(metrics, gated_metric),
        latency_ms=latency_ms,
        size_mb=metrics.get("size_mb"),
        objective_values=objective_values,
        errors=[redact_secrets(error) for error in summaries.list_errors(summary)],
        file=_find_shipped_file(summary, entry.directory),
        run_id=summary.get("mlflow_run_id"),
    )


def _get_status(summary: Mapping[str, Any]) -> TrialStatus:
    if summary["status"] == "passed":
        return TrialStatus.PASSED
    if summary.get("interrupted"):
        return TrialStatus.INTERRUPTED
    return TrialStatus.MISSED_GATE if summary.get("missed_gate") else TrialStatus.FAILED


def _missed_only_accuracy_gates(summary: Mapping[str, Any]) -> bool:
    if _get_status(summary) != TrialStatus.MISSED_GATE:
        return False
    for node in summary["stages"].values():
        missed_gates = {name for name, value in node["metrics"].items() if name.endswith("_gate_missed") and value}
        if node["status"] == "failed" and missed_gates != {"accuracy_gate_missed"}:
            return False
    return True


def _find_shipped_file(summary: Mapping[str, Any], trial_directory: Path) -> Path | None:
    """Return the file that was validated, or else the last one that was exported."""
    if validation_name := find_final_validation(summary):
        node_name = summary["stages"][validation_name]["inputs"]["input"]
    elif export_names := summaries.list_final_exports(summary):
        node_name = export_names[-1]
    else:
        return None
    # The summary's own path is stale once the directory has been moved.
    stored_path = {"model": summary["model"], **summary["stages"]}[node_name]["files"]["onnx"]
    return trial_directory / node_name / Path(stored_path).name


def _describe_incomplete_sweep(record: SweepRecord, trials: Sequence[TrialResult]) -> Selection:
    finished_count = sum(trial.status != TrialStatus.INTERRUPTED for trial in trials)
    progress = f"{finished_count} of {record.trial_count}" if record.trial_count else str(finished_count)
    advice = "No trial is selected from an incomplete sweep. Run the same command again: finished work is in the cache."
    if record.status == "aborted":
        return Selection(f"The sweep was aborted after {progress} trials", f"{record.error} {advice}")
    return Selection(f"The sweep was interrupted after {progress} trials", advice)


def _list_notes(record: SweepRecord, trials: Sequence[TrialResult]) -> list[str]:
    """Return sentences that say how the scores and latencies were measured."""
    notes = []
    if any(trial.selection_score for trial in trials):
        if record.format_version == FORMAT_VERSION:
            notes.append(
                "Scores that order the trials come from training images. Validation images only give verdicts."
            )
        else:
            notes.append("Release 0.2.0 ran this sweep, so the scores that order its trials are validation scores.")
    if not record.timing_converged:
        notes.append("The timing did not converge, as on a busy machine, so close latencies may be in the wrong order.")
    elif record.latencies_ms:
        notes.append("The latencies come from timing the trials' files together.")
    return notes


def _describe_failure(record: SweepRecord, trials: Sequence[TrialResult], selection: Selection) -> str | None:
    failure_count = sum(trial.status == TrialStatus.FAILED for trial in trials)
    if failure_count and record.status == "completed":
        return f"{failure_count} of {len(trials)} jobs failed."
    return None if selection.best_trial else f"{selection.headline}."


def _get_alias_values(trial: TrialResult) -> dict[str, float | None]:
    return dict(zip(objective.ALIASES, (trial.accuracy, trial.latency_ms, trial.size_mb), strict=True))


def _write_table(trials: Sequence[TrialResult], selection: Selection, sweep_directory: Path) -> Path:
    """Write the trials in the format of MLflow's `log_table`, which itself would append to an earlier report's."""
    columns = ["number", "name", "status", "pareto", "run_id", *objective.ALIASES]
    rows: list[list[Any]] = [
        [trial.number, trial.name, trial.status, trial in selection.front, trial.run_id] for trial in trials
    ]
    for row, trial in zip(rows, trials, strict=True):
        row.extend(_get_alias_values(trial).values())
    path = sweep_directory / _TABLE_FILE
    path.write_text(json.dumps({"columns": columns, "data": rows}), encoding="utf-8")
    return path


def _log_selection(parent: tracking.Tracker, selection: Selection, paths: Sequence[Path]) -> None:
    for path in paths:
        parent.log_file(path)
    parent.set_tag("mlflow.loggedArtifacts", json.dumps([{"path": _TABLE_FILE, "type": "table"}]))
    parent.set_tag("result", selection.headline)
    parent.set_tag("reason", selection.reason)
    if selection.best_trial:
        values = _get_alias_values(selection.best_trial)
        parent.log_points("best", [Point(name, 0, value) for name, value in values.items() if value is not None])
        parent.try_operation(partial(_link_best_file, selection.best_trial))


def _link_best_file(best_trial: TrialResult, client: MlflowClient, run_id: str) -> None:
    if best_trial.run_id is None or best_trial.file is None:
        return
    artifact_path = f"{best_trial.file.parent.name}/{best_trial.file.name}"
    experiment_id = client.get_run(run_id).info.experiment_id
    url = f"#/experiments/{experiment_id}/runs/{best_trial.run_id}/artifacts/{artifact_path}"
    client.set_tag(run_id, "best_file", f"runs:/{best_trial.run_id}/{artifact_path}")
    client.set_tag(run_id, "best_trial", best_trial.name)
    client.set_tag(run_id, "mlflow.note.content", f"[The best file]({url}). The artifacts compare all trials.")


def _print_report(trials: Sequence[TrialResult], selection: Selection, notes: Sequence[str], page_path: Path) -> None:
    console.print("Sweep", style="bold")
    for trial in trials:
        values = dict(trial.objective_values)
        if not values:
            values = {name: value for name, value in _get_alias_values(trial).items() if value is not None}
        formatted_values = "".join(f"  {name}={value:.4g}" for name, value in values.items())
        console.print(f"  {trial.number}  {trial.status}{formatted_values}  {trial.name}")
        for error in trial.errors:
            console.print(f"      {error}", style="red" if trial.status == TrialStatus.FAILED else "yellow")
    for note in notes:
        console.print(note)
    console.print(f"{selection.headline}. {selection.reason}", style="bold")
    if selection.best_trial and selection.best_trial.file:
        console.print(f"Best file ({selection.best_trial.name}): {selection.best_trial.file}", style="bold")
    console.print(f"Report: {page_path}")
