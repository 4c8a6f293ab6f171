"""What a step minimizes: a loss against the labels, and one against a teacher."""

import copy
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from qpipe._utils.errors import QpipeError
from qpipe._utils.user_code import call_target
from qpipe.ir.model import Model
from qpipe.ir.signature import ModelSignature
from qpipe.ir.structure import unflatten_structure
from qpipe.tasks.loading import Batch
from qpipe.tasks.registry import get_task, map_outputs_by_role
from qpipe.training.features import compute_feature_loss, select_feature_layers
from qpipe.training.precision import MixedPrecisionRunner
from qpipe.training.schedule import get_batch_size
from qpipe.training.settings import TrainSettings

type UserLoss = Callable[[ModelSignature, Sequence[Tensor], Batch], Tensor]  # of a model's flat outputs


class Objective(nn.Module):
    """Maps a batch to the student's loss. Its parameters are the student's alone, so DDP can wrap it."""

    def __init__(self, student: Model, teacher: Model | None, settings: TrainSettings, use_bf16: bool = False) -> None:
        super().__init__()
        self.student = student
        self._settings = settings
        self._label_weight = 1.0 if settings.label_weight is None else settings.label_weight
        self._task = get_task(student.signature)
        self._user_loss = create_user_loss(settings.loss, student.device)
        self._student_runner = MixedPrecisionRunner(student, use_bf16)
        self._teacher_runner = None if teacher is None else MixedPrecisionRunner(teacher, use_bf16)
        self._feature_layers: set[str] = set()
        if teacher is not None and settings.feature_weight:
            self._feature_layers = select_feature_layers(student, teacher, get_batch_size(settings, student))

    def forward(self, batch: Batch) -> Tensor:
        with record_function("student"):
            outputs, features = self._student_runner.run_model(batch.inputs, self._feature_layers)
        terms = self._compute_label_terms(outputs, batch) + self._compute_teacher_terms(outputs, features, batch)
        if not terms:
            raise QpipeError(
                "There is nothing to learn from: the data has no labels that the model has a loss for, or "
                "`label_weight` is 0. Set `teacher` to a trained model, or `loss` to your own."
            )
        return torch.stack(terms).sum()

    def _compute_label_terms(self, outputs: list[Tensor], batch: Batch) -> list[Tensor]:
        if not self._label_weight:
            return []
        signature = self.student.signature
        with record_function("loss"):
            loss: Tensor | None
            if self._user_loss:
                loss = self._user_loss(signature, outputs, batch)
            else:
                loss = self._task.compute_loss(map_outputs_by_role(signature, outputs), batch)
        return [] if loss is None else [self._label_weight * loss]

    def _compute_teacher_terms(self, outputs: list[Tensor], features: dict[str, Tensor], batch: Batch) -> list[Tensor]:
        if self._teacher_runner is None:
            return []
        with record_function("teacher"), torch.no_grad():
            teacher_outputs, teacher_features = self._teacher_runner.run_model(batch.inputs, self._feature_layers)
        with record_function("distillation"):
            output_loss = self._task.compute_distillation_loss(
                map_outputs_by_role(self.student.signature, outputs),
                map_outputs_by_role(self._teacher_runner.model.signature, teacher_outputs),
            )
            terms = [self._settings.teacher_weight * output_loss]
            if features:
                terms.append(self._settings.feature_weight * compute_feature_loss(features, teacher_features))
        return terms


def create_user_loss(loss: dict[str, Any] | Callable[..., Any] | None, device: torch.device) -> UserLoss | None:
    """Return the `loss` setting, a dict with `_target_` or a callable, as a function of a model's flat outputs."""
    if loss is None:
        return None
    function = call_target("loss", loss["_target_"], loss, binds_functions=True) if isinstance(loss, dict) else loss
    name = loss["_target_"] if isinstance(loss, dict) else repr(loss)
    if isinstance(function, type):
        raise QpipeError(f"loss: {name} is a class. Pass an instance of it.")
    if isinstance(function, nn.Module):
        tensors = chain(function.parameters(), function.buffers())
        if any(tensor.device != device for tensor in tensors):
            function = copy.deepcopy(function).to(device)

    def compute_user_loss(signature: ModelSignature, outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        value = function(unflatten_structure(signature.results, outputs), batch.targets)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise QpipeError(f"loss: '{name}' must return a tensor of one element.")
        return value.reshape(())

    return compute_user_loss
