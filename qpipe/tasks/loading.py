"""Batches of preprocessed images with their targets.

Workers are threads. Pillow and NumPy release the GIL while they decode and resample, and unlike processes, threads
need no pickling, no `__main__` guard and no shared memory, and share one cache of decoded images.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qpipe._utils.cpus import get_worker_count
from qpipe._utils.torch_private import tree_map_only
from qpipe.data import tensors, transforms
from qpipe.data.dataset import Sample
from qpipe.data.images import open_image
from qpipe.data.settings import Augmentation
from qpipe.ir.signature import ModelSignature
from qpipe.ir.structure import flatten_batch
from qpipe.tasks.registry import get_task
from qpipe.tasks.task import AnnotatedImage

_MAX_CACHE_BYTES = 2**30  # of scaled training images
_BYTES_PER_PIXEL = 4  # as Pillow stores RGB


@dataclass
class Batch:
    """A model's inputs, and what its task needs to score the outputs."""

    inputs: list[Tensor]  # for images, one tensor [B, C, H, W]
    targets: Any  # what the task's `collate_labels` gave, or the whole of a custom batch
    image_areas: Tensor  # [B, 4], the box that each image occupies in its input
    samples: list[Sample]  # fewer than B if the last batch was padded to a model's fixed batch size
    is_augmented: bool = False  # the samples' own labels then no longer fit the inputs

    def to(self, device: torch.device) -> Batch:
        """Return the batch with its inputs and targets on `device`."""

        def move_tensor(tensor: Tensor) -> Tensor:
            if device.type == "cuda" and tensor.is_cpu:
                return tensor.pin_memory().to(device, non_blocking=True)
            return tensor.to(device)

        inputs, targets = tree_map_only(Tensor, move_tensor, (self.inputs, self.targets))
        return replace(self, inputs=inputs, targets=targets)


@dataclass
class Loader:
    """The batches of one split. With `augmentation`, each epoch has its own order."""

    samples: Sequence[Sample]
    signature: ModelSignature
    batch_size: int
    augmentation: Augmentation | None
    seed: int
    epoch: int = 0

    def __len__(self) -> int:
        batch_count = len(self.samples) / self.batch_size
        # Training drops the last, short batch: BatchNorm cannot learn from one image.
        return max(1, math.floor(batch_count) if self.augmentation else math.ceil(batch_count))

    def __iter__(self) -> Iterator[Batch]:
        yield from self._load_batches(self._get_batch_indices())
        self.epoch += 1

    def _load_batches(self, batch_indices: list[list[int]]) -> Iterator[Batch]:
        raise NotImplementedError

    def _get_batch_indices(self) -> list[list[int]]:
        order = np.arange(len(self.samples))
        if self.augmentation:
            np.random.default_rng([self.seed, self.epoch]).shuffle(order)
        sample_count = len(self) * self.batch_size
        return [order[start : start + self.batch_size].tolist() for start in range(0, sample_count, self.batch_size)]


class TensorLoader(Loader):
    """The user's own batches, each of which is one sample."""

    def _load_batches(self, batch_indices: list[list[int]]) -> Iterator[Batch]:
        for (index,) in batch_indices:
            sample = self.samples[index]
            content = tensors.read_batch(sample)
            yield Batch(flatten_batch(self.signature, content), content, torch.zeros(0), [sample])


class ImageLoader(Loader):
    """Images as the model's preprocessing and task prepare them. The number of workers does not change a batch."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._task = get_task(self.signature)
        self._cache: dict[int, AnnotatedImage] = {}
        self._free_cache_bytes = _MAX_CACHE_BYTES if self.augmentation else 0

    def _load_batches(self, batch_indices: list[list[int]]) -> Iterator[Batch]:
        prepare_images = partial(self._prepare_images, epoch=self.epoch, augmentation=self.augmentation)
        worker_count = get_worker_count() if len(batch_indices) > 1 else 0
        prepared_batches = _prefetch_results(prepare_images, batch_indices, worker_count)
        # Tensors are made in this thread: torch would start a pool of its own threads in each worker.
        for indices, (pixel_array, labels, image_areas) in zip(batch_indices, prepared_batches, strict=True):
            # Channels stay last in memory, which is the layout that trains fastest.
            images = torch.from_numpy(pixel_array).permute(0, 3, 1, 2)
            if not self.signature.takes_pixels:
                images = transforms.normalize_pixels(images, self._task.preprocessing)
            samples = [self.samples[index] for index in indices]
            targets = self._task.collate_labels(labels)
            yield Batch([images], targets, torch.from_numpy(image_areas), samples, bool(self.augmentation))

    def _prepare_images(
        self, indices: list[int], epoch: int, augmentation: Augmentation | None
    ) -> tuple[NDArray[np.uint8], list[Any], NDArray[np.float32]]:
        fixed_batch_size = self.signature.inputs[0].shape[0]
        pixel_arrays, labels, image_areas = [], [], []
        for index in np.resize(indices, fixed_batch_size or len(indices)).tolist():
            example, image_area = self._prepare_example(index, epoch, augmentation)
            pixel_arrays.append(np.atleast_3d(np.asarray(example.image)))
            labels.append(example.label)
            image_areas.append(image_area)
        return np.stack(pixel_arrays), labels, np.stack(image_areas)

    def _prepare_example(
        self, index: int, epoch: int, augmentation: Augmentation | None
    ) -> tuple[AnnotatedImage, NDArray[np.float32]]:
        example = self._load_example(index)
        if augmentation is None:
            image, image_area = transforms.pad_or_crop(example.image, self._task.preprocessing)
            return AnnotatedImage(image, self._task.crop_label(example.label, image_area)), image_area
        random = np.random.default_rng([self.seed, epoch, index])

        def draw_example() -> AnnotatedImage:
            return self._load_example(int(random.integers(len(self.samples))))

        example = self._task.augment_example(example, draw_example, augmentation, random)
        return example, np.array([0, 0, *example.image.size], np.float32)

    def _load_example(self, index: int) -> AnnotatedImage:
        if index in self._cache:
            return self._cache[index]
        sample = self.samples[index]
        preprocessing = self._task.preprocessing
        mode = transforms.get_image_mode(preprocessing)
        min_side = None if preprocessing.resize == "none" else 2 * max(preprocessing.size)
        image = open_image(sample.path, mode, min_side)
        image = transforms.scale_to_fit(image, preprocessing)
        example = AnnotatedImage(image, self._task.load_label(sample, image))
        if self._free_cache_bytes > 0:
            self._cache[index] = example
            self._free_cache_bytes -= _BYTES_PER_PIXEL * image.width * image.height
        return example


def create_loader(
    samples: Sequence[Sample],
    signature: ModelSignature,
    batch_size: int = 8,
    augmentation: Augmentation | None = None,
    seed: int = 0,
) -> Loader:
    """Return the batches of `samples` for a model with `signature`. A model's fixed batch size wins."""
    if signature.preprocessing is None:
        return TensorLoader(samples, signature, 1, augmentation, seed)
    batch_size = signature.inputs[0].shape[0] or min(batch_size, len(samples))
    return ImageLoader(samples, signature, batch_size, augmentation, seed)


def _prefetch_results[Item, Value](
    function: Callable[[Item], Value], items: Iterable[Item], worker_count: int
) -> Iterator[Value]:
    """Like `map`, with `worker_count` threads that each stay at most one item ahead."""
    if not worker_count:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(worker_count, "qpipe-loader")
    try:
        yield from pool.map(function, items, buffersize=worker_count)
    finally:
        pool.shutdown(cancel_futures=True)
