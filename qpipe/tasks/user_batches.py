"""Converts the batches of a user's own loader into the `Batch` that tasks work on.

A batch holds the model's inputs, as `flatten_batch` reads them, and optionally labels: after the inputs in a tuple or
list, or beside them in a dict.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qpipe._utils.errors import QpipeError
from qpipe._utils.torch_private import tree_map_only
from qpipe.data.dataset import Sample
from qpipe.ir.signature import ModelSignature
from qpipe.ir.structure import flatten_batch, resize_batch
from qpipe.tasks.loading import Batch
from qpipe.tasks.registry import TASKS, get_task
from qpipe.tasks.task import Shape

_LABEL_KEYS = ("targets", "target", "labels", "label", "masks", "mask", "y")
_ROW_WITHOUT_FILE = Sample(Path())  # tasks count `Batch.samples`, and a user's rows have no files


def to_batch(signature: ModelSignature, user_batch: Any) -> Batch:
    """Return a batch of the user's loader as a `Batch` for a model with `signature`.

    Args:
        signature: The model's signature. A short batch is padded to its fixed batch size, if it has one.
        user_batch: The inputs alone, `(*inputs, labels)`, or a dict of both. A `Batch` is returned as it is.

    Returns:
        A batch with one sample for each row. For a model with a task, `targets` holds the labels in the form of the
        task's `collate_labels`, or None if there are none. For any other model it holds the whole of `user_batch`.
    """
    if isinstance(user_batch, Batch):
        return user_batch
    user_batch = _stack_images(signature, user_batch)
    inputs = flatten_batch(free_batch_axis(signature), user_batch)
    targets = user_batch
    if signature.task:
        labels = get_user_labels(signature, user_batch)
        targets = None if labels is None else get_task(signature).convert_user_labels(labels)
    row_count = count_rows(inputs)
    image_areas = torch.zeros(row_count, 4)
    if inputs[0].dim() == 4:
        height, width = inputs[0].shape[2:]
        image_areas[:, 2:] = torch.tensor([width, height])
    return pad_batch(signature, Batch(inputs, targets, image_areas, [_ROW_WITHOUT_FILE] * row_count))


def infer_task(signature: ModelSignature, output_shapes: Sequence[Shape], user_batch: Any) -> ModelSignature:
    """Return `signature` with the task that a batch's labels imply, as class indices imply classification.

    Args:
        signature: The model's signature. It is returned unchanged if it has a task, or if no task fits.
        output_shapes: The shapes of the model's flat outputs for `user_batch`.
        user_batch: A batch of the user's loader.
    """
    labels = get_user_labels(signature, user_batch)
    if signature.task or labels is None:
        return signature
    for task in TASKS.get_plugins().values():
        roles = task.infer_roles(output_shapes)
        if roles is None:
            continue
        shapes = dict(zip(roles, output_shapes, strict=True))
        if task.recognizes_user_labels(labels, shapes):
            outputs = [
                output.model_copy(update={"role": role}) for output, role in zip(signature.outputs, roles, strict=True)
            ]
            class_count = min(task.count_classes(shapes), default=0)
            classes = signature.classes or [str(index) for index in range(class_count)] or None
            return signature.replace(task=task.name, outputs=outputs, classes=classes)
    return signature


def get_user_labels(signature: ModelSignature, user_batch: Any) -> Any:
    """Return what `user_batch` holds beside the inputs of a model with `signature`, or None if it holds no labels."""
    if isinstance(user_batch, Mapping):
        if not signature.arguments.keys() <= user_batch.keys():
            return None  # the dict is the model's one argument
        entries = {key: value for key, value in user_batch.items() if key not in signature.arguments}
        if "boxes" in entries:  # the labels span several entries
            return entries
        return next((entries[key] for key in _LABEL_KEYS if key in entries), None)
    if not isinstance(user_batch, tuple | list) or len(user_batch) <= len(signature.arguments):
        return None
    first_argument = next(iter(signature.arguments.values()))
    if len(signature.arguments) == 1 and "tensor" not in first_argument and isinstance(user_batch[0], Tensor):
        return None  # the sequence is the model's one argument
    return user_batch[len(signature.arguments)]


def count_rows(inputs: Sequence[Tensor]) -> int:
    """Return the number of examples in a batch with these flat `inputs`."""
    return next((len(tensor) for tensor in inputs if tensor.dim()), 1)


def get_fixed_batch_size(signature: ModelSignature) -> int | None:
    """Return the one batch size that a model takes. None if it takes any, or if its inputs share no first axis."""
    sizes = {spec.shape[0] if spec.shape else None for spec in signature.inputs}
    return sizes.pop() if len(sizes) == 1 else None


def free_batch_axis(signature: ModelSignature) -> ModelSignature:
    """Return `signature` as if it took any batch size."""
    if get_fixed_batch_size(signature) is None:
        return signature
    inputs = tuple(spec.model_copy(update={"shape": (None, *spec.shape[1:])}) for spec in signature.inputs)
    return signature.model_copy(update={"inputs": inputs})


def pad_batch(signature: ModelSignature, batch: Batch) -> Batch:
    """Return `batch` with its rows repeated up to the model's fixed batch size. Its `samples` stay as they are."""
    batch_size = get_fixed_batch_size(signature)
    row_count = count_rows(batch.inputs)
    if batch_size is None or row_count == batch_size:
        return batch
    if row_count > batch_size:
        raise QpipeError(f"A batch has {row_count} rows, but the model's batch size is fixed at {batch_size}.")

    def pad_tensor(tensor: Tensor) -> Tensor:
        return resize_batch(tensor, batch_size) if tensor.shape[:1] == (row_count,) else tensor

    inputs, targets, image_areas = tree_map_only(Tensor, pad_tensor, (batch.inputs, batch.targets, batch.image_areas))
    return replace(batch, inputs=inputs, targets=targets, image_areas=image_areas)


def split_batch(batch: Batch, max_size: int) -> Iterator[Batch]:
    """Yield `batch`, which has one sample for each row, in parts of at most `max_size` rows."""
    for start in range(0, len(batch.samples), max_size):
        yield _slice_batch(batch, slice(start, start + max_size))


def _slice_batch(batch: Batch, rows: slice) -> Batch:
    def slice_tensor(tensor: Tensor) -> Tensor:
        return tensor[rows] if tensor.shape[:1] == (len(batch.samples),) else tensor

    inputs, targets, image_areas = tree_map_only(Tensor, slice_tensor, (batch.inputs, batch.targets, batch.image_areas))
    return replace(batch, inputs=inputs, targets=targets, image_areas=image_areas, samples=batch.samples[rows])


def _stack_images(signature: ModelSignature, user_batch: Any) -> Any:
    """Stack a sequence of images of one size, as torchvision's detection loaders give it, into the one input."""
    if len(signature.inputs) != 1 or not isinstance(user_batch, tuple | list):
        return user_batch
    images = user_batch[0]
    if not (isinstance(images, tuple | list) and all(isinstance(image, Tensor) for image in images)):
        return user_batch
    shapes = {image.shape for image in images}
    if len(shapes) != 1 or images[0].dim() != len(signature.inputs[0].shape) - 1:
        return user_batch
    return (torch.stack(list(images)), *user_batch[1:])
