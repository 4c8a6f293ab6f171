"""Trains from a user's own loader, which is streamed and never copied whole."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qpipe._utils.errors import QpipeError
from qpipe._utils.progress import console
from qpipe.data.settings import Augmentation
from qpipe.ir.model import Model
from qpipe.tasks.loading import Batch
from qpipe.tasks.user_batches import count_rows, get_user_labels, infer_task, to_batch
from qpipe.training.data import TrainingData, reject_batching_settings
from qpipe.training.importance import IMPORTANCE_SAMPLE_COUNT, iterate_losses
from qpipe.training.settings import TrainSettings


class UserLoaderData(TrainingData):
    """The batches of `loader`, and of `holdout_loader` for `watch`. `first_batch` is from `read_first_batch`."""

    def __init__(
        self,
        loader: Iterable[Any],
        first_batch: Any,
        holdout_loader: Iterable[Any] | None,
        model: Model,
        settings: TrainSettings,
    ) -> None:
        reject_batching_settings(settings, "the batches of `loader`", ["holdout"])
        if settings.watch and holdout_loader is None:
            raise QpipeError("`watch` needs `holdout_loader`, with batches that `loader` does not train on.")
        if holdout_loader is not None and not settings.watch:
            raise QpipeError("`holdout_loader` needs `watch`, the metric to measure on it.")
        self._loader = loader
        self._holdout_loader = holdout_loader or ()
        self._signature = model.signature
        self._subsets: dict[int, list[Batch]] = {}

        batch = self._convert_batch(first_batch)
        self.has_labels = model.signature.task is not None and batch.targets is not None
        self.batch_size = count_rows(batch.inputs)
        self.batch_count = _count_batches(loader)
        self.sample_count = self.batch_count * len(batch.samples)
        if not self.has_labels and settings.loss is None and get_user_labels(model.signature, first_batch) is not None:
            console.print("  the labels are not used: pass `loss`, or give the outputs' roles with qpipe.describe")
        if model.history.pending_pruning:
            # Read now: a second iterator in mid-epoch would reset a DataLoader that has persistent workers.
            self.iterate_subset(IMPORTANCE_SAMPLE_COUNT)

    def iterate_epoch(self, epoch: int, augmentation: Augmentation) -> Iterator[Batch]:
        # The schedule has a fixed number of steps, so a loader that ends before its length is iterated again.
        remaining_count = self.batch_count
        while remaining_count:
            count_before_pass = remaining_count
            for batch in self._iterate_batches(self._loader):
                yield batch
                remaining_count -= 1
                if not remaining_count:
                    return
            if remaining_count == count_before_pass:
                raise _create_exhausted_error("loader")

    def iterate_holdout(self) -> Iterator[Batch]:
        is_empty = True
        for batch in self._iterate_batches(self._holdout_loader):
            is_empty = False
            yield batch
        if is_empty:
            raise _create_exhausted_error("holdout_loader")

    def iterate_subset(self, sample_count: int) -> Iterator[Batch]:
        if sample_count not in self._subsets:
            batches = []
            row_count = 0
            for batch in self._iterate_batches(self._loader):
                batches.append(batch)
                row_count += len(batch.samples)
                if row_count >= sample_count:
                    break
            if not batches:
                raise _create_exhausted_error("loader")
            self._subsets[sample_count] = batches
        return iter(self._subsets[sample_count])

    def iterate_importance_losses(self, model: Model) -> Iterator[Tensor]:
        return iterate_losses(model, self.iterate_subset(IMPORTANCE_SAMPLE_COUNT), self.has_labels)

    def _iterate_batches(self, loader: Iterable[Any]) -> Iterator[Batch]:
        for user_batch in loader:
            batch = self._convert_batch(user_batch)
            if self.has_labels and batch.targets is None:
                raise QpipeError("The first batch of `loader` has labels, but another batch has none.")
            yield batch

    def _convert_batch(self, user_batch: Any) -> Batch:
        signature = self._signature
        batch = to_batch(signature, user_batch)
        if signature.task:
            return batch
        # `targets` is the whole batch. Of `(*inputs, labels)`, a loss such as `nn.MSELoss()` expects the labels.
        is_labelled_tuple = isinstance(user_batch, tuple | list) and len(user_batch) == len(signature.arguments) + 1
        labels = get_user_labels(signature, batch.targets) if is_labelled_tuple else None
        return batch if labels is None else replace(batch, targets=labels)


def read_first_batch(loader: Any, parameter_name: str) -> Any:
    """Return the first item of `loader`. Raises QpipeError unless it is a non-empty re-iterable of batches."""
    if isinstance(loader, Iterator):
        raise QpipeError(
            f"`{parameter_name}` is a one-shot iterator ({type(loader).__name__}), but each epoch reads it again. "
            "Pass a DataLoader, a list of batches, or an object whose __iter__ starts over."
        )
    if not isinstance(loader, Iterable) or isinstance(loader, Tensor | Mapping | str | bytes):
        raise QpipeError(
            f"`{parameter_name}` must be a DataLoader or another iterable of batches, not {type(loader).__name__}."
        )
    for batch in loader:
        return batch
    raise QpipeError(f"There is nothing to learn from: `{parameter_name}` yields no batches.")


@torch.no_grad()
def describe_from_labels(model: Model, user_batch: Any) -> Model:
    """Return `model`, or a copy that shares its tensors and has the task that the labels of `user_batch` imply."""
    if model.signature.task or get_user_labels(model.signature, user_batch) is None:
        return model
    described_model = model.copy(share_tensors=True)
    batch = to_batch(model.signature, user_batch).to(model.device)
    # A short batch is padded to a fixed batch size, and its labels in `user_batch` are not.
    output_shapes = [(len(batch.samples), *output.shape[1:]) for output in described_model.run(batch.inputs)]
    described_model.signature = infer_task(model.signature, output_shapes, user_batch)
    return described_model if described_model.signature.task else model


def _count_batches(loader: Any) -> int:
    try:
        return len(loader)
    except TypeError:  # a DataLoader over an IterableDataset has `__len__`, but no length
        console.print("  `loader` has no length, so one pass counts its batches")
    batch_count = sum(1 for _ in loader)
    if not batch_count:
        raise _create_exhausted_error("loader")
    return batch_count


def _create_exhausted_error(parameter_name: str) -> QpipeError:
    return QpipeError(f"`{parameter_name}` yields no batches when it is iterated again. Its __iter__ must start over.")
