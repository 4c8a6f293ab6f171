"""A run's outcome, as `summary.json` and as a table on the console."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rich import box
from rich.table import Table

from qpipe._utils.progress import console
from qpipe._utils.secrets import redact_secrets
from qpipe.pipeline.dag import SOURCE

SUMMARY_FILE = "summary.json"
CURVES_FILE = "curves.json"
REPORT_FILE = "report.html"
_STATUS_STYLES = {"ran": "green", "cached": "cyan", "failed": "red", "skipped": "yellow"}


@dataclass
class Outcome:
    """The state of one node."""

    status: Literal["ran", "cached", "failed", "skipped"] = "skipped"
    seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    error: str | None = None
    missed_gate: bool = False

    def to_json(self) -> dict[str, Any]:
        """Return the node's entry in the summary. JSON has no NaN or infinity, so such a metric is null."""
        entry: dict[str, Any] = {
            "status": self.status,
            "seconds": round(self.seconds, 2),
            "metrics": {name: value if math.isfinite(value) else None for name, value in self.metrics.items()},
            "files": {name: str(path) for name, path in self.files.items()},
        }
        if self.error:
            entry["error"] = self.error
        return entry


def write_summary(summary: Mapping[str, Any], run_directory: Path) -> None:
    """Write `summary.json` atomically."""
    document = dict(summary)
    if "error" in document:
        document["error"] = redact_secrets(document["error"])
    staging_path = run_directory / f".{SUMMARY_FILE}"
    staging_path.write_text(json.dumps(document, indent=2) + "\n")
    staging_path.replace(run_directory / SUMMARY_FILE)


def read_summary(run_directory: Path) -> dict[str, Any]:
    """Return the content of a run's `summary.json`."""
    return dict(json.loads((run_directory / SUMMARY_FILE).read_bytes()))


def is_summary_file(path: Path) -> bool:
    """Return whether `path` is the summary of a run, rather than another program's file of that name."""
    try:
        return {"status", "stages", "mlflow_run_id"} <= json.loads(path.read_bytes()).keys()
    except OSError, ValueError, AttributeError:
        return False


def has_succeeded(node: Mapping[str, Any]) -> bool:
    """Return whether a node's entry in a summary has a result, and has met its gates."""
    return node["status"] in ("ran", "cached")


def list_errors(summary: Mapping[str, Any]) -> list[str]:
    """Return the error of each node, then the run's own."""
    nodes = {SOURCE: summary.get(SOURCE, {}), **summary["stages"]}
    messages = [f"{name}: {node['error']}" for name, node in nodes.items() if "error" in node]
    if "error" in summary:
        messages.append(summary["error"])
    return messages


def list_final_exports(summary: Mapping[str, Any]) -> list[str]:
    """Return the `export` nodes that wrote a file, except those that only serve as a baseline."""
    nodes = summary["stages"]
    baseline_names = {node.get("inputs", {}).get("against") for node in nodes.values()}
    baseline_names -= {node.get("inputs", {}).get("input") for node in nodes.values()}
    return [
        name
        for name, node in nodes.items()
        if node.get("uses") == "export" and node["files"] and name not in baseline_names
    ]


def show_summary(summary: Mapping[str, Any], run_directory: Path) -> None:
    """Print the nodes, the files, the errors and the verdict."""
    if summary["stages"]:
        table = Table("node", "status", "seconds", "metrics", box=box.SIMPLE_HEAD)
        for name, node in summary["stages"].items():
            metrics = "  ".join(f"{key}={value:.4g}" for key, value in node["metrics"].items() if value is not None)
            style = _STATUS_STYLES[node["status"]]
            table.add_row(name, node["status"], f"{node['seconds']:.1f}", metrics, style=style)
        console.print(table)
    for name, node in summary["stages"].items():
        if "onnx" in node["files"]:
            console.print(f"{name}: {node['files']['onnx']}")
    if summary.get("data", {}).get("demo"):
        console.print("These figures are for demo data. For your own, add for example: data=voc data.root=/path")
    for message in list_errors(summary):
        console.print(message, style="red")
    if "mlflow_error" in summary:
        advice = f"To log it later: qpipe log {run_directory}"
        console.print(f"MLflow lacks this run, or part of it. {advice}", style="yellow")
    if (run_directory / REPORT_FILE).exists():
        console.print(f"Report: {run_directory / REPORT_FILE}")
    console.print(f"Run {summary['status']}: {run_directory / SUMMARY_FILE}", style="bold")
