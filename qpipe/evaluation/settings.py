"""How a model is scored and timed."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from qpipe._utils.errors import QpipeError, format_suggestion
from qpipe._utils.settings import Settings
from qpipe.tasks.metrics import UserMetric, get_user_metrics
from qpipe.tasks.registry import get_task_class
from qpipe.tasks.task import Metric

_TIMEOUT_FACTOR = 15  # a larger one outlasts longer disturbances, and delays the verdict on a machine that stays busy


class EvaluationSettings(Settings):
    """The settings that `evaluate_model` and the `validate` stage share."""

    metric: str | None = Field(
        default=None, description="The metric that `drop` is measured in; by default the task's first."
    )
    batch_size: PositiveInt = Field(default=1, description="The batch size that the files are timed at.")
    threads: PositiveInt | None = Field(
        default=None, description="The runtime's threads; by default the physical cores that this job may use."
    )
    seconds: NonNegativeFloat = Field(default=2.0, description="The minimum duration of the timing; 0 turns it off.")
    timeout_seconds: PositiveFloat | None = Field(
        default=None,
        description="When the timing stops even if its interval is still wide; by default 15 times `seconds`.",
    )

    def get_timeout_seconds(self) -> float:
        """Return `timeout_seconds`, or its default."""
        return self.timeout_seconds or _TIMEOUT_FACTOR * self.seconds

    @model_validator(mode="after")
    def _check_timeout(self) -> Self:
        if self.get_timeout_seconds() < self.seconds:
            raise ValueError(f"timeout_seconds={self.timeout_seconds:g} is less than seconds={self.seconds:g}")
        return self


def select_user_metrics(task_name: str | None, metric_name: str | None) -> list[UserMetric]:
    """Return the users' metrics of a task. Models without a task differ too much to share one, so it must be named."""
    user_metrics = [user_metric for user_metric in get_user_metrics() if user_metric.task == task_name]
    return [user_metric for user_metric in user_metrics if task_name or user_metric.metric.name == metric_name]


def select_metric(task_name: str | None, metric_name: str | None, has_labels: bool) -> Metric | None:
    """Return the metric that `drop` is measured in, or None if there is nothing to score.

    Args:
        task_name: The model's task.
        metric_name: The setting `metric`. QpipeError is raised if that metric cannot be measured.
        has_labels: Whether the data has targets for the model.
    """
    metrics = [*get_task_class(task_name).metrics]
    metrics += [user_metric.metric for user_metric in select_user_metrics(task_name, metric_name)]
    if metric_name is None:
        return metrics[0] if metrics and has_labels else None
    metrics_by_name = {metric.name: metric for metric in metrics}
    if metric_name not in metrics_by_name:
        owner = f"the task {task_name}" if task_name else "a model without output roles"
        advice = format_suggestion(metric_name, metrics_by_name) or "Set model.outputs, or register the metric."
        raise QpipeError(f"metric: {owner} has no metric '{metric_name}'. {advice}")
    if not has_labels:
        raise QpipeError(f"metric={metric_name} needs labels, and the data has none for this model.")
    return metrics_by_name[metric_name]
