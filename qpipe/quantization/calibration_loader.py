"""Calibration batches, regrouped so that memory depends on neither their size nor their number."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx

from qpipe._utils.errors import QpipeError
from qpipe.ir import structure
from qpipe.ir.model import Model

_REFERENCE_IMAGE_ELEMENTS = 3 * 224 * 224
# About four reference images, whose activations stay in the processor's cache.
_MAX_CHUNK_ELEMENTS = 2**19
# Large images are held in smaller numbers, but statistics of fewer than this would describe single images.
_MIN_HELD_SAMPLE_COUNT = 4
# Samples whose largest activation has fewer elements than this are held in proportionally larger numbers. That costs
# at most 4 MB a tensor for 32 images, and gives a multilayer perceptron enough rows for its statistics.
_SMALL_ACTIVATION_ELEMENTS = 2**15

Chunk = list[Tensor]  # the flat inputs of one forward pass


class CalibrationLoader:
    """Holds the first samples, which corrections read several times, and streams the rest once.

    Attributes:
        held_chunks: The chunks of the first samples, on the model's device.
    """

    def __init__(self, model: Model, batches: Iterable[Any], image_count: int = 32) -> None:
        """Read the samples to hold.

        Args:
            model: The model that the batches are for.
            batches: An iterable of the model's inputs, or one tensor. It is read once.
            image_count: How many images to hold. Fewer are held if they are larger than 224 x 224, and more only if
                their activations are very small.
        """
        self._model = model
        self._image_count = image_count
        self._is_batched = [None in spec.shape for spec in model.signature.inputs]
        self._max_held_count: int | None = None
        self._stream = self._iterate_chunks([batches] if isinstance(batches, Tensor) else batches)

        self.held_chunks: list[Chunk] = []
        element_count = 0
        sample_count = 0
        for chunk in self._stream:
            self.held_chunks.append([tensor.clone() for tensor in chunk])  # a loader may reuse its buffer
            element_count += _count_elements(chunk)
            sample_count += self._count_samples(chunk)
            has_enough_elements = element_count >= image_count * _REFERENCE_IMAGE_ELEMENTS
            if has_enough_elements and sample_count >= _MIN_HELD_SAMPLE_COUNT:
                break
            if sample_count >= self._get_max_held_count(chunk):
                break
        if not self.held_chunks:
            raise QpipeError("There are no calibration batches.")

    def iterate_remaining(self) -> Iterator[Chunk]:
        """Return the chunks that are not in `joinable`, which can be read once."""
        return chain(self.held_chunks[len(self.joinable) :], self._stream)

    @property
    def joinable(self) -> list[Chunk]:
        """The leading held chunks that can run as one batch. They have one image size, and a dynamic batch."""
        first = self.held_chunks[0]
        if not any(self._is_batched):
            return [first]
        for index, chunk in enumerate(self.held_chunks):
            if any(tensor.shape[1:] != other.shape[1:] for tensor, other in zip(chunk, first, strict=True)):
                return self.held_chunks[:index]
        return self.held_chunks

    def concatenate_chunks(self) -> Chunk:
        """Return the `joinable` chunks as one batch."""
        columns = zip(*self.joinable, strict=True)
        return [
            torch.cat(tensors) if is_batched else tensors[0]
            for tensors, is_batched in zip(columns, self._is_batched, strict=True)
        ]

    def _iterate_chunks(self, batches: Iterable[Any]) -> Iterator[Chunk]:
        device = self._model.device
        for batch_index, batch in enumerate(batches):
            inputs = structure.flatten_batch(self._model.signature, batch)
            # Only a chunk is ever copied or moved, since one batch may hold the whole dataset.
            for chunk in self._split_batch(inputs):
                self._check_finite(chunk, batch_index)
                yield [_to_channels_last(tensor.to(device)) for tensor in chunk]

    def _split_batch(self, inputs: Chunk) -> Iterator[Chunk]:
        if not any(self._is_batched):
            yield inputs
            return
        sample_count = self._count_samples(inputs)
        if not sample_count:
            return
        chunk_size = math.ceil(_MAX_CHUNK_ELEMENTS * sample_count / max(1, _count_elements(inputs)))
        if chunk_size > self._image_count // 4:
            # Several chunks make up the held samples, so that the last one exceeds the limit by little.
            chunk_size = min(chunk_size, math.ceil(self._get_max_held_count(inputs) / 4))
        for start in range(0, sample_count, chunk_size):
            yield self._slice_samples(inputs, start, start + chunk_size)

    def _slice_samples(self, inputs: Chunk, start: int, end: int) -> Chunk:
        pairs = zip(inputs, self._is_batched, strict=True)
        return [tensor[start:end] if is_batched else tensor for tensor, is_batched in pairs]

    def _count_samples(self, inputs: Chunk) -> int:
        if any(self._is_batched):
            return len(inputs[self._is_batched.index(True)])
        return len(inputs[0]) if inputs[0].dim() else 1

    def _get_max_held_count(self, inputs: Chunk) -> int:
        """Return the limit on held samples. The first call measures the activations of a sample of `inputs`."""
        if self._max_held_count is None:
            sample = self._slice_samples(inputs, 0, 1)
            sample_count = self._count_samples(sample)  # more than 1 if the batch is fixed
            largest_size = _count_elements(sample)
            if largest_size < sample_count * _SMALL_ACTIVATION_ELEMENTS:
                largest_size = _measure_largest_activation(self._model, sample)
            small_sample_count = self._image_count * sample_count * _SMALL_ACTIVATION_ELEMENTS // largest_size
            self._max_held_count = max(self._image_count, small_sample_count)
        return self._max_held_count

    def _check_finite(self, chunk: Chunk, batch_index: int) -> None:
        for input_index, (spec, tensor) in enumerate(zip(self._model.signature.inputs, chunk, strict=True)):
            if not tensor.is_floating_point() or not tensor.numel():
                continue
            low, high = tensor.aminmax()  # both are NaN if any element is
            may_be_additive_mask = input_index > 0  # an attention mask holds -inf
            if not high < math.inf or not (low > -math.inf or may_be_additive_mask):
                raise QpipeError(
                    f"Calibration batch {batch_index} has NaN or infinity in the input '{spec.name}'. "
                    "Check the data and its preprocessing."
                )


@torch.no_grad()
def _measure_largest_activation(model: Model, inputs: Sequence[Tensor]) -> int:
    """Return the element count of the largest tensor that depends on `inputs`."""
    activation_sizes: dict[fx.Node, int] = {}

    def record_size(node: fx.Node, value: Any) -> None:
        if node.op == "placeholder" or any(source in activation_sizes for source in node.all_input_nodes):
            activation_sizes[node] = value.numel() if isinstance(value, Tensor) else 0

    eval_model = model.copy(share_tensors=True)
    eval_model.run([tensor.to(model.device) for tensor in inputs], record_size)
    return max(1, *activation_sizes.values())


def _count_elements(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _to_channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor
