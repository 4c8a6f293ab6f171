"""`train_model`: training as a library call."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Sample
from qpipe.ir.model import Model, require_model
from qpipe.training.loop import run_training
from qpipe.training.process_group import ProcessGroup
from qpipe.training.settings import TargetConfig, TrainSettings
from qpipe.training.trainer import EpochHook, MetricsLogger, TrainingContext
from qpipe.training.user_loader import UserLoaderData, describe_from_labels, read_first_batch


class _LibraryTrainSettings(TrainSettings):
    """Python callers may pass objects where a recipe names them with `_target_`."""

    loss: TargetConfig | Callable[..., Any] | None = None  # type: ignore[assignment]
    callbacks: list[Any] = []


def train_model(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    teacher: nn.Module | None = None,
    holdout_loader: Iterable[Any] | None = None,
    seed: int = 0,
    directory: str | os.PathLike[str] | None = None,
    keep_checkpoint: bool = False,
    on_epoch: EpochHook | None = None,
    log_metrics: MetricsLogger | None = None,
    process_group: ProcessGroup | None = None,
    **settings: Any,
) -> Model:
    """Train a copy of `model` on its device, as the `train` stage does.

    Pruning masks are held, a pruning schedule is carried out, and a quantized model gets quantization-aware training.
    The models that are passed in, and torch's random state, are left as they were.

    Args:
        model: The result of `qpipe.capture`, or of any function that returns a model. Parameters that do not require
            gradients stay as they are.
        loader: A DataLoader or any other re-iterable of batches, which is streamed once in each epoch. A batch is
            `(*inputs, labels)`, a dict of both, or the inputs alone if there is a `teacher` or a `loss`. Labels have
            the form of the model's task. A model that was never described learns from class indices [B] if its one
            output is [B, C]. A sequence of qpipe's own samples is batched and augmented by qpipe.
        teacher: A captured model to distil from, such as `model` before it was pruned or quantized.
        holdout_loader: The batches on which the `watch` setting is measured.
        seed: Seeds shuffling, augmentation and dropout.
        directory: Where a checkpoint is written after each epoch. The same call resumes from it after an interruption.
        keep_checkpoint: Whether the checkpoint outlives a finished run, so that the same call returns its result again.
        on_epoch: Called after each epoch with the callbacks' state, and with the result so far in eval mode.
        log_metrics: Called with each epoch's number and metrics, including the epochs before a resumed one.
        process_group: The ranks that train together. Each must make the same call, with the same number of batches.
        **settings: The settings of the `train` stage, such as `epochs`, `lr` and `watch`. `loss` may be any callable
            `loss(outputs, targets)`, and `callbacks` a list of objects. `augment`, `batch_size` and `holdout` apply
            only to qpipe's own samples.

    Returns:
        The trained copy, in eval mode. Its `report` holds the `epochs` that ran and, with `watch`, the `best_epoch`.

    Raises:
        QpipeError: If a setting is invalid or cannot apply to `loader`, if `loader` can be iterated only once, if there
            is nothing to learn from, or if the loss stops being finite.
    """
    model = require_model(model, "train_model")
    teacher = None if teacher is None else require_model(teacher, "train_model(teacher=...)")
    parsed_settings = _LibraryTrainSettings.parse(settings)
    context = TrainingContext(
        seed=seed,
        directory=None if directory is None else Path(directory),
        keep_checkpoint=keep_checkpoint,
        process_group=process_group or ProcessGroup(),
        on_epoch=on_epoch,
        log_metrics=log_metrics,
    )
    gpus = [model.device] if model.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.enable_grad():
        torch.manual_seed(seed)
        first_batch = read_first_batch(loader, "loader")
        if isinstance(first_batch, Sample):
            if holdout_loader is not None:
                raise QpipeError("`holdout_loader` is for a loader of batches. With samples, set `holdout`.")
            return run_training(model, list(loader), parsed_settings, teacher=teacher, context=context)

        if holdout_loader is not None:
            read_first_batch(holdout_loader, "holdout_loader")
        student = describe_from_labels(model, first_batch)
        if teacher is not None and student is not model:
            teacher = describe_from_labels(teacher, first_batch)
        data = UserLoaderData(loader, first_batch, holdout_loader, student, parsed_settings)
        result = run_training(student, data, parsed_settings, teacher=teacher, context=context)
    result.signature = model.signature
    return result
