"""Registers tasks, and finds the task of a model, of output roles or of a dataset."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from qpipe._utils.errors import QpipeError, format_suggestion
from qpipe._utils.registry import Registry
from qpipe.data.dataset import Dataset
from qpipe.ir.signature import UNUSED_ROLE, ModelSignature, is_source_role
from qpipe.tasks.metrics import get_user_metrics
from qpipe.tasks.task import Metric, Task

if TYPE_CHECKING:
    from torch import Tensor

TASKS = Registry[type[Task]]("task", "qpipe.tasks")
register_task = TASKS.register


def get_task_class(name: str | None) -> type[Task]:
    """Return the task registered as `name`. A model without a task has the base class's defaults."""
    return Task if name is None else TASKS.get_plugin(name)


def get_task(signature: ModelSignature) -> Task:
    """Return the task of the model or file that has `signature`."""
    return get_task_class(signature.task)(signature)


def find_task_by_roles(roles: Sequence[str]) -> type[Task]:
    """Return the one task that the output `roles` identify, or raise QpipeError."""
    tasks = TASKS.get_plugins().values()
    role_sets = [role_set for task in tasks for role_set in task.role_sets]
    known_roles = {UNUSED_ROLE}.union(*role_sets, *(task.training_roles for task in tasks))
    for role in roles:
        if role not in known_roles and not is_source_role(role):
            raise QpipeError(f"There is no output role '{role}'. {format_suggestion(role, known_roles)}")
    matches = [task for task in tasks if any(role_set <= set(roles) for role_set in task.role_sets)]
    if len(matches) != 1:
        choices = ", ".join(f"[{','.join(sorted(role_set))}]" for role_set in role_sets)
        raise QpipeError(f"The output roles {list(roles)} must hold exactly one of: {choices}.")
    return matches[0]


def find_tasks_for_dataset(dataset: Dataset) -> list[type[Task]]:
    """Return the tasks that learn from the dataset's labels. Those that need the least of a label come first."""
    tasks = [task for task in TASKS.get_plugins().values() if has_labels_for(task, dataset)]
    return sorted(tasks, key=lambda task: len((task.label_type or object).__mro__))


def has_labels_for(task: type[Task], dataset: Dataset) -> bool:
    """Return whether `task` can be trained and scored on the labels of `dataset`."""
    if task.label_type is None or dataset.label_type is None:
        return False
    return issubclass(dataset.label_type, task.label_type)


def get_metrics() -> dict[str, Metric]:
    """Return every task's metrics by name, each task's main metric before its others, and then users' metrics."""
    metrics = [metric for task in TASKS.get_plugins().values() for metric in task.metrics]
    metrics += [user_metric.metric for user_metric in get_user_metrics()]
    return {metric.name: metric for metric in metrics}


def map_outputs_by_role(signature: ModelSignature, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return flat outputs by role, or by name where an output has no role."""
    return {output.role or output.name: tensor for output, tensor in zip(signature.outputs, tensors, strict=True)}


def get_comparable_outputs(signature: ModelSignature, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return flat outputs in the form in which the model's task measures their relative error."""
    return get_task(signature).get_comparable_outputs(tensors)
