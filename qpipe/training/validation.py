"""Scores a model in eval mode while it trains. Each rank passes its own batches, and all get the overall result."""

from collections.abc import Iterable

import numpy as np
import torch
from torch.profiler import record_function

from qpipe.ir.model import Model
from qpipe.tasks.loading import Batch
from qpipe.tasks.metrics import UserMetric
from qpipe.tasks.registry import get_task, map_outputs_by_role
from qpipe.training.objective import Objective
from qpipe.training.process_group import ProcessGroup


@torch.no_grad()
def compute_metrics(model: Model, batches: Iterable[Batch], process_group: ProcessGroup) -> dict[str, float]:
    """Return the metrics of the model's task over the batches of all ranks."""
    task = get_task(model.signature)
    records = []
    with record_function("evaluation"):
        for batch in batches:
            outputs = model.run([tensor.to(model.device) for tensor in batch.inputs])
            records += task.create_records(map_outputs_by_role(model.signature, outputs), batch)
        records_by_rank = process_group.gather_values(records)
        return task.compute_metrics([record for rank_records in records_by_rank for record in rank_records])


@torch.no_grad()
def compute_user_metric(
    model: Model, user_metric: UserMetric, batches: Iterable[Batch], process_group: ProcessGroup
) -> float:
    """Return a metric from `register_metric` over the batches of all ranks."""
    values = []
    with record_function("evaluation"):
        for batch in batches:
            batch = batch.to(model.device)
            outputs = map_outputs_by_role(model.signature, model.run(batch.inputs))
            batch_values = torch.as_tensor(user_metric.function(outputs, batch.targets), dtype=torch.float64)
            values += torch.atleast_1d(batch_values)[: len(batch.samples)].tolist()
    values_by_rank = process_group.gather_values(values)
    return float(user_metric.reduce(np.array([value for rank_values in values_by_rank for value in rank_values])))


@torch.no_grad()
def compute_mean_loss(objective: Objective, batches: Iterable[Batch], process_group: ProcessGroup) -> float:
    """Return the mean of `objective` over the samples of all ranks."""
    loss_sum = 0.0
    sample_count = 0
    with record_function("evaluation"):
        for batch in batches:
            loss_sum += objective(batch.to(objective.student.device)).item() * len(batch.samples)
            sample_count += len(batch.samples)
    return sum(process_group.gather_values(loss_sum)) / sum(process_group.gather_values(sample_count))
