"""The data of a training run: qpipe's own samples, which it batches and augments, or a user's loader of batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from torch import Tensor

from qpipe._utils.errors import QpipeError
from qpipe._utils.progress import track_progress
from qpipe.data.dataset import Sample, draw_samples
from qpipe.data.settings import Augmentation
from qpipe.ir.model import Model
from qpipe.ir.signature import ModelSignature
from qpipe.tasks.loading import Batch, create_loader
from qpipe.tasks.registry import get_task
from qpipe.tasks.user_batches import count_rows
from qpipe.training.importance import iterate_sample_losses
from qpipe.training.process_group import ProcessGroup
from qpipe.training.schedule import get_batch_size
from qpipe.training.settings import TrainSettings


class TrainingData(ABC):
    """One rank's view of the training data.

    Attributes:
        sample_count: The size of the dataset, which sets the default number of epochs.
        batch_count: The batches in an epoch, which is the same number on every rank.
        batch_size: The rows in a full batch.
        has_labels: Whether the batches' `targets` are labels of the model's task.
        image_samples: The training images of all ranks if qpipe augments them, and otherwise empty.
    """

    sample_count: int
    batch_count: int
    batch_size: int
    has_labels: bool
    image_samples: Sequence[Sample] = ()

    @abstractmethod
    def iterate_epoch(self, epoch: int, augmentation: Augmentation) -> Iterator[Batch]:
        """Yield the `batch_count` batches of `epoch`, which counts from 1."""

    @abstractmethod
    def iterate_holdout(self) -> Iterator[Batch]:
        """Yield the batches on which `watch` is measured."""

    @abstractmethod
    def iterate_subset(self, sample_count: int) -> Iterator[Batch]:
        """Yield about `sample_count` training samples, the same ones on every call."""

    @abstractmethod
    def iterate_importance_losses(self, model: Model) -> Iterator[Tensor]:
        """Yield the losses from which a pruning schedule ranks channels. This may be called in mid-epoch."""


class SampleData(TrainingData):
    """Images, or the stored batches of `data=custom`."""

    def __init__(
        self, samples: Sequence[Sample], model: Model, settings: TrainSettings, seed: int, process_group: ProcessGroup
    ) -> None:
        if not samples:
            raise QpipeError("There is nothing to learn from: the training data is empty.")
        self._signature = model.signature
        self._seed = seed
        self._process_group = process_group
        self.sample_count = len(samples)
        self.has_labels = _check_labels(samples, model.signature)

        self._samples = samples
        self._holdout_samples: Sequence[Sample] = ()
        if settings.watch:
            shuffled_samples = draw_samples(samples, len(samples), seed)
            holdout_count = math.ceil(settings.holdout * len(samples))
            self._holdout_samples = shuffled_samples[:holdout_count]
            self._samples = shuffled_samples[holdout_count:]
            if not self._samples:
                raise QpipeError(
                    f"`watch` holds out all {len(samples)} training samples. "
                    f"Decrease `holdout` (now {settings.holdout:g}), or add data."
                )

        shard = _select_training_shard(self._samples, seed, process_group)
        batch_size = get_batch_size(settings, model)
        self._loader = create_loader(shard, model.signature, batch_size, Augmentation(), seed + process_group.rank)
        self.batch_count = len(self._loader)
        if model.signature.preprocessing is None:
            check_stored_batch_settings(settings)
            self.batch_size = count_rows(next(iter(create_loader(samples[:1], model.signature))).inputs)
        else:
            self.batch_size = model.signature.inputs[0].shape[0] or batch_size
            self.image_samples = self._samples

    def iterate_epoch(self, epoch: int, augmentation: Augmentation) -> Iterator[Batch]:
        self._loader.epoch = epoch - 1
        self._loader.augmentation = augmentation
        return islice(self._loader, self.batch_count)

    def iterate_holdout(self) -> Iterator[Batch]:
        return iterate_evaluation_shard(self._holdout_samples, self._signature, self._process_group)

    def iterate_subset(self, sample_count: int) -> Iterator[Batch]:
        subset = draw_samples(self._samples, sample_count, self._seed)
        return iterate_evaluation_shard(subset, self._signature, self._process_group)

    def iterate_importance_losses(self, model: Model) -> Iterator[Tensor]:
        return iterate_sample_losses(model, self._samples, self._seed)


def iterate_evaluation_shard(
    samples: Sequence[Sample], signature: ModelSignature, process_group: ProcessGroup
) -> Iterator[Batch]:
    """Yield this rank's part of `samples` without augmentation. Each sample goes to exactly one rank."""
    start = len(samples) * process_group.rank // process_group.world_size
    stop = len(samples) * (process_group.rank + 1) // process_group.world_size
    if start < stop:
        loader = create_loader(samples[start:stop], signature)
        yield from track_progress(loader, "scoring", len(loader))


def check_stored_batch_settings(settings: TrainSettings) -> None:
    """Raise QpipeError if a setting is set that cannot apply to `data=custom`."""
    reject_batching_settings(settings, "the batches of data=custom")


def reject_batching_settings(settings: TrainSettings, source: str, names: Iterable[str] = ()) -> None:
    """Raise QpipeError if a setting is set that cannot apply to `source`, whose batches are already made."""
    for name in ("augment", "batch_size", *names):
        if name in settings.model_fields_set and getattr(settings, name) is not None:
            raise QpipeError(f"`{name}` cannot apply to {source}, which are used as they are. Remove the setting.")


def _check_labels(samples: Sequence[Sample], signature: ModelSignature) -> bool:
    """Return whether the samples have labels of the model's task. Raises QpipeError if only some have."""
    task = get_task(signature)
    unlabelled_samples = [sample for sample in samples if task.get_label(sample) is None]
    if 0 < len(unlabelled_samples) < len(samples):
        raise QpipeError(
            f"{len(unlabelled_samples)} of {len(samples)} training samples have no label, "
            f"such as '{unlabelled_samples[0].path}'. Label all of them, or none."
        )
    return not unlabelled_samples


def _select_training_shard(samples: Sequence[Sample], seed: int, process_group: ProcessGroup) -> Sequence[Sample]:
    """Return the samples that this rank trains on in every epoch, so that it decodes and caches no others."""
    if process_group.world_size == 1:
        return samples
    # Every rank must take the same number of steps, and BatchNorm needs two images, so some samples may repeat.
    shard_size = max(2, math.ceil(len(samples) / process_group.world_size))
    order = np.random.default_rng(seed).permutation(len(samples))
    shards = np.resize(order, (process_group.world_size, shard_size))
    return [samples[index] for index in shards[process_group.rank]]
