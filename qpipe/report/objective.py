"""What a sweep optimizes: `accuracy`, `latency`, `size`, or any `node.metric`.

Validation images give a trial its verdict, so no objective of a sweep is measured on them. A trial's scores are those
that `validate` reports for views of training images.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from qpipe._utils.errors import QpipeError, format_suggestion
from qpipe.report.scores import (
    OUTPUT_ERROR,
    SELECTION_PREFIX,
    find_final_validation,
    find_gated_metric,
    get_score,
    read_review,
)
from qpipe.tasks.registry import get_metrics

type Direction = Literal["maximize", "minimize"]

ALIASES = ("accuracy", "latency", "size")

_METRICS_BY_ALIAS = {"latency": "latency_ms", "size": "size_mb"}
# Stages report these whatever the task. Every other metric that no task declares is minimized.
_MAXIMIZED_METRICS = frozenset({"accuracy", "integer_share", "speedup", "speedup_low", "speedup_high"})
_DROP = "drop"
# What `validate` derives from the validation scores.
_VERDICT_METRICS = frozenset({_DROP, "drop_low", "drop_high", "accuracy_gate_missed"})
# Each of these, followed by a metric's name, names that metric of another model on the validation images.
_VALIDATION_PREFIXES = ("baseline_", "simulated_")


def list_objective_names(objective: Any) -> list[str]:
    """Return the `objective` setting, which is a name, a list of names or None, as a list."""
    return [objective] if isinstance(objective, str) else list(objective or ())


def get_direction(objective_name: str) -> Direction:
    """Return whether a sweep maximizes or minimizes `objective_name`. A plug-in's task must be registered first."""
    metric_name = _remove_prefixes(_get_metric_name(objective_name).removeprefix(SELECTION_PREFIX))
    metric = get_metrics().get(metric_name)
    is_maximized = metric.higher_is_better if metric else metric_name in _MAXIMIZED_METRICS
    return "maximize" if is_maximized else "minimize"


def is_score(objective_name: str) -> bool:
    """Return whether `objective_name` measures a model's quality, as opposed to a cost such as latency."""
    metric_name = _get_metric_name(objective_name).removeprefix(SELECTION_PREFIX)
    return metric_name in ("accuracy", OUTPUT_ERROR.name) or is_validation_score(metric_name)


def is_validation_score(metric_name: str) -> bool:
    """Return whether a built-in stage that reports `metric_name` measures it against the validation labels."""
    return metric_name in _VERDICT_METRICS or _remove_prefixes(metric_name) in get_metrics()


def has_selection_score(metric_name: str) -> bool:
    """Return whether a sweep can replace the metric `metric_name` of `validate` by one from training images."""
    return metric_name in (_DROP, OUTPUT_ERROR.name) or metric_name in get_metrics()


def measure_objective(objective: str | list[str], summary: Mapping[str, Any]) -> float | list[float]:
    """Return the value of `objective` in a run, or one value for each name if it is a list.

    Args:
        objective: The `objective` setting.
        summary: The run's summary. That of a sweep's trial has the key "trial".

    Raises:
        QpipeError: If the run has no such metric.
    """
    values = _collect_values(summary)
    for name in list_objective_names(objective):
        if name not in values:
            scope = " that a sweep may tune on" if "trial" in summary else ""
            raise QpipeError(f"objective: there is no metric '{name}'{scope}. {format_suggestion(name, values)}")
    return values[objective] if isinstance(objective, str) else [values[name] for name in objective]


def _collect_values(summary: Mapping[str, Any]) -> dict[str, float]:
    """Return every value that an objective may name."""
    final_validation = find_final_validation(summary)
    values: dict[str, float | None] = {}
    for node_name, node in summary["stages"].items():
        metrics = node["metrics"]
        if node.get("uses") == "validate":
            metrics, accuracy = _read_validation(node, is_trial="trial" in summary)
            if node_name == final_validation:
                values["accuracy"] = accuracy
                values |= {alias: metrics.get(name) for alias, name in _METRICS_BY_ALIAS.items()}
        values |= {f"{node_name}.{name}": value for name, value in metrics.items()}
    return {name: value for name, value in values.items() if value is not None}


def _read_validation(node: Mapping[str, Any], is_trial: bool) -> tuple[dict[str, float | None], float | None]:
    """Return the metrics of a `validate` node, and its accuracy. A trial's hold nothing from validation images."""
    review_path = node["files"].get("review")
    review = read_review(Path(review_path).parent) if review_path else {}
    gated_metric = find_gated_metric(node["metrics"], review)
    score = get_score(node["metrics"], gated_metric, SELECTION_PREFIX if is_trial else "")
    accuracy = score.accuracy if score else None
    if not is_trial:
        return node["metrics"], accuracy

    metrics = {
        name: value
        for name, value in node["metrics"].items()
        if name != OUTPUT_ERROR.name and not is_validation_score(name)
    }
    for name, value in node["metrics"].items():
        if name.startswith(SELECTION_PREFIX):
            metrics[name.removeprefix(SELECTION_PREFIX)] = value
    return metrics, accuracy


def _get_metric_name(objective_name: str) -> str:
    return objective_name.partition(".")[2] or objective_name


def _remove_prefixes(metric_name: str) -> str:
    for prefix in _VALIDATION_PREFIXES:
        metric_name = metric_name.removeprefix(prefix)
    return metric_name
