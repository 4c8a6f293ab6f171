"""One optimizer step, from batches to the averaged model. Nothing here synchronizes with the device."""

from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.profiler import record_function

from qpipe.ir.model import Model
from qpipe.tasks.loading import Batch
from qpipe.tasks.user_batches import count_rows
from qpipe.training.ema import ModelEma
from qpipe.training.objective import Objective
from qpipe.training.optimizer import GroupedOptimizer
from qpipe.training.precision import has_bf16
from qpipe.training.process_group import ProcessGroup
from qpipe.training.schedule import Schedule
from qpipe.training.settings import TrainSettings


class StepRunner:
    """Updates `student` in place, one step of `step_count` at a time."""

    def __init__(
        self,
        student: Model,
        teacher: Model | None,
        schedule: Schedule,
        settings: TrainSettings,
        step_count: int,
        process_group: ProcessGroup,
    ) -> None:
        self.student = student
        self.optimizer = GroupedOptimizer(student, schedule, settings, step_count)
        self.objective = Objective(student, teacher, settings, _should_use_bf16(settings, student))
        self.ema = ModelEma(student, step_count) if schedule.ema else None
        self._parallel_objective = process_group.wrap_module(self.objective)
        self._range_freeze_step = _get_range_freeze_step(settings, step_count)
        self._is_batch_norm_frozen = settings.batchnorm == "frozen"
        self._batch_size = schedule.batch_size

    @property
    def output_model(self) -> Model:
        """The model that training delivers: the moving average if there is one, or else the student."""
        return self.ema.model if self.ema else self.student

    def run_step(self, batches: Iterator[Batch], batch_count: int, step: int) -> tuple[Tensor, Tensor]:
        """Take step number `step` on the next `batch_count` batches. Return their mean loss and the gradient norm."""
        if step >= self._range_freeze_step:
            for parameter in self.optimizer.range_parameters:
                parameter.requires_grad_(False)
        losses = []
        for batch_index in range(batch_count):
            batch = next(batches).to(self.student.device)
            # A loader's last batch may have one row, whose unbiased variance can be NaN.
            is_single_row_remainder = count_rows(batch.inputs) == 1 and self._batch_size > 1
            self.student.frozen_batch_norm = self._is_batch_norm_frozen or is_single_row_remainder
            # DDP only has to average the gradients once they are all accumulated.
            is_last_batch = batch_index == batch_count - 1
            defer_synchronization = getattr(self._parallel_objective, "no_sync", nullcontext)
            with nullcontext() if is_last_batch else defer_synchronization():
                loss = self._parallel_objective(batch) / batch_count
                with record_function("backward"):
                    loss.backward()
            losses.append(loss.detach())
        with record_function("optimizer"):
            gradient_norm = self.optimizer.update_parameters(step)
            if self.ema:
                self.ema.update(step + 1)
        return torch.stack(losses).sum(), gradient_norm


def _should_use_bf16(settings: TrainSettings, student: Model) -> bool:
    if settings.precision != "auto":
        return settings.precision == "bf16"
    # bfloat16 changes a fifth of the integer codes, so QAT only uses it on request.
    return not student.history.target and has_bf16(student.device)


def _get_range_freeze_step(settings: TrainSettings, step_count: int) -> int:
    if settings.freeze_ranges is None:
        return step_count
    if isinstance(settings.freeze_ranges, float):
        return round(settings.freeze_ranges * step_count)
    return settings.freeze_ranges
