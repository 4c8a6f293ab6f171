"""Writes a run's page, from its summary and the review of its last `validate` node."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qpipe.report.pages import write_page
from qpipe.report.scores import OUTPUT_ERROR, find_final_validation, find_gated_metric, read_review
from qpipe.tasks.task import Metric

type Nodes = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class _Step:
    """One node on the path from the model to the validated file."""

    name: str
    score: float | None
    change: float | None  # from the last node that has a score
    latency_ms: float | None
    size_mb: float | None


def write_report(summary: Mapping[str, Any], run_directory: Path, path: Path) -> None:
    """Write the HTML page of a run.

    Args:
        summary: The run's summary.
        run_directory: The run directory.
        path: The file to write.
    """
    nodes = {"model": summary["model"], **summary["stages"]}
    validation_name = find_final_validation(summary)
    metrics = nodes[validation_name]["metrics"] if validation_name else {}
    review = read_review(run_directory / validation_name) if validation_name else {}
    gated_metric = find_gated_metric(metrics, review)
    task_metric = None if gated_metric is OUTPUT_ERROR else gated_metric
    steps = _list_steps(nodes, validation_name, task_metric, review.get("history", [])) if validation_name else []
    write_page(
        "run.html",
        path,
        summary=summary,
        nodes=nodes,
        positions=_compute_positions(nodes),
        validated_node=nodes[validation_name]["inputs"]["input"] if validation_name else None,
        metrics=metrics,
        task_metric=task_metric,
        steps=steps,
        worst_step=_find_worst_step(steps, gated_metric),
        review=review,
    )


def _compute_positions(nodes: Nodes) -> dict[str, tuple[int, int]]:
    """Return each node's column and row in the drawing. A node lies to the right of all its inputs."""
    positions: dict[str, tuple[int, int]] = {}
    row_counts = Counter[int]()
    for name, node in nodes.items():
        input_columns = [positions[source][0] for source in node.get("inputs", {}).values()]
        column = max(input_columns, default=-1) + 1
        positions[name] = (column, row_counts[column])
        row_counts[column] += 1
    return positions


def _list_steps(
    nodes: Nodes, validation_name: str, metric: Metric | None, history: Sequence[Mapping[str, float]]
) -> list[_Step]:
    """Return the nodes from the model to the validated file. `history` holds each one's latency and size."""
    names = [nodes[validation_name]["inputs"]["input"]]
    while source := nodes[names[0]]["inputs"].get("input"):
        names.insert(0, source)

    steps = []
    previous_score: float | None = None
    for name, costs in zip(names, history, strict=False):
        # The last node's file is scored by `validate`, not by the node itself.
        scoring_node = nodes[validation_name if name == names[-1] else name]
        score = scoring_node["metrics"].get(metric.name) if metric else None
        change = None if score is None or previous_score is None else score - previous_score
        steps.append(_Step(name, score, change, costs.get("latency_ms"), costs.get("size_mb")))
        if score is not None:
            previous_score = score
    return steps


def _find_worst_step(steps: Sequence[_Step], metric: Metric) -> _Step | None:
    """Return the step that worsened `metric` most, or None if no step worsened it."""

    def compute_loss(step: _Step) -> float:
        change = step.change or 0.0
        return -change if metric.higher_is_better else change

    return max((step for step in steps if compute_loss(step) > 0), key=compute_loss, default=None)
