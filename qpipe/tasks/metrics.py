"""Metrics that users add to a task. `validate` and `evaluate_model` report them, and gates can name them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qpipe._utils.errors import ConfigError
from qpipe.tasks.task import Metric, Outputs

type MetricFunction = Callable[[Outputs, Any], Any]
type Reduction = Callable[[NDArray[np.float64]], Any]

_VALID_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")  # usable in an objective and as an MLflow key
_RESERVED_NAME = re.compile(
    r"(baseline|selection|simulated|drop|speedup|latency_ms)(_.*)?|.*_gate_missed"
    r"|accuracy|latency|size|loss|size_mb|output_error|integer_share|timing_unconverged|max_drop_unmeasured"
)


@dataclass(frozen=True)
class UserMetric:
    """A metric, and the functions that compute it."""

    metric: Metric
    task: str | None
    function: MetricFunction
    reduce: Reduction


_USER_METRICS: dict[str, UserMetric] = {}


def register_metric[Function: MetricFunction](
    name: str,
    *,
    task: str | None,
    higher_is_better: bool = True,
    reduce: Reduction = np.mean,
    title: str | None = None,
    default_max_drop: float = 0.01,
) -> Callable[[Function], Function]:
    """Return a decorator that registers `function(outputs, targets)` as a metric.

    The function gets one batch: `outputs` is a dict of tensors by role, or by name where an output has no role, and
    `targets` is what a user's loss gets. It returns one value, or one row of values, for each example.

    Args:
        name: The key among the metrics, and the value of `stages.validate.metric` that gates on it.
        task: The task whose models it scores. None stands for models without a task: `targets` is then the whole of
            the user's batch, and the metric is computed only where `metric` names it.
        higher_is_better: The direction in which `drop` is measured.
        reduce: Computes the score from the array of all examples' values.
        title: How reports show it. By default it is `name`.
        default_max_drop: What `max_drop=auto` allows, in the metric's own unit.
    """
    from qpipe.tasks.registry import get_metrics, get_task_class

    if not _VALID_NAME.fullmatch(name):
        raise ConfigError(f"metric '{name}': a name starts with a letter, and has only letters, digits and `_`.")
    if _RESERVED_NAME.fullmatch(name) or (name in get_metrics() and name not in _USER_METRICS):
        raise ConfigError(f"metric '{name}': qpipe already reports a metric of that name. Choose another.")
    get_task_class(task)  # raises for an unknown task
    metric = Metric(name, title or name, higher_is_better, None, None, default_max_drop)

    def register_function(function: Function) -> Function:
        existing = _USER_METRICS.get(name)
        # The same module may register a name again, as a notebook cell or a reload does.
        if existing and existing.function.__module__ != function.__module__:
            raise ConfigError(f"metric '{name}' is already registered by {existing.function.__module__}.")
        _USER_METRICS[name] = UserMetric(metric, task, function, reduce)
        return function

    return register_function


def get_user_metrics() -> list[UserMetric]:
    """Return the metrics that `register_metric` has added, for every task."""
    return list(_USER_METRICS.values())
