"""One model's metrics over a dataset, and their sampling error.

mAP's error has no formula, so every metric's comes from the delete-a-group jackknife (Kott, "The Delete-a-Group
Jackknife", 2001).
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import stdtrit
from torch import Tensor

from qpipe._utils.errors import QpipeError
from qpipe.ir.signature import ModelSignature
from qpipe.tasks.loading import Batch
from qpipe.tasks.metrics import UserMetric
from qpipe.tasks.registry import get_task, map_outputs_by_role
from qpipe.tasks.task import Metric, Outputs
from qpipe.tasks.user_batches import count_rows

_INTERVAL_QUANTILE = 0.975  # of a two-sided 95% interval


class Scores:
    """Collects the task's records and the values of users' metrics. Read its metrics only after the last batch."""

    def __init__(
        self, signature: ModelSignature, user_metrics: Sequence[UserMetric] = (), records: Sequence[Any] = ()
    ) -> None:
        self.task = get_task(signature)
        self.records = list(records)
        self._sample_count = len(records)
        self._user_metrics = {user_metric.metric.name: user_metric for user_metric in user_metrics}
        self._user_values: dict[str, list[NDArray[np.float64]]] = {name: [] for name in self._user_metrics}

    def add_batch(self, tensors: Sequence[Tensor], batch: Batch) -> None:
        """Add the model's flat outputs for a labelled `batch`."""
        outputs = map_outputs_by_role(self.task.signature, tensors)
        self.records += self.task.create_records(outputs, batch)
        self._sample_count += len(batch.samples)
        for name, user_metric in self._user_metrics.items():
            self._user_values[name].append(_call_user_metric(user_metric, outputs, batch))

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The task's metrics, and then users' metrics."""
        metrics = dict(self.task.compute_metrics(self.records))
        for name, user_metric in self._user_metrics.items():
            metrics[name] = float(user_metric.reduce(np.concatenate(self._user_values[name])))
        return metrics

    def compute_replicates(self, name: str) -> NDArray[np.float64]:
        """Return the metric `name` without each group of samples in turn. It is empty for a single sample."""
        if self._group_count < 2:
            return np.zeros(0)
        if name not in self._user_metrics:
            return np.array([metrics[name] for metrics in self._task_replicates])
        values = np.concatenate(self._user_values[name])
        groups = np.arange(len(values)) % self._group_count
        reduce = self._user_metrics[name].reduce
        return np.array([float(reduce(values[groups != group])) for group in range(self._group_count)])

    @property
    def _group_count(self) -> int:
        return min(self._sample_count, self.task.jackknife_group_count)

    @cached_property
    def _task_replicates(self) -> list[dict[str, float]]:
        return self.task.compute_jackknife_metrics(self.records, self._group_count)


def compare_scores(scores: Scores, baseline_scores: Scores, metric: Metric) -> dict[str, float]:
    """Return both models' metrics, and the `drop` in `metric` with its paired 95% interval. A worse model's is > 0."""
    metrics = dict(scores.metrics)
    for name, value in baseline_scores.metrics.items():
        metrics[f"baseline_{name}"] = value
    direction = 1 if metric.higher_is_better else -1
    drop = direction * (baseline_scores.metrics[metric.name] - scores.metrics[metric.name])
    metrics["drop"] = drop
    replicates = baseline_scores.compute_replicates(metric.name) - scores.compute_replicates(metric.name)
    if len(replicates):
        margin = compute_margin(replicates, _INTERVAL_QUANTILE)
        metrics["drop_low"] = drop - margin
        metrics["drop_high"] = drop + margin
    return metrics


def compute_margin(replicates: NDArray[np.float64], quantile: float) -> float:
    """Return the jackknife's standard error of `replicates`, times Student's t at `quantile`."""
    degrees_of_freedom = len(replicates) - 1
    standard_error = math.sqrt(degrees_of_freedom * replicates.var())
    return float(stdtrit(degrees_of_freedom, quantile)) * standard_error


def _call_user_metric(user_metric: UserMetric, outputs: Outputs, batch: Batch) -> NDArray[np.float64]:
    result = user_metric.function(outputs, batch.targets)
    values = torch.as_tensor(result, dtype=torch.float64).numpy(force=True)
    row_count = count_rows(batch.inputs)
    if values.shape[:1] != (row_count,):
        raise QpipeError(
            f"The metric '{user_metric.metric.name}' must return one value for each of the batch's {row_count} "
            f"examples, but returned the shape {list(values.shape)}."
        )
    return values[: len(batch.samples)].copy()  # a view would keep the batch's outputs in memory
