"""Tracks the epoch in which the watched metric was best."""

import math

from qpipe._utils.errors import QpipeError
from qpipe.evaluation.settings import select_user_metrics
from qpipe.ir.model import Model
from qpipe.ir.signature import ModelSignature
from qpipe.tasks.registry import get_task

LOSS_METRIC = "loss"


def get_watch_direction(watch: str, signature: ModelSignature, has_labels: bool) -> int:
    """Return 1 if a higher value of the metric `watch` is better, or -1. Raises QpipeError if it cannot be measured."""
    directions = {LOSS_METRIC: -1}
    if has_labels:
        user_metrics = [user_metric.metric for user_metric in select_user_metrics(signature.task, watch)]
        for metric in (*get_task(signature).metrics, *user_metrics):
            directions[metric.name] = 1 if metric.higher_is_better else -1
    if watch not in directions:
        raise QpipeError(f"watch: this model and data have no '{watch}'. Choose from: {', '.join(directions)}.")
    return directions[watch]


class BestEpochTracker:
    """Keeps a copy of the model from the best epoch so far.

    Attributes:
        model: That copy, or None before the first `record_epoch`.
        epoch: Its epoch, counted from 1.
        score: Its metric times `direction`, so that higher is better.
    """

    def __init__(self, direction: int, patience: int | None) -> None:
        self._direction = direction
        self._patience = patience or math.inf
        self.model: Model | None = None
        self.epoch = 0
        self.score = -math.inf

    def record_epoch(self, epoch: int, model: Model, value: float) -> None:
        score = -math.inf if math.isnan(value) else self._direction * value
        if self.model is None or score > self.score:
            self.model = model.copy()
            self.epoch = epoch
            self.score = score

    def should_stop(self, epoch: int) -> bool:
        return epoch - self.epoch >= self._patience
