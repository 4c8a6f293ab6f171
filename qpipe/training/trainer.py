"""The epochs of one training run: steps, pruning masks, callbacks, `watch` and checkpoints."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from qpipe._utils.errors import QpipeError
from qpipe._utils.progress import console, track_progress
from qpipe.evaluation.settings import select_user_metrics
from qpipe.ir.history import ModelHistory
from qpipe.ir.model import Model
from qpipe.pruning.mask_enforcement import MaskEnforcer
from qpipe.tasks.loading import Batch
from qpipe.training import validation
from qpipe.training.augmentation import AugmentationPolicy
from qpipe.training.callbacks import CallbackList, TrainingState
from qpipe.training.checkpoints import Checkpoint, CheckpointStore
from qpipe.training.data import TrainingData
from qpipe.training.divergence import diagnose_divergence
from qpipe.training.early_stopping import LOSS_METRIC, BestEpochTracker, get_watch_direction
from qpipe.training.objective import Objective
from qpipe.training.process_group import ProcessGroup
from qpipe.training.profiling import TRACE_NAME, profile_steps
from qpipe.training.schedule import Schedule
from qpipe.training.settings import TrainSettings
from qpipe.training.step import StepRunner

# Where reading a loss synchronizes with a device or another rank. A longer interval reports divergence later.
_STEPS_PER_LOSS_CHECK = 200

type EpochHook = Callable[[TrainingState, Model], None]
type MetricsLogger = Callable[[int, dict[str, float]], None]


@dataclass(frozen=True)
class TrainingContext:
    """What a run depends on besides its models, data and settings. `train_model` documents each field."""

    seed: int = 0
    directory: Path | None = None
    keep_checkpoint: bool = False
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    on_epoch: EpochHook | None = None
    log_metrics: MetricsLogger | None = None


class Trainer:
    """Trains `student` in place.

    Attributes:
        state: What the callbacks see.
        augmentation_policy: Holds the schedule, with the augmentations that were decided.
        best: The best epoch under `watch`.
    """

    def __init__(
        self,
        student: Model,
        teacher: Model | None,
        data: TrainingData,
        schedule: Schedule,
        settings: TrainSettings,
        context: TrainingContext,
    ) -> None:
        if settings.profile and context.directory is None and context.process_group.rank == 0:
            raise QpipeError(f"`profile` needs `directory`, in which it writes {TRACE_NAME}.")
        self._teacher = teacher
        self._data = data
        self._settings = settings
        self._context = context
        process_group = context.process_group
        self._process_group = process_group
        self._mask_enforcer = MaskEnforcer(data.iterate_importance_losses, process_group.synchronize_model)
        self._steps_per_epoch = math.ceil(data.batch_count / settings.accumulate)
        self._epoch_metrics: list[dict[str, float]] = []
        self._loading_seconds = 0.0

        step_count = schedule.epochs * self._steps_per_epoch
        self.state = TrainingState(student, schedule.epochs, step_count, process_group.rank)
        direction = get_watch_direction(settings.watch or LOSS_METRIC, student.signature, data.has_labels)
        self.best = BestEpochTracker(direction, settings.patience)
        self._callbacks = CallbackList(settings.callbacks)
        self._step_runner = StepRunner(student, teacher, schedule, settings, step_count, process_group)
        self.augmentation_policy = AugmentationPolicy(schedule, student, data, settings, context.seed, process_group)
        self._initial_models = [student] if teacher is None else [teacher, student]
        configuration = [
            settings.model_dump(exclude={"loss", "callbacks"}),
            [settings.loss, settings.callbacks],
            schedule.model_dump(),
            [context.seed, data.sample_count, process_group.world_size],
        ]
        self._checkpoints = CheckpointStore(context.directory, self._initial_models, configuration, process_group)

    def run_epochs(self) -> Model:
        """Train from the checkpoint, or from the start, and return a copy of the resulting model."""
        state = self.state
        checkpoint = self._checkpoints.read_checkpoint()
        if checkpoint:
            self._load_checkpoint(checkpoint)
        else:
            self.augmentation_policy.probe_before_training(self._initial_models)
        self._mask_enforcer.start(state.model, state.step / state.steps)
        self._callbacks.dispatch_event("on_start", state)

        directory = self._context.directory
        trace_path = directory / TRACE_NAME if directory and self._settings.profile else None
        with profile_steps(trace_path, self._steps_per_epoch, state.steps) as advance_profiler:
            while state.epoch < state.epochs and not state.stop:
                state.epoch += 1
                state.metrics = self._train_epoch(advance_profiler)
                self._finish_epoch()

        self._callbacks.dispatch_event("on_end", state)
        if not self._context.keep_checkpoint:
            self._checkpoints.delete_checkpoint()
        result = self._step_runner.output_model if self.best.model is None else self.best.model
        return result.copy()

    def _train_epoch(self, advance_profiler: Callable[[], None]) -> dict[str, float]:
        state = self.state
        step_runner = self._step_runner
        accumulate = self._settings.accumulate
        is_reading_free = state.model.device.type == "cpu" and self._process_group.world_size == 1
        check_interval = 1 if is_reading_free else _STEPS_PER_LOSS_CHECK
        losses: list[float] = []
        unchecked_losses: list[Tensor] = []

        state.model.train()
        self._loading_seconds = 0.0
        start_time = time.perf_counter()
        batches = self._iterate_batches()
        description = f"epoch {state.epoch}/{state.epochs}"
        for step_index in track_progress(range(self._steps_per_epoch), description, self._steps_per_epoch):
            batch_count = min(accumulate, self._data.batch_count - step_index * accumulate)
            state.loss, gradient_norm = step_runner.run_step(batches, batch_count, state.step)
            state.step += 1
            unchecked_losses.append(state.loss + 0 * gradient_norm)  # NaN if either is not finite
            if len(unchecked_losses) == check_interval or step_index == self._steps_per_epoch - 1:
                losses += self._read_losses(unchecked_losses, first_step_index=len(losses))
                unchecked_losses.clear()
            self._mask_enforcer(state.model, step_runner.output_model, state.step / state.steps)
            self._callbacks.dispatch_event("on_step", state)
            advance_profiler()
        seconds = time.perf_counter() - start_time
        return {
            "loss": sum(losses) / len(losses),
            "lr": step_runner.optimizer.get_learning_rate(state.step),
            "seconds": seconds,
            "loading_share": self._loading_seconds / seconds,
        }

    def _iterate_batches(self) -> Iterator[Batch]:
        epoch = self.state.epoch
        # Each epoch has its own seed, so that a resumed run shuffles and drops out as an uninterrupted one does.
        seed_sequence = np.random.SeedSequence([self._context.seed, epoch, self._process_group.rank])
        torch.manual_seed(int(seed_sequence.generate_state(1)[0]))
        batches = self._data.iterate_epoch(epoch, self.augmentation_policy.get_augmentation(epoch))
        for _ in range(self._data.batch_count):
            start_time = time.perf_counter()
            with record_function("data"):
                batch = next(batches)
            self._loading_seconds += time.perf_counter() - start_time
            yield batch

    def _read_losses(self, step_losses: list[Tensor], first_step_index: int) -> list[float]:
        """Return `step_losses` averaged over the ranks. Raises QpipeError with the cause if one is not finite."""
        losses = np.mean(self._process_group.gather_values(torch.stack(step_losses).tolist()), axis=0)
        is_finite = np.isfinite(losses)
        if not is_finite.all():
            step_index = first_step_index + int(is_finite.argmin())
            raise QpipeError(
                f"Training met NaN or infinity at step {step_index + 1} of epoch {self.state.epoch}. "
                + self._diagnose_step(step_index)
            )
        return losses.tolist()

    def _diagnose_step(self, step_index: int) -> str:
        learning_rate = self.augmentation_policy.schedule.lr
        first_batch_index = step_index * self._settings.accumulate
        batches = islice(self._iterate_batches(), first_batch_index, first_batch_index + self._settings.accumulate)
        messages = [
            diagnose_divergence(self._step_runner.objective, batch.to(self.state.model.device), learning_rate)
            for batch in batches
        ]
        for rank_messages in self._process_group.gather_values(messages):
            for message in rank_messages:
                if message:
                    return str(message)
        return f"It did not recur on the same batch. Decrease `lr` (now {learning_rate:g})."

    def _finish_epoch(self) -> None:
        state = self.state
        for model in self._get_models().values():
            self._process_group.synchronize_model(model)  # each rank has its own BatchNorm statistics
        output_model = self._step_runner.output_model.eval()
        # A model that is only partly pruned can be neither the best epoch nor the last.
        is_pruning = bool(output_model.history.pending_pruning)
        if self._settings.watch:
            state.metrics["watched"] = self._measure_watched_metric(self._settings.watch, output_model)
            if not is_pruning:
                self.best.record_epoch(state.epoch, output_model, state.metrics["watched"])
                state.stop |= self.best.should_stop(state.epoch)
        if self._context.on_epoch:
            self._context.on_epoch(state, output_model)
        self._callbacks.dispatch_event("on_epoch", state)
        state.stop = any(self._process_group.gather_values(bool(state.stop))) and not is_pruning
        state.metrics = {name: float(value) for name, value in state.metrics.items()}
        self._epoch_metrics.append(state.metrics)
        self._log_epoch(state.epoch, state.metrics)
        self.augmentation_policy.probe_after_epoch(output_model, state.epoch)
        if self._checkpoints.is_writable:
            self._checkpoints.write_checkpoint(self._create_checkpoint())

    def _measure_watched_metric(self, watch: str, model: Model) -> float:
        batches = self._data.iterate_holdout()
        if watch == LOSS_METRIC:
            objective = Objective(model, self._teacher, self._settings)
            return validation.compute_mean_loss(objective, batches, self._process_group)
        for user_metric in select_user_metrics(model.signature.task, watch):
            if user_metric.metric.name == watch:
                return validation.compute_user_metric(model, user_metric, batches, self._process_group)
        return validation.compute_metrics(model, batches, self._process_group)[watch]

    def _log_epoch(self, epoch: int, metrics: dict[str, float]) -> None:
        if self._context.log_metrics:
            self._context.log_metrics(epoch, metrics)
        values = "  ".join(f"{name}={value:.4g}" for name, value in metrics.items())
        console.print(f"  epoch {epoch}/{self.state.epochs}  {values}")

    def _get_models(self) -> dict[str, Model]:
        models = {"student": self.state.model}
        if self._step_runner.ema:
            models["ema"] = self._step_runner.ema.model
        if self.best.model is not None:
            models["best"] = self.best.model
        return models

    def _create_checkpoint(self) -> Checkpoint:
        tensors = {name: dict(model.named_tensors()) for name, model in self._get_models().items()}
        tensors["optimizer"] = self._step_runner.optimizer.state_dict()
        metadata = {
            "model_history": self.state.model.history.model_dump(),
            "schedule": self.augmentation_policy.schedule.model_dump(),
            "epoch_metrics": self._epoch_metrics,
            "best_epoch": self.best.epoch,
            "best_score": self.best.score,
            "stop": self.state.stop,
            "callbacks": self._callbacks.state_dict(),
        }
        return Checkpoint(tensors, metadata)

    @torch.no_grad()
    def _load_checkpoint(self, checkpoint: Checkpoint) -> None:
        state = self.state
        metadata = checkpoint.metadata
        if metadata["best_epoch"]:
            self.best.model = state.model.copy()
            self.best.epoch = metadata["best_epoch"]
            self.best.score = metadata["best_score"]
        for component, model in self._get_models().items():
            model.history = ModelHistory.parse(metadata["model_history"])
            for name, tensor in model.named_tensors():
                tensor.copy_(checkpoint.tensors[component][name])
        self._step_runner.optimizer.load_state_dict(checkpoint.tensors.get("optimizer", {}))
        self._callbacks.load_state_dict(metadata["callbacks"])
        self.augmentation_policy.schedule = Schedule.parse(metadata["schedule"])

        self._epoch_metrics = metadata["epoch_metrics"]
        state.epoch = len(self._epoch_metrics)
        state.step = state.epoch * self._steps_per_epoch
        state.stop = metadata["stop"]
        for epoch, metrics in enumerate(self._epoch_metrics, 1):
            self._log_epoch(epoch, metrics)
        console.print(f"  resuming after epoch {state.epoch}")
