"""The hyperparameters that a run uses: the user's settings, with defaults for those left unset."""

import math
from typing import Any

from qpipe._utils.settings import Settings
from qpipe.data.settings import Augmentation
from qpipe.ir.model import Model
from qpipe.tasks.registry import get_task
from qpipe.training.settings import OptimizerName, TrainSettings

# Larger factors adapt a trained model sooner, and lose more of what it has learned.
_FINE_TUNING_LR_FACTOR = 0.2
_QAT_LR_FACTOR = 0.01
_QAT_EPOCH_DIVISOR = 10
_ADAMW_WEIGHT_DECAY = 0.05
# SGD's usual values, relative to AdamW's.
_SGD_LR_FACTOR = 10.0
_SGD_WEIGHT_DECAY_FACTOR = 0.01


class Schedule(Settings):
    """A run's resolved hyperparameters. A model's history keeps its last float schedule, from which QAT derives."""

    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    ema: bool
    augment: Augmentation
    # The fields of `augment` that can change an image's class, and that neither the user nor a probe has decided.
    undecided_augmentations: tuple[str, ...] = ()
    optimizer: OptimizerName = "adamw"

    def replace(self, **changes: Any) -> Schedule:
        """Return a validated copy with the fields in `changes` replaced."""
        return self.parse({**dict(self), **changes})

    def set_augmentations(self, values: dict[str, Any]) -> Schedule:
        """Return a copy in which the fields of `augment` that `values` names are set, and so decided."""
        return self.replace(
            augment=self.augment.model_dump() | values,
            undecided_augmentations=[name for name in self.undecided_augmentations if name not in values],
        )


def create_schedule(settings: TrainSettings, model: Model, sample_count: int) -> Schedule:
    """Fill in unset `settings`: from the task for a float model, and from the model's float schedule for QAT."""
    schedule = _create_float_defaults(model, sample_count)
    if model.history.target:
        float_schedule = Schedule.parse(model.history.float_training) if model.history.float_training else schedule
        schedule = _derive_qat_defaults(float_schedule)

    epochs = max(1, round(settings.longer * schedule.epochs))
    if isinstance(settings.epochs, int):
        epochs = settings.epochs
    elif settings.epochs == "as_needed" and model.history.trained:
        epochs = 0
    schedule = schedule.replace(epochs=epochs)
    if settings.optimizer:
        learning_rate, weight_decay = convert_hyperparameters(schedule, settings.optimizer)
        schedule = schedule.replace(optimizer=settings.optimizer, lr=learning_rate, weight_decay=weight_decay)
    if settings.augment:
        schedule = schedule.set_augmentations(settings.augment.model_dump(exclude_unset=True))
    overrides = settings.model_dump(include={"batch_size", "lr", "weight_decay", "ema"}, exclude_none=True)
    return schedule.replace(**overrides)


def get_batch_size(settings: TrainSettings, model: Model) -> int:
    """Return the schedule's batch size, which does not depend on the data."""
    return create_schedule(settings, model, sample_count=1).batch_size


def convert_hyperparameters(schedule: Schedule, optimizer: OptimizerName) -> tuple[float, float]:
    """Return the learning rate and weight decay for `optimizer` that correspond to those of the schedule's own."""
    exponent = (optimizer == "sgd") - (schedule.optimizer == "sgd")
    return schedule.lr * _SGD_LR_FACTOR**exponent, schedule.weight_decay * _SGD_WEIGHT_DECAY_FACTOR**exponent


def _create_float_defaults(model: Model, sample_count: int) -> Schedule:
    defaults = get_task(model.signature).training_defaults
    min_epochs, max_epochs = defaults.epoch_range
    epochs = math.ceil(defaults.image_count / sample_count)
    schedule = Schedule(
        epochs=min(max(epochs, min_epochs), max_epochs),
        batch_size=defaults.batch_size,
        lr=defaults.learning_rate * (_FINE_TUNING_LR_FACTOR if model.history.trained else 1),
        weight_decay=_ADAMW_WEIGHT_DECAY,
        ema=True,
        augment=Augmentation(),
        undecided_augmentations=("flip", "hsv", "scale"),
    )
    return schedule.set_augmentations(model.history.augmentation)


def _derive_qat_defaults(float_schedule: Schedule) -> Schedule:
    return float_schedule.set_augmentations({"mosaic": 0.0}).replace(
        epochs=max(1, round(float_schedule.epochs / _QAT_EPOCH_DIVISOR)),
        lr=float_schedule.lr * _QAT_LR_FACTOR,
        optimizer="adamw" if float_schedule.optimizer == "muon" else float_schedule.optimizer,
        weight_decay=0.0,
        ema=False,
    )
