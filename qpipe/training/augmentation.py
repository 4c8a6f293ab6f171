"""Decides from the training data which of the default augmentations keep an image's class.

A flip turns `b` into `d`, colour jitter a pale class into a dark one, and scaling a small one into a large one. Unless
the user sets them, these three are off until a model tells the classes apart. Each is then enabled unless that model
assigns the augmented views of one class to another class. Where the evidence stays inconclusive, it gets half strength.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from qpipe._utils.progress import console
from qpipe.data.settings import Augmentation
from qpipe.ir.model import Model
from qpipe.training.class_probe import MAX_CLASS_COUNT, NO_AUGMENTATION, ClassProbe, Trial, count_confusions
from qpipe.training.data import TrainingData
from qpipe.training.objective import create_user_loss
from qpipe.training.process_group import ProcessGroup
from qpipe.training.schedule import Schedule
from qpipe.training.settings import TrainSettings

_MOSAIC_EPOCH_FRACTION = 0.8  # the last epochs have no mosaics, to end on images like those that are scored

# Fractions of a class's trials that go to one other class. Lower thresholds detect subtler conflicts, and also blame
# augmentations that the model merely has not seen yet.
_MAX_LEARNED_CONFUSION = 0.25  # of plain views, for a class that counts as learned
_MIN_SUSPECT_CONFUSION = 0.3  # of augmented views; random jitter moves at most half of them in one direction
_MIN_MIRRORED_CONFUSION = 0.6  # of flipped views; a class that is another's mirror image moves nearly all
_MIN_CONFUSION_COUNT = 4  # fewer trials are no evidence
# Below this recall on plain views, a class lies so near another that any unfamiliar view moves it.
_MIN_RELIABLE_RECALL = 0.9

# A model that still confuses some classes decides once this fraction of the epochs has passed, if its accuracy is this
# far from chance towards 1. Waiting longer gives better evidence, and leaves fewer augmented epochs.
_DEADLINE_FRACTION = 1 / 3
_MIN_ACCURACY_ABOVE_CHANCE = 0.4


class _Confusion(NamedTuple):
    fraction: float
    true_class: int
    predicted_class: int


class AugmentationPolicy:
    """Gives each epoch's augmentation. Every rank must make the same calls, and gets rank 0's decisions.

    Attributes:
        schedule: The run's schedule, with the decisions so far.
    """

    def __init__(
        self,
        schedule: Schedule,
        student: Model,
        data: TrainingData,
        settings: TrainSettings,
        seed: int,
        process_group: ProcessGroup,
    ) -> None:
        self.schedule = schedule
        self._process_group = process_group
        self._class_names = student.signature.classes or ()
        # Only a class label can contradict an augmented image: a teacher sees the same view as its student.
        learns_classes = data.image_samples and data.has_labels and settings.label_weight != 0 and self._class_names
        self._probe: ClassProbe | None = None
        if schedule.undecided_augmentations and learns_classes and process_group.rank == 0:
            user_loss = create_user_loss(settings.loss, student.device)
            probe = ClassProbe(data.image_samples, student.signature, seed, user_loss)
            if len(probe.classes) > 1 and probe.has_loss(student):
                self._probe = probe
        self._has_probe: bool = process_group.broadcast_value(self._probe is not None)

    def get_augmentation(self, epoch: int) -> Augmentation:
        """Return the augmentation of `epoch`, which counts from 1."""
        disabled_names = list(self.schedule.undecided_augmentations) if self._has_probe else []
        if epoch > _MOSAIC_EPOCH_FRACTION * self.schedule.epochs:
            disabled_names.append("mosaic")
        return self.schedule.augment.model_copy(update=NO_AUGMENTATION.model_dump(include=set(disabled_names)))

    def probe_before_training(self, models: Sequence[Model]) -> None:
        """Try to decide with each of `models` that is already trained. Too many classes are not probed at all."""
        decisions = {}
        if self._probe is not None and len(self._probe.classes) > MAX_CLASS_COUNT:
            decisions = self._get_defaults(halve_flip=True)
        self._apply_decisions(decisions)
        for model in models:
            if model.history.trained:
                self._update_schedule(model, is_past_deadline=True)
        if self._has_probe and self.schedule.undecided_augmentations:
            names = ", ".join(self.schedule.undecided_augmentations)
            console.print(f"  augment: no {names} until the model tells the classes apart")

    def probe_after_epoch(self, model: Model, epoch: int) -> None:
        """Try to decide with the partly trained `model`, at doubling intervals."""
        deadline = int(_DEADLINE_FRACTION * self.schedule.epochs)
        is_power_of_two = epoch.bit_count() == 1
        if epoch < self.schedule.epochs and (is_power_of_two or epoch == deadline):
            self._update_schedule(model, is_past_deadline=epoch >= deadline)

    def _update_schedule(self, model: Model, is_past_deadline: bool) -> None:
        if not (self._has_probe and self.schedule.undecided_augmentations):
            return
        decisions = {}
        if self._probe is not None:
            decisions = self._decide_augmentations(self._probe, model.copy(share_tensors=True), is_past_deadline)
        self._apply_decisions(decisions)

    def _apply_decisions(self, decisions: dict[str, Any]) -> None:
        decisions = self._process_group.broadcast_value(decisions)
        self.schedule = self.schedule.set_augmentations(decisions)
        if decisions:
            console.print("  augment: " + "  ".join(f"{name}={value}" for name, value in decisions.items()))

    def _decide_augmentations(self, probe: ClassProbe, model: Model, is_past_deadline: bool) -> dict[str, Any]:
        """Return a value for each undecided augmentation of which `model` gives enough evidence."""
        if not probe.has_loss(model):
            return {}
        plain_predictions = probe.predict_classes(model, NO_AUGMENTATION)
        recalls = _compute_recalls(plain_predictions)
        is_learned = _find_worst_confusion(plain_predictions, min_count=1).fraction <= _MAX_LEARNED_CONFUSION
        if not is_learned and not (is_past_deadline and _is_above_chance(recalls)):
            return {}

        def predict_augmented_classes(names: Sequence[str]) -> dict[Trial, int]:
            """Return the predictions for the trials whose plain view is assigned correctly."""
            values = {name: 1.0 if name == "flip" else getattr(self.schedule.augment, name) for name in names}
            predictions = probe.predict_classes(model, NO_AUGMENTATION.model_copy(update=values))
            return {
                trial: predicted_class
                for trial, predicted_class in predictions.items()
                if plain_predictions.get(trial) == trial.true_class
            }

        # Classes that are still confused, or that have few trials, may yet be mirror images.
        min_trial_count = min(counts.total() for counts in count_confusions(plain_predictions).values())
        decisions = self._get_defaults(halve_flip=not is_learned or min_trial_count < _MIN_CONFUSION_COUNT)
        # On ordinary data, one pass with all the augmentations together clears them all.
        names = self.schedule.undecided_augmentations
        if _find_worst_confusion(predict_augmented_classes(names)).fraction < _MIN_SUSPECT_CONFUSION:
            return decisions
        for name in names:
            predictions = predict_augmented_classes([name])
            conflict = _find_conflict(name, predictions, recalls)
            if conflict:
                console.print(
                    f"  augment.{name} turns '{self._class_names[conflict.true_class]}' into "
                    f"'{self._class_names[conflict.predicted_class]}' in {conflict.fraction:.0%} of the images tried"
                )
                decisions[name] = getattr(NO_AUGMENTATION, name)
            elif _find_worst_confusion(predictions).fraction >= _MIN_SUSPECT_CONFUSION:
                if is_past_deadline:
                    decisions[name] = _halve_strength(getattr(self.schedule.augment, name))
                else:
                    del decisions[name]
        return decisions

    def _get_defaults(self, halve_flip: bool) -> dict[str, Any]:
        defaults = {name: getattr(self.schedule.augment, name) for name in self.schedule.undecided_augmentations}
        if halve_flip and "flip" in defaults:
            defaults["flip"] = _halve_strength(defaults["flip"])
        return defaults


def _halve_strength(value: Any) -> Any:
    """Return the setting for inconclusive evidence. Most views then keep their class, so it remains learnable."""
    return tuple(gain / 2 for gain in value) if isinstance(value, tuple) else value / 2


def _find_conflict(name: str, predictions: dict[Trial, int], recalls: dict[int, float]) -> _Confusion | None:
    """Return the confusion that shows that the augmentation `name` changes a class, if there is one."""
    if name == "flip":
        confusion = _find_worst_confusion(predictions)
        return confusion if confusion.fraction >= _MIN_MIRRORED_CONFUSION else None
    reliable_predictions = {
        trial: predicted_class
        for trial, predicted_class in predictions.items()
        if recalls[trial.true_class] >= _MIN_RELIABLE_RECALL
    }
    confusion = _find_worst_confusion(reliable_predictions)
    return confusion if confusion.fraction >= _MIN_SUSPECT_CONFUSION else None


def _find_worst_confusion(predictions: dict[Trial, int], min_count: int = _MIN_CONFUSION_COUNT) -> _Confusion:
    """Return the largest fraction of a class's trials, at least `min_count` of them, that go to one other class."""
    confusions = [
        _Confusion(count / counts.total(), true_class, predicted_class)
        for true_class, counts in count_confusions(predictions).items()
        for predicted_class, count in counts.items()
        if predicted_class != true_class and count >= min_count
    ]
    return max(confusions, default=_Confusion(0.0, 0, 0))


def _compute_recalls(predictions: dict[Trial, int]) -> dict[int, float]:
    confusions = count_confusions(predictions)
    return {true_class: counts[true_class] / counts.total() for true_class, counts in confusions.items()}


def _is_above_chance(recalls: dict[int, float]) -> bool:
    chance = 1 / len(recalls)
    return fmean(recalls.values()) >= chance + _MIN_ACCURACY_ABOVE_CHANCE * (1 - chance)
