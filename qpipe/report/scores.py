"""Reads a run's scores from its summary: which `validate` node gave the verdict, and in which metric."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qpipe.tasks.registry import get_metrics
from qpipe.tasks.task import Metric

# In a sweep, `validate` reports each score twice. The name with this prefix is measured on training images.
SELECTION_PREFIX = "selection_"
# What `validate` scores a file by when the data has no labels.
OUTPUT_ERROR = Metric("output_error", "output error", higher_is_better=False, maximum=None)

_REVIEW_FILE = "review.json"


@dataclass(frozen=True)
class Score:
    """The value of one metric."""

    metric: Metric
    value: float

    @property
    def accuracy(self) -> float:
        """The value in a form that is always maximized: one minus the value of a lower-is-better metric."""
        return self.value if self.metric.higher_is_better else 1 - self.value


def find_final_validation(summary: Mapping[str, Any]) -> str | None:
    """Return the name of the last `validate` node that has metrics, or None."""
    nodes = reversed(summary["stages"].items())
    return next((name for name, node in nodes if node.get("uses") == "validate" and node["metrics"]), None)


def read_review(node_directory: Path) -> dict[str, Any]:
    """Return the review.json of the `validate` node in `node_directory`, or an empty dict if it has none."""
    path = node_directory / _REVIEW_FILE
    return json.loads(path.read_bytes()) if path.exists() else {}


def find_gated_metric(
    values: Mapping[str, float | None], review: Mapping[str, Any], known_metrics: Mapping[str, Metric] | None = None
) -> Metric:
    """Return the metric that a `validate` node gated on, or OUTPUT_ERROR if its data had no labels.

    Args:
        values: The node's metrics.
        review: The node's review. Release 0.2.0 names no metric there, and always gated on the task's first.
        known_metrics: The tasks' metrics by name. The default is those of the registered tasks.
    """
    if known_metrics is None:
        known_metrics = get_metrics()
    name = review.get("metric") or next((name for name in known_metrics if name in values), None)
    if name is None or name == OUTPUT_ERROR.name or name not in values:
        return OUTPUT_ERROR
    # `qpipe log` imports no plug-in module, so the metric's task may be unregistered.
    return known_metrics.get(name, Metric(name, name))


def get_score(values: Mapping[str, float | None], metric: Metric, prefix: str = "") -> Score | None:
    """Return the score named `prefix` plus the name of `metric`, or None if `values` has no finite one."""
    value = values.get(prefix + metric.name)
    return None if value is None else Score(metric, value)
