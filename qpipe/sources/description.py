"""`describe`: tell a captured model how images become its input, and what its outputs mean."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qpipe._utils.errors import QpipeError
from qpipe.ir.model import Model, require_model
from qpipe.ir.preprocessing import Preprocessing
from qpipe.ir.signature import UNUSED_ROLE, ModelSignature
from qpipe.tasks.registry import find_task_by_roles, get_task_class
from qpipe.tasks.task import Task


def describe(
    model: nn.Module,
    *,
    preprocessing: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
) -> Model:
    """Return a copy of a captured model that knows its preprocessing, its task and its class names.

    Args:
        model: The result of `qpipe.capture` or of a later function.
        preprocessing: Settings as under `model.preprocessing`. `size` defaults to the captured one.
        outputs: The roles of the first outputs, which decide the task. Later outputs are dropped.
        classes: The class names in output order. By default their indices.
    """
    result = require_model(model, "describe").copy()
    if outputs is not None:
        result.signature = _assign_roles(result.signature, outputs)
    task = get_task_class(result.signature.task)
    if preprocessing is not None:
        result.signature = _assign_preprocessing(result.signature, task, preprocessing)

    classes = classes or result.signature.classes
    if class_counts := count_classes(result):
        classes = classes or [str(index) for index in range(min(class_counts))]
        if len(classes) not in class_counts:
            raise QpipeError(f"The model scores {min(class_counts)} classes, but `classes` has {len(classes)}.")
    result.signature = result.signature.replace(classes=classes)

    training_roles = {output.role for output in result.signature.outputs if not output.deployed}
    can_drop_outputs = training_roles == {UNUSED_ROLE}
    return result.copy_for_deployment() if can_drop_outputs else result


def create_preprocessing(task: type[Task], settings: Mapping[str, Any]) -> Preprocessing:
    """Return the preprocessing of `settings`, with the task's defaults for what they leave unset."""
    return Preprocessing.parse({**task.default_preprocessing, **settings}, "preprocessing")


def create_example_image(preprocessing: Preprocessing) -> Tensor:
    """Return a seeded batch of one image of noise, in the range that `preprocessing` gives."""
    generator = torch.Generator().manual_seed(0)
    pixels = torch.rand(1, preprocessing.channel_count, *preprocessing.size, generator=generator)
    mean = torch.tensor(preprocessing.mean)[:, None, None]
    std = torch.tensor(preprocessing.std)[:, None, None]
    return (pixels - mean) / std


@torch.no_grad()
def get_output_shapes(model: Model) -> list[list[int]]:
    """Return the shapes of the model's own outputs for a batch of one, without those of `as_output`."""
    pairs = zip(model.signature.outputs, model.run(model.create_sample_inputs(1)), strict=True)
    return [list(tensor.shape) for output, tensor in pairs if not output.exposed]


def count_classes(model: Model, roles: Sequence[str] | None = None) -> list[int]:
    """Return the class counts that the model's outputs allow, under `roles` or else its own."""
    roles = roles or [output.role for output in model.signature.outputs if output.role]
    if not roles:
        return []
    shapes = dict(zip(roles, get_output_shapes(model), strict=False))
    return find_task_by_roles(roles).count_classes(shapes)


def _assign_roles(signature: ModelSignature, roles: Sequence[str]) -> ModelSignature:
    task = find_task_by_roles(roles)
    output_count = sum(not output.exposed for output in signature.outputs)
    if len(roles) > output_count:
        raise QpipeError(f"`outputs` lists {len(roles)} roles, and the model has {output_count} outputs.")
    remaining_roles = iter(roles)
    outputs = []
    for output in signature.outputs:
        role = None if output.exposed else next(remaining_roles, UNUSED_ROLE)
        is_deployed = role != UNUSED_ROLE and role not in task.training_roles
        outputs.append(output.model_copy(update={"role": role, "deployed": is_deployed}))
    return signature.replace(task=task.name, outputs=outputs)


def _assign_preprocessing(signature: ModelSignature, task: type[Task], settings: Mapping[str, Any]) -> ModelSignature:
    shape = signature.inputs[0].shape
    if len(signature.inputs) != 1 or len(shape) != 4:
        raise QpipeError("preprocessing is for a model whose one input is [batch, channels, height, width].")
    preprocessing = create_preprocessing(task, {"size": shape[2:], **settings})
    if preprocessing.size != shape[2:]:
        raise QpipeError(f"preprocessing.size is {preprocessing.size}, but the model was captured for {shape[2:]}.")
    if preprocessing.channel_count != shape[1]:
        raise QpipeError(
            f"preprocessing.channels={preprocessing.channels} gives {preprocessing.channel_count} channels, "
            f"but the model takes {shape[1]}. Choose from rgb, bgr, gray and rgba."
        )
    return signature.replace(preprocessing=preprocessing)
