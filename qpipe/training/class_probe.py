"""Measures which class a model assigns to the labelled content of augmented training images.

It needs only a loss, so it serves every task with classes. The integer tensors of a batch's `targets` are taken to be
class indices. A trial is one class in one image: all of its objects or pixels are relabelled as each class in turn, and
the class with the lowest loss is the model's choice. What the loss says of anything else, such as box positions, is the
same for each candidate and cancels.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qpipe._utils.torch_private import tree_map_only
from qpipe.data.dataset import Sample, draw_samples
from qpipe.data.settings import Augmentation
from qpipe.ir.model import Model
from qpipe.ir.signature import ModelSignature
from qpipe.tasks.loading import Batch, create_loader
from qpipe.tasks.registry import get_task, map_outputs_by_role
from qpipe.training.objective import UserLoss

NO_AUGMENTATION = Augmentation(mosaic=0, scale=0, translate=0, degrees=0, flip=0, hsv=(0, 0, 0))

# A pass takes a forward for each image, and (trials per class) x (classes squared) losses. These bound that cost
# against the number of trials, which the evidence rests on.
MAX_CLASS_COUNT = 48
_LOSS_EVALUATION_BUDGET = 1024
_MIN_TRIALS_PER_CLASS = 8
_MAX_TRIALS_PER_CLASS = 24
_MIN_IMAGE_COUNT = 96


class Trial(NamedTuple):
    image_index: int
    true_class: int


class ClassProbe:
    """A fixed set of trials from `samples`, for models that read the images as `signature` says.

    Attributes:
        classes: The class indices that occur in the probe's images.
    """

    def __init__(
        self, samples: Sequence[Sample], signature: ModelSignature, seed: int, user_loss: UserLoss | None
    ) -> None:
        self._user_loss = user_loss
        self._class_count = len(signature.classes or ())
        # A loader for each image gives random access, keeps the decoded image, and pads to a fixed batch size.
        self._loaders = [
            create_loader([sample], signature, 1, NO_AUGMENTATION, seed + index)
            for index, sample in enumerate(_draw_stratified_samples(samples, seed))
        ]
        image_indices_by_class: dict[int, list[int]] = defaultdict(list)
        for image_index in range(len(self._loaders)):
            for class_index in self._find_classes(self._load_view(image_index, NO_AUGMENTATION)):
                image_indices_by_class[class_index].append(image_index)
        self.classes = sorted(image_indices_by_class)

        affordable_count = _LOSS_EVALUATION_BUDGET // max(1, len(self.classes)) ** 2
        trials_per_class = min(max(affordable_count, _MIN_TRIALS_PER_CLASS), _MAX_TRIALS_PER_CLASS)
        self._classes_by_image: dict[int, list[int]] = defaultdict(list)
        for class_index, image_indices in image_indices_by_class.items():
            for image_index in image_indices[:trials_per_class]:
                self._classes_by_image[image_index].append(class_index)

    @torch.no_grad()
    def has_loss(self, model: Model) -> bool:
        """Return whether the outputs of `model` have a loss against the labels."""
        batch = self._load_view(0, NO_AUGMENTATION).to(model.device)
        return self._compute_loss(model.signature, model.run(batch.inputs), batch) is not None

    @torch.no_grad()
    def predict_classes(self, model: Model, augmentation: Augmentation) -> dict[Trial, int]:
        """Return the class that `model`, in eval mode, chooses in each trial that `augmentation` leaves visible."""
        predictions = {}
        for image_index, true_classes in self._classes_by_image.items():
            batch = self._load_view(image_index, augmentation)
            visible_classes = self._find_classes(batch)
            batch = batch.to(model.device)
            outputs = model.run(batch.inputs)
            for true_class in visible_classes.intersection(true_classes):
                losses: list[Any] = [
                    self._compute_loss(model.signature, outputs, _relabel_class(batch, true_class, candidate))
                    for candidate in self.classes
                ]
                predictions[Trial(image_index, true_class)] = self.classes[int(torch.stack(losses).argmin())]
        return predictions

    def _load_view(self, image_index: int, augmentation: Augmentation) -> Batch:
        loader = self._loaders[image_index]
        loader.augmentation = augmentation
        loader.epoch = 0  # the same random draws in every pass
        return next(iter(loader))

    def _compute_loss(self, signature: ModelSignature, outputs: Sequence[Tensor], batch: Batch) -> Tensor | None:
        loss = get_task(signature).compute_loss(map_outputs_by_role(signature, outputs), batch)
        if loss is None and self._user_loss:
            return self._user_loss(signature, outputs, batch)
        return loss

    def _find_classes(self, batch: Batch) -> set[int]:
        values: set[int] = set()

        def collect_values(tensor: Tensor) -> Tensor:
            if _holds_class_indices(tensor):
                values.update(tensor.unique().tolist())
            return tensor

        tree_map_only(Tensor, collect_values, batch.targets)
        return {value for value in values if 0 <= value < self._class_count}


def count_confusions(predictions: dict[Trial, int]) -> dict[int, Counter[int]]:
    """Return, for each true class, how often each class was predicted."""
    confusions: dict[int, Counter[int]] = defaultdict(Counter)
    for trial, predicted_class in predictions.items():
        confusions[trial.true_class][predicted_class] += 1
    return confusions


def _draw_stratified_samples(samples: Sequence[Sample], seed: int) -> list[Sample]:
    """Return a random subset that takes from each stratum in turn, so that rare classes have trials too."""
    strata: dict[int, list[Sample]] = defaultdict(list)
    for sample in draw_samples(samples, len(samples), seed):
        strata[sample.label.get_stratum() if sample.label else 0].append(sample)
    sample_count = max(_MIN_IMAGE_COUNT, _MIN_TRIALS_PER_CLASS * min(len(strata), MAX_CLASS_COUNT))
    truncated_strata = [stratum[:sample_count] for stratum in strata.values()]
    interleaved_samples = chain.from_iterable(zip_longest(*truncated_strata))
    return [sample for sample in interleaved_samples if sample is not None][:sample_count]


def _relabel_class(batch: Batch, old_class: int, new_class: int) -> Batch:
    def relabel_tensor(tensor: Tensor) -> Tensor:
        return tensor.masked_fill(tensor == old_class, new_class) if _holds_class_indices(tensor) else tensor

    return replace(batch, targets=tree_map_only(Tensor, relabel_tensor, batch.targets))


def _holds_class_indices(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype != torch.bool
