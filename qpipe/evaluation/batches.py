"""Feeds the same examples to one or two models, which may differ in preprocessing and in fixed batch size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from qpipe._utils.errors import QpipeError
from qpipe._utils.progress import track_progress
from qpipe.data.dataset import Sample
from qpipe.data.settings import Augmentation
from qpipe.data.transforms import normalize_pixels
from qpipe.ir.signature import ModelSignature
from qpipe.tasks.loading import Batch, create_loader
from qpipe.tasks.registry import get_task
from qpipe.tasks.user_batches import count_rows, free_batch_axis, get_fixed_batch_size, pad_batch, split_batch, to_batch

_BATCH_SIZE = 8


def load_sample_batches(
    samples: Sequence[Sample], signatures: Sequence[ModelSignature], augmentation: Augmentation | None = None
) -> Iterator[list[Batch]]:
    """Yield the same few `samples` as one batch for each of `signatures`. Augmentation has a fixed seed."""
    # An augmenting loader drops its last short batch, and a batch size of 1 leaves none.
    batch_size = 1 if augmentation else _get_max_batch_size(signatures) or _BATCH_SIZE
    first_signature = signatures[0]
    shares_batches = all(_takes_same_batches(first_signature, signature) for signature in signatures)
    loaded_signatures = [first_signature] if shares_batches else signatures
    loaders = [
        create_loader(samples, free_batch_axis(signature), batch_size, augmentation) for signature in loaded_signatures
    ]
    for loaded_batches in track_progress(zip(*loaders, strict=True), "scoring", len(loaders[0])):
        batches = [_normalize_sample_batch(first_signature, batch) for batch in loaded_batches]
        yield from _fit_batch_sizes(batches * len(signatures) if shares_batches else batches, signatures)


def convert_user_batches(user_batches: Iterable[Any], signatures: Sequence[ModelSignature]) -> Iterator[list[Batch]]:
    """Yield each of `user_batches` as one batch for each of `signatures`, in parts if a model's size is fixed."""
    for user_batch in user_batches:
        batches = [_convert_user_batch(signature, user_batch) for signature in signatures]
        yield from _fit_batch_sizes(batches, signatures)


def _takes_same_batches(first: ModelSignature, second: ModelSignature) -> bool:
    fields = ("preprocessing", "takes_pixels", "arguments")
    return all(getattr(first, field) == getattr(second, field) for field in fields)


def _normalize_sample_batch(signature: ModelSignature, batch: Batch) -> Batch:
    """Return `batch` with one sample for each row, and without targets if the model's task has no labels in it."""
    has_labels = get_task(signature).get_label(batch.samples[0]) is not None
    targets = batch.targets if has_labels or not signature.task else None
    samples = batch.samples
    if signature.preprocessing is None:  # the one sample is a stored batch of custom data
        samples = batch.samples[:1] * count_rows(batch.inputs)
    return replace(batch, targets=targets, samples=samples)


def _convert_user_batch(signature: ModelSignature, user_batch: Any) -> Batch:
    batch = to_batch(free_batch_axis(signature), user_batch).to(torch.device("cpu"))
    holds_pixels = batch.inputs[0].dtype == torch.uint8
    if signature.takes_pixels and not holds_pixels:
        raise QpipeError("The file has its preprocessing embedded, so the loader must give RGB images as uint8.")
    if holds_pixels and signature.preprocessing and signature.inputs[0].dtype != "uint8":
        return replace(batch, inputs=[normalize_pixels(batch.inputs[0], signature.preprocessing)])
    return batch


def _get_max_batch_size(signatures: Sequence[ModelSignature]) -> int | None:
    return min(filter(None, map(get_fixed_batch_size, signatures)), default=None)


def _fit_batch_sizes(batches: Sequence[Batch], signatures: Sequence[ModelSignature]) -> Iterator[list[Batch]]:
    """Split `batches` to the smallest fixed batch size, and pad each part to its own model's."""
    max_size = _get_max_batch_size(signatures)
    if max_size is None:
        yield list(batches)
        return
    for parts in zip(*(split_batch(batch, max_size) for batch in batches), strict=True):
        yield [pad_batch(signature, part) for signature, part in zip(signatures, parts, strict=True)]
