"""`train`: float training, recovery after pruning, and QAT."""

import shutil
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PositiveInt

from qpipe._utils.progress import console
from qpipe.pipeline.registry import Reads, stage
from qpipe.pipeline.result import Result
from qpipe.stages import kinds
from qpipe.stages.context import Context
from qpipe.stages.model import get_source
from qpipe.stages.ranks import distribute_stage
from qpipe.training.settings import TrainSettings

if TYPE_CHECKING:
    from qpipe.ir.model import Model
    from qpipe.training.callbacks import TrainingState

_VALIDATIONS_PER_RUN = 4  # more give a finer curve in MLflow, at one pass over the validation split each


class TrainStageSettings(TrainSettings):
    """Train a float model, recover a pruned one, or fine-tune a quantized one (QAT)."""

    input: Annotated[str, Reads(*kinds.MODELS, *kinds.AFTER_TRAINING)] = Field(
        default="model", description="The node whose model is trained."
    )
    teacher: Annotated[str | None, Reads(*kinds.MODELS)] = Field(
        default=None, description="The node whose model is distilled from."
    )
    export_every: PositiveInt | None = Field(
        default=None, description="Logs the model as epoch_N.onnx every so many epochs."
    )


def _check_settings(settings: TrainStageSettings, context: Context) -> None:
    """Raise before any node runs for the settings that training would refuse."""
    from qpipe.training.callbacks import CallbackList
    from qpipe.training.data import check_stored_batch_settings
    from qpipe.training.early_stopping import get_watch_direction
    from qpipe.training.objective import create_user_loss
    from qpipe.training.optimizer import map_parameters_to_groups

    if context.data.format == "custom":
        check_stored_batch_settings(settings)
    CallbackList(settings.callbacks)
    create_user_loss(settings.loss, context.device)
    if not (settings.watch or settings.groups):
        return
    model = context.model()
    if settings.watch:
        get_watch_direction(settings.watch, model.signature, context.has_labels(model.signature))
    # The loaded model is not quantized, so it has no activation ranges yet.
    float_groups = {
        name: group
        for name, group in settings.groups.items()
        if not any(pattern.startswith("ranges") for pattern in group.layers or [name])
    }
    map_parameters_to_groups(model, float_groups)


@stage(
    "train",
    produces=lambda _, kind: kinds.AFTER_TRAINING.get(kind, kind),
    depends_on=lambda settings: ["data", "processes", *(["target"] if settings.export_every else [])],
    check=_check_settings,
)
def run_train_stage(settings: TrainStageSettings, context: Context) -> Result:
    """Train a float model, recover a pruned one, or fine-tune a quantized one (QAT)."""
    with distribute_stage("train", settings, context) as distributed_context:
        model, metrics = _train_and_score(settings, distributed_context)
    result = context.result(model, metrics)
    for path in sorted([*context.progress.glob("*.onnx*"), *context.progress.glob("trace.json")]):
        file_key = path.name.replace(".onnx", "").removesuffix(".json")
        result.files[file_key] = shutil.copyfile(path, context.folder / path.name)
    return result


def _train_and_score(settings: TrainStageSettings, context: Context) -> tuple[Model, dict[str, float]]:
    from qpipe.onnx.export import export
    from qpipe.training.api import train_model
    from qpipe.training.data import iterate_evaluation_shard
    from qpipe.training.process_group import ProcessGroup
    from qpipe.training.validation import compute_metrics

    teacher = context.model("teacher") if settings.teacher else None
    model = context.model()
    dataset = context.get_dataset(model.signature)
    process_group = context.ranks or ProcessGroup()

    def score_model(current_model: Model) -> dict[str, float]:
        if not context.has_labels(model.signature):
            return {}
        batches = iterate_evaluation_shard(dataset.val, model.signature, process_group)
        return compute_metrics(current_model, batches, process_group)

    def report_epoch(state: TrainingState, current_model: Model) -> None:
        remaining_epochs = state.epochs - state.epoch
        if remaining_epochs and remaining_epochs % max(2, state.epochs // _VALIDATIONS_PER_RUN) == 0:
            state.metrics |= score_model(current_model)
        if settings.export_every and state.epoch % settings.export_every == 0 and state.rank == 0:
            path = context.progress / f"epoch_{state.epoch}.onnx"
            example_inputs = next(context.batches(current_model, 2))
            export(current_model, path, example_inputs, context.target, float_where_slower=False)
            context.job.attach(path)

    trained_model = train_model(
        model,
        dataset.train,
        teacher=teacher,
        seed=context.seed,
        directory=context.progress if process_group.rank == 0 else None,
        keep_checkpoint=True,  # the runner deletes it once the node's result is stored
        on_epoch=report_epoch,
        log_metrics=context.log,
        process_group=process_group,
        **_get_training_settings(settings, context, model, teacher),
    )
    report = trained_model.report
    trained_model.report = {}
    scores = score_model(trained_model)
    last_epoch = report["epochs"]
    if last_epoch and report.get("best_epoch", last_epoch) == last_epoch:
        context.log(last_epoch, scores)
    return trained_model, report | scores


def _get_training_settings(
    settings: TrainStageSettings, context: Context, model: Model, teacher: Model | None
) -> dict[str, Any]:
    """Return the training settings as keyword arguments of `train_model`."""
    values = {name: getattr(settings, name) for name in TrainSettings.model_fields}

    # Such labels call every other class wrong, or background, and would erase what the teacher knows of it.
    labelled_class_count = len(context.dataset.classes)
    model_class_count = len(model.signature.classes or ())
    is_partly_labelled = 0 < labelled_class_count < model_class_count
    has_teacher = teacher is not None and settings.teacher_weight > 0
    if is_partly_labelled and has_teacher and settings.loss is None and settings.label_weight is None:
        console.print(
            f"  the data labels {labelled_class_count} of the model's {model_class_count} classes, "
            "so only the teacher is learned from (label_weight=0)"
        )
        values["label_weight"] = 0.0

    is_skipped = settings.epochs == 0 or (settings.epochs == "as_needed" and model.history.trained)
    learns_labels = context.has_labels(model.signature) and values["label_weight"] != 0 and not is_skipped
    if settings.loss is None and learns_labels and context.job.lineage:
        values["loss"] = get_source(context).create_loss(model)
    return values
