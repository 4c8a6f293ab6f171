"""From a model, data and settings to a trained copy. Float training, recovery after pruning and QAT are one loop."""

from collections.abc import Sequence

from qpipe._utils.errors import QpipeError
from qpipe._utils.progress import console
from qpipe.data.dataset import Sample
from qpipe.ir.layers import to_channels_last
from qpipe.ir.model import Model
from qpipe.training.data import SampleData, TrainingData
from qpipe.training.objective import Objective
from qpipe.training.schedule import create_schedule
from qpipe.training.settings import TrainSettings
from qpipe.training.teacher import check_teacher, prepare_teacher
from qpipe.training.trainer import Trainer, TrainingContext
from qpipe.training.validation import compute_mean_loss

_QAT_CHECK_SAMPLE_COUNT = 64  # more samples compare the losses before and after QAT more reliably, and take longer


def run_training(
    model: Model,
    data: TrainingData | Sequence[Sample],
    settings: TrainSettings,
    *,
    teacher: Model | None = None,
    context: TrainingContext | None = None,
) -> Model:
    """Return a trained copy of `model`. `train_model` is the public form of this function.

    Args:
        model: A float or quantized model.
        data: The training data, or the samples to make it from.
        settings: The user's settings.
        teacher: A model to distil from.
        context: The seed, the checkpoint directory, the other ranks and the hooks.
    """
    context = context or TrainingContext()
    if not isinstance(data, TrainingData):
        data = SampleData(data, model, settings, context.seed, context.process_group)
    settings = _adapt_settings(settings, data)
    schedule = create_schedule(settings, model, data.sample_count)
    student = to_channels_last(model.copy())
    if not schedule.epochs:
        if model.history.pending_pruning:
            raise QpipeError(f"A pruning schedule needs at least one epoch. Increase `epochs` (now {settings.epochs}).")
        student.report = {"epochs": 0}
        return student

    if teacher is not None and (settings.teacher_weight or settings.feature_weight):
        check_teacher(teacher.signature, model.signature)
        teacher = prepare_teacher(teacher, model.device)
    else:
        teacher = None
    trainer = Trainer(student, teacher, data, schedule, settings, context)
    result = trainer.run_epochs()
    # Groups with lr=0 and `freeze_ranges` freeze parameters for this run only.
    for parameter, original_parameter in zip(result.parameters(), model.parameters(), strict=True):
        parameter.requires_grad_(original_parameter.requires_grad)

    if model.history.target:
        result = _select_qat_result(model, result, teacher, data, settings, context)
    else:
        result.history = result.history.replace(float_training=trainer.augmentation_policy.schedule.model_dump())
    result.history = result.history.replace(trained=True, new_layers=())
    result.report = {"epochs": trainer.state.epoch}
    if trainer.best.model is not None:
        result.report["best_epoch"] = trainer.best.epoch
    return result


def _adapt_settings(settings: TrainSettings, data: TrainingData) -> TrainSettings:
    if settings.batch_size not in (None, data.batch_size):
        console.print(f"  the model's fixed batch size of {data.batch_size} replaces batch_size={settings.batch_size}")
    settings = settings.model_copy(update={"batch_size": data.batch_size})
    if not data.has_labels and settings.loss is None:
        settings = settings.model_copy(update={"label_weight": 0.0})
    return settings


def _select_qat_result(
    initial_model: Model,
    trained_model: Model,
    teacher: Model | None,
    data: TrainingData,
    settings: TrainSettings,
    context: TrainingContext,
) -> Model:
    """Return the model with the lower training loss. QAT starts from a working model, and can make it worse."""

    def measure_loss(model: Model) -> float:
        batches = data.iterate_subset(_QAT_CHECK_SAMPLE_COUNT)
        return compute_mean_loss(Objective(model, teacher, settings), batches, context.process_group)

    initial_model = initial_model.copy()
    initial_loss = measure_loss(initial_model)
    final_loss = measure_loss(trained_model)
    if final_loss > initial_loss:
        console.print(
            f"  QAT raised the loss from {initial_loss:.4g} to {final_loss:.4g}, so its input is kept. "
            "Try a lower `lr`."
        )
        return initial_model
    return trained_model
