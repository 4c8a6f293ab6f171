"""Keeps masked weights at zero during training, and advances a gradual pruning schedule (Zhu and Gupta, 2017)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qpipe.ir.layers import reshape_for_broadcast
from qpipe.ir.model import Model
from qpipe.pruning.importance import LossFunction
from qpipe.pruning.removal import mask_model
from qpipe.pruning.settings import PruneSettings

_SCHEDULE_FRACTION = 0.6  # of the training steps. A longer schedule prunes more gently, but leaves less for recovery.
_SCHEDULE_STEP_COUNT = 10  # each step scores all channels again


class MaskEnforcer:
    """A training constraint, which is called after each optimizer step."""

    def __init__(self, losses: LossFunction, synchronize_model: Callable[[Model], None] = lambda _: None) -> None:
        """Create the constraint.

        Args:
            losses: The losses for Taylor importance in a pruning schedule.
            synchronize_model: Gives a model the same masks in all the processes that train it.
        """
        self._losses = losses
        self._synchronize_model = synchronize_model
        self._completed_step_count = 0
        self._zero_masks: dict[str, Tensor] = {}

    def start(self, model: Model, progress: float) -> None:
        """Read the masks of `model`, whose training has completed the fraction `progress` of its steps."""
        self._completed_step_count = _count_due_steps(progress)
        self._zero_masks = _create_zero_masks(model)

    def __call__(self, model: Model, average: Model, progress: float) -> None:
        """Zero the masked weights of `model` and of its moving `average`, and prune further if a step is due."""
        self._zero_masked_weights(model)
        plan = model.history.pending_pruning
        due_step_count = _count_due_steps(progress)
        if plan and due_step_count > self._completed_step_count:
            self._advance_schedule(model, plan, due_step_count)
            average.history = model.history
            self.start(model, progress)
        if average is not model:
            self._zero_masked_weights(average)

    def _advance_schedule(self, model: Model, plan: dict[str, Any], step_count: int) -> None:
        settings = PruneSettings.parse(plan["settings"])
        budget_fraction = step_count / _SCHEDULE_STEP_COUNT
        if settings.schedule != "linear":
            budget_fraction = 1 - (1 - budget_fraction) ** 3
        model.eval()
        mask_model(model, settings, plan["target"], budget_fraction, self._losses, plan.get("widths"))
        if step_count == _SCHEDULE_STEP_COUNT:
            model.history = model.history.replace(pending_pruning=None)
        self._synchronize_model(model)
        model.train()

    @torch.no_grad()
    def _zero_masked_weights(self, model: Model) -> None:
        if not self._zero_masks:
            return
        for name, tensor in model.named_tensors():
            if name in self._zero_masks:
                tensor.masked_fill_(self._zero_masks[name], 0)


def _count_due_steps(progress: float) -> int:
    return min(int(progress / _SCHEDULE_FRACTION * _SCHEDULE_STEP_COUNT), _SCHEDULE_STEP_COUNT)


def _create_zero_masks(model: Model) -> dict[str, Tensor]:
    """Return, by tensor name, a mask that broadcasts to the tensor and is True where it must stay zero."""
    zero_masks = {}
    if model.history.sparse:
        zero_masks = {name: weight == 0 for name, weight in model.named_parameters() if weight.dim() > 1}
    tensors = dict(model.named_tensors())
    for name, indices_by_axis in model.history.masks.items():
        tensor = tensors[name]
        zero_mask = zero_masks.get(name, torch.zeros((), dtype=torch.bool, device=model.device))
        for axis, indices in indices_by_axis.items():
            axis_mask = torch.zeros(tensor.shape[axis], dtype=torch.bool)
            axis_mask[indices] = True
            zero_mask = zero_mask | reshape_for_broadcast(axis_mask.to(model.device), axis, tensor.dim())
        zero_masks[name] = zero_mask
    return zero_masks
