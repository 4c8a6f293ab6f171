"""The part of a node's cache key that the user's tasks, metrics, targets and hardware decide."""

import json
from typing import Any

from qpipe.cli.config import Config
from qpipe.data.dataset import Dataset
from qpipe.hardware.registry import get_hardware
from qpipe.pipeline.code_digests import describe_code
from qpipe.pipeline.dag import SOURCE, Node
from qpipe.pipeline.result import Result
from qpipe.targets.target import get_target
from qpipe.tasks.metrics import get_user_metrics
from qpipe.tasks.registry import find_tasks_for_dataset, get_task_class


def describe_plugins(config: Config, dataset: Dataset, node: Node, source_result: Result) -> list[Any]:
    """Return plain data for the plug-ins that `node` can use. One that is registered but unused does not count.

    Args:
        config: The run's configuration.
        dataset: The run's data, whose labels decide the task of a model that states none.
        node: The node whose key is computed.
        source_result: The result of the node that loads the model. It is empty if `node` is that node.
    """
    if node.name == SOURCE:
        return [describe_code([get_task_class(config.model.task), *find_tasks_for_dataset(dataset)])]
    task_name = _read_task_name(source_result)
    definitions: list[Any] = [get_task_class(task_name)]
    options: list[Any] = []
    dependencies = node.stage.get_dependencies(node.settings)
    if "data" in dependencies:
        for user_metric in get_user_metrics():
            if user_metric.task == task_name:
                definitions += [user_metric.function, user_metric.reduce]
                options.append(repr(user_metric.metric))
    if "target" in dependencies:
        definitions.append(type(get_target(config.run.target)))
    if "machine" in dependencies:
        definitions.append(type(get_hardware()))
        options.append(config.hardware.model_dump(mode="json"))
    return [describe_code(definitions), options]


def _read_task_name(source_result: Result) -> str | None:
    """Return the task of the saved model. Loading the model would import torch."""
    document = json.loads((source_result.files["model"] / "graph.json").read_bytes())
    return document["signature"]["task"]
