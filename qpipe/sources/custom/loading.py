"""Loads the user's own module, and works out what its outputs mean."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import nn

from qpipe._utils.errors import QpipeError
from qpipe._utils.user_code import call_target
from qpipe.data import tensors
from qpipe.data.dataset import Dataset
from qpipe.ir.capture import capture
from qpipe.ir.model import Model, require_float, unwrap_parallel_module
from qpipe.sources.checkpoints import load_weights, read_checkpoint
from qpipe.sources.custom import CustomSource
from qpipe.sources.custom.initialization import find_random_parameters, record_initialization
from qpipe.sources.description import (
    count_classes,
    create_example_image,
    create_preprocessing,
    describe,
    get_output_shapes,
)
from qpipe.sources.imagenet import CLASS_COUNT, match_imagenet_classes
from qpipe.sources.source import ImageSize
from qpipe.tasks.registry import find_tasks_for_dataset, get_task_class, has_labels_for
from qpipe.tasks.task import Task


def load_custom_model(source: CustomSource, dataset: Dataset, image_size: ImageSize) -> Model:
    """Build, capture and describe the module that `source` names."""
    module = _build_module(source)
    if isinstance(module, Model) and module.signature.preprocessing:
        model = _check_saved_model(module, source, image_size)
        _check_labels(get_task_class(model.signature.task), dataset)
    else:
        if not any(parameter.requires_grad for parameter in module.parameters()):
            module.requires_grad_()  # checkpoints saved for inference are often frozen whole
        if tensors.is_stored(dataset):
            model = capture(module, tensors.get_example_arguments(dataset, module), dynamic_size=source.dynamic_size)
        else:
            model = _capture_for_images(module, source, dataset, image_size)

    if source.weights or source.trained or isinstance(module, Model):
        if source.trained is not None:
            model.history = model.history.replace(trained=source.trained)
    else:
        random_names = find_random_parameters(module, partial(_build_module, source))
        record_initialization(model, random_names, source.trained)
    return model


def _build_module(source: CustomSource) -> nn.Module:
    checkpoint = read_checkpoint(source.weights, source.trusted) if source.weights else None
    if source.target is None:
        if not isinstance(checkpoint, nn.Module):
            raise QpipeError("model.weights holds only tensors, so model._target_ must name what builds the model.")
        return unwrap_parallel_module(checkpoint)
    module = call_target("model", source.target, source.arguments)
    if not isinstance(module, nn.Module):
        raise QpipeError(f"model._target_: '{source.target}' gave a {type(module).__name__}, not a torch module.")
    if checkpoint is not None:
        load_weights(module, checkpoint)
    return unwrap_parallel_module(module)


def _check_saved_model(model: Model, source: CustomSource, image_size: ImageSize) -> Model:
    """A saved model describes itself, so a setting that contradicts it could only be ignored."""
    saved = model.signature.preprocessing
    assert saved is not None
    requested = saved.parse(dict(saved) | _get_preprocessing_settings(source, image_size), "model.preprocessing")
    if requested != saved:
        raise QpipeError(
            f"The saved model has its own preprocessing, at size {saved.size}. Remove data.image_size and "
            "model.preprocessing, or resize a model that has a dynamic size with stages.rewrite.size."
        )
    if isinstance(source.classes, list) or isinstance(source.outputs, list):
        roles = source.outputs if isinstance(source.outputs, list) else None
        model = describe(model, outputs=roles, classes=source.classes if isinstance(source.classes, list) else None)
    return require_float(model, "run")


def _capture_for_images(module: nn.Module, source: CustomSource, dataset: Dataset, image_size: ImageSize) -> Model:
    task = _choose_task(source, dataset)
    preprocessing = create_preprocessing(task, _get_preprocessing_settings(source, image_size))
    model = capture(module, (create_example_image(preprocessing),), dynamic_size=source.dynamic_size)
    model.signature = model.signature.replace(preprocessing=preprocessing, task_options=source.task_options)
    if source.outputs == "generic" or task is Task:
        return model
    shapes = get_output_shapes(model)
    roles = source.outputs or task.infer_roles(shapes)
    if roles is None:
        raise QpipeError(
            f"The outputs have shapes {shapes}, whose meaning for {task.name} is not clear. Give their roles, as in "
            f"'model.outputs=[{','.join(sorted(task.role_sets[0]))}]', or model.outputs=generic to judge the model by "
            "its output error."
        )
    if len(roles) > len(shapes):
        raise QpipeError(f"model.outputs lists {len(roles)} roles for outputs of shapes {shapes}.")
    return describe(model, outputs=roles, classes=_get_classes(source, module, dataset, count_classes(model, roles)))


def _get_preprocessing_settings(source: CustomSource, image_size: ImageSize) -> dict[str, object]:
    settings = source.preprocessing.model_dump(exclude_unset=True)
    return settings | {"size": image_size} if image_size else settings


def _choose_task(source: CustomSource, dataset: Dataset) -> type[Task]:
    """Return the task of `model.outputs`, or else the first that learns from the dataset's labels."""
    if source.task is None:
        return next(iter(find_tasks_for_dataset(dataset)), Task)
    task = get_task_class(source.task)
    _check_labels(task, dataset)
    return task


def _check_labels(task: type[Task], dataset: Dataset) -> None:
    """Labels of another task could only be ignored, and the verdict would then rest on the output error alone."""
    if dataset.label_type and task.label_type and not has_labels_for(task, dataset):
        raise QpipeError(
            f"The model's outputs are for {task.name}, but the data has {dataset.label_type.description}. "
            f"Give data with {task.label_type.description}, or data=images to validate without labels."
        )


def _get_classes(
    source: CustomSource, module: nn.Module, dataset: Dataset, class_counts: list[int]
) -> Sequence[str] | None:
    if not class_counts:
        return None
    names: Sequence[str] | None = source.classes if isinstance(source.classes, list) else None
    if isinstance(source.classes, str):
        names = _read_class_attribute(module, source.classes)
    if not dataset.classes:
        return names
    if not names and class_counts == [CLASS_COUNT]:
        names = match_imagenet_classes(dataset.classes)
    names = names or dataset.classes
    if len(names) not in class_counts:
        origin = "the data" if names is dataset.classes else "model.classes"
        raise QpipeError(
            f"The model scores {min(class_counts)} classes, but {origin} "
            f"has {len(names)}. List the model's classes in output order in model.classes, named as in the data."
        )
    return names


def _read_class_attribute(module: nn.Module, attribute: str) -> Sequence[str]:
    names = getattr(module, attribute, None)
    if names is None:
        raise QpipeError(f"model.classes: the model has no attribute '{attribute}'.")
    if not isinstance(names, Mapping):
        return [str(name) for name in names]
    if all(isinstance(index, int) for index in names.values()):  # as torchvision's `class_to_idx`
        return [str(name) for name in sorted(names, key=names.__getitem__)]
    return [str(names[index]) for index in sorted(names, key=int)]  # JSON turns the indices into strings
