"""The checks of `validate` that need the pipeline: where the baseline comes from, and what is known before training."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Sample, draw_samples
from qpipe.evaluation.evaluate import evaluate_model
from qpipe.evaluation.evidence import MIN_EXAMPLE_COUNT, find_example_count_problem
from qpipe.evaluation.predictors import OnnxFile
from qpipe.evaluation.result import Evaluation
from qpipe.evaluation.settings import select_metric
from qpipe.ir.model import Model
from qpipe.ir.signature import ModelSignature
from qpipe.ir.storage import load
from qpipe.pipeline.result import Step
from qpipe.stages.context import Context
from qpipe.tasks.loading import create_loader
from qpipe.tasks.registry import get_task
from qpipe.tasks.user_batches import count_rows, free_batch_axis

# A baseline that looks sound on this many images is not scored on the rest. More would delay every training run.
_PREVIEW_SAMPLE_COUNT = 64
_UNTRAINED_BASELINE = (
    "The baseline has untrained weights, so agreeing with it proves nothing. Set model.weights, set "
    "model.trained=true if the model's own code loads its weights, or train the model before the baseline's export."
)
_SAME_FILE = "The file is identical to its baseline, so the comparison proves nothing. Check `input` and `against`."


def check_before_training(context: Context, metric_name: str | None) -> None:
    """Raise QpipeError if the source model and the data already show that `validate` will fail.

    Args:
        context: The context of a stage's `check`, whose input is the source model.
        metric_name: The setting `metric`.
    """
    model = context.model()
    signature = model.signature
    has_labels = context.has_labels(signature)
    # A user's metric for a model without a task gets the whole of each custom batch.
    select_metric(signature.task, metric_name, has_labels or not (signature.task or signature.preprocessing))
    baseline_lineage = context.job.lineages.get("against")
    if not baseline_lineage:
        return

    samples = context.get_dataset(signature).val
    _raise_problem(find_example_count_problem(_count_examples(samples, signature)))
    if has_labels:
        task = get_task(signature)
        _raise_problem(task.find_label_problem([task.get_label(sample) for sample in samples]))
    baseline_steps = _select_changing_steps(baseline_lineage, model)
    if not model.history.trained and not any(map(_may_train, baseline_steps)):
        raise QpipeError(_UNTRAINED_BASELINE)
    input_steps = _select_changing_steps(context.job.lineage, model)
    if _describe_steps(input_steps) == _describe_steps(baseline_steps):
        raise QpipeError(_SAME_FILE)
    is_baseline_source = [step.stage for step in baseline_steps] == ["export"]
    has_pending_training = any(step.stage == "train" and not step.result.files for step in input_steps)
    if is_baseline_source and has_pending_training:
        _check_baseline_outputs(model, samples, metric_name)


def find_baseline_problems(context: Context, file: OnnxFile, baseline: OnnxFile, evaluation: Evaluation) -> list[str]:
    """Return the reasons why `baseline` is no reference for `file`, whatever the validation examples."""
    problems = []
    model_paths = [
        step.result.files["model"] for step in context.job.lineages["against"] if "model" in step.result.files
    ]
    if model_paths and not load(model_paths[-1]).history.trained:
        problems.append(_UNTRAINED_BASELINE)
    if evaluation.get("output_error") == 0 and file.has_same_graph(baseline):
        problems.append(_SAME_FILE)
    return problems


def _raise_problem(problem: str | None) -> None:
    if problem:
        raise QpipeError(problem)


def _count_examples(samples: Sequence[Sample], signature: ModelSignature) -> int:
    """Return the number of examples, exactly if it is below the minimum. A sample of custom data is a whole batch."""
    if signature.preprocessing:
        return len(samples)
    batches = islice(create_loader(samples, free_batch_axis(signature)), MIN_EXAMPLE_COUNT)
    return sum(count_rows(batch.inputs) for batch in batches)


def _select_changing_steps(lineage: Sequence[Step], source: Model) -> list[Step]:
    """Return the steps after the source, without the leading `train` nodes that will run for no epochs."""
    idle_epochs = (0, "as_needed") if source.history.trained else (0,)
    steps = list(lineage[1:])
    while steps and steps[0].stage == "train" and getattr(steps[0].settings, "epochs", None) in idle_epochs:
        del steps[0]
    return steps


def _may_train(step: Step) -> bool:
    """Return whether `step` is a `train` node, or a user's stage, of which nothing is known."""
    return step.stage == "train" or not type(step.settings).__module__.startswith("qpipe.")


def _describe_steps(steps: Sequence[Step]) -> list[tuple[str, dict[str, Any]]]:
    return [(step.stage, step.settings.model_dump(exclude={"input"})) for step in steps]


def _check_baseline_outputs(model: Model, samples: Sequence[Sample], metric_name: str | None) -> None:
    preview = draw_samples(samples, _PREVIEW_SAMPLE_COUNT, seed=0)
    problems = evaluate_model(model, preview, metric=metric_name, seconds=0).problems
    # All samples can show that a weak model is better than chance where a few cannot.
    if problems and len(samples) > len(preview):
        problems = evaluate_model(model, samples, metric=metric_name, seconds=0).problems
    _raise_problem(" ".join(problems))
