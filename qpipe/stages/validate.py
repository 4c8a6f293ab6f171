"""`validate`: score and time an ONNX file on its runtime, and gate it against a baseline."""

import json
import math
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, NonNegativeInt, model_validator

from qpipe._utils.errors import QpipeError
from qpipe._utils.progress import console
from qpipe.data.dataset import draw_samples
from qpipe.data.settings import Augmentation
from qpipe.evaluation.gates import Gates, MissedGate
from qpipe.evaluation.result import Evaluation
from qpipe.evaluation.settings import EvaluationSettings
from qpipe.hardware.registry import get_hardware
from qpipe.pipeline.code_digests import describe_code
from qpipe.pipeline.registry import Reads, stage
from qpipe.pipeline.result import Result
from qpipe.stages import kinds
from qpipe.stages.context import Context
from qpipe.targets.target import get_target
from qpipe.tasks.metrics import get_user_metrics
from qpipe.tasks.registry import get_metrics

if TYPE_CHECKING:
    from qpipe.evaluation.predictors import OnnxFile

_SELECTION_SAMPLE_COUNT = 256  # more rank a sweep's trials more reliably, and lengthen each trial
# The baseline has learned the plain training images. A flip could change an image's class.
_SELECTION_AUGMENTATION = Augmentation(mosaic=0, flip=0)


class Validate(EvaluationSettings, Gates):
    """The settings of the `validate` stage."""

    input: Annotated[str, Reads(kinds.ONNX)] = Field(default="model", description="The node of the file to validate.")
    against: Annotated[str | None, Reads(kinds.ONNX)] = Field(
        default=None, description="The node of the baseline file."
    )
    pictures: NonNegativeInt = Field(default=4, description="The number of validation images in the report.")

    def get_cache_key(self) -> list[Any]:
        """Return what the result depends on beside the settings: the registered metrics, with their code."""
        return [
            [
                repr(user_metric.metric),
                user_metric.task,
                describe_code([user_metric.function, user_metric.reduce]),
            ]
            for user_metric in get_user_metrics()
        ]

    @model_validator(mode="after")
    def _check_gates(self) -> Self:
        relative_limits = (self.max_drop, self.max_error, self.max_unlabelled_error, self.min_speedup or None)
        if not self.against and any(limit is not None for limit in relative_limits):
            raise ValueError(
                "max_drop, max_error, max_unlabelled_error and min_speedup need `against`, "
                "the node of the baseline file"
            )
        if self.against == self.input:
            raise ValueError(f"`input` and `against` are both '{self.input}'; `against` must name the baseline's node")
        if not self.seconds and (self.min_speedup or self.max_latency_ms):
            raise ValueError("min_speedup and max_latency_ms need a timing, which seconds=0 turns off")
        if not self.seconds and self.against and self.min_speedup is None:
            raise ValueError("seconds=0 turns off the timing, so turn off the default speed gate too: min_speedup=0")
        return self


def _check(settings: Validate, context: Context) -> None:
    from qpipe.stages.validation_checks import check_before_training

    runtime = get_target(context.target).runtime
    if runtime != context.target and (settings.min_speedup or settings.max_latency_ms):
        raise QpipeError(f"min_speedup and max_latency_ms cannot be measured for target={context.target}.")
    get_hardware().get_runtime_version(runtime)  # raises if the runtime is not installed
    check_before_training(context, settings.metric)


@stage("validate", depends_on=["data", "target", "machine", "sweep"], check=_check)
def run(settings: Validate, context: Context) -> Result:
    """Score and time the file, and fail if it misses a gate or the comparison is no evidence."""
    from qpipe.evaluation.evaluate import evaluate_model
    from qpipe.evaluation.predictors import OnnxFile
    from qpipe.stages.review import create_review
    from qpipe.stages.validation_checks import find_baseline_problems

    context.initialize_torch()
    files = {
        setting: OnnxFile(result.files["onnx"], context.target, settings.threads)
        for setting, result in context.inputs.items()
    }
    file = files["input"]
    baseline = files.get("against")
    samples = context.get_dataset(file.signature).val
    evaluation_settings = settings.model_dump(include=set(EvaluationSettings.model_fields))
    evaluation = evaluate_model(file, samples, baseline, target=context.target, **evaluation_settings)

    missed_gates = []
    if baseline:
        missed_gates += [
            MissedGate("other", problem) for problem in find_baseline_problems(context, file, baseline, evaluation)
        ]
    # Without a baseline nothing is claimed about accuracy, so a model with random weights may be timed.
    if baseline or evaluation.has_non_finite_outputs:
        missed_gates += [MissedGate("accuracy", problem) for problem in evaluation.problems]
    is_newly_quantized = bool(baseline and file.target and not baseline.target)
    missed_gates += settings.find_missed_gates(evaluation, is_newly_quantized=is_newly_quantized)

    review = create_review(context, files, samples, evaluation, settings, settings.pictures)
    review["notes"] = _create_notes(settings, context, evaluation)
    for note in review["notes"]:
        console.print(f"  {note}")
    review_path = context.folder / "review.json"
    review_path.write_text(json.dumps(review))

    metrics = dict(evaluation)
    for name, value in context.inputs["input"].metrics.items():
        if name.startswith("simulated_"):
            metrics[name] = value
    if isinstance(settings.max_drop, float) and not evaluation.metric:
        metrics["max_drop_unmeasured"] = 1
    if context.job.properties.get("sweep"):
        metrics.update(_measure_selection_metrics(settings, context, file, baseline))
    for missed_gate in missed_gates:
        metrics["accuracy_gate_missed" if missed_gate.kind == "accuracy" else "other_gate_missed"] = 1

    # Another timing may come out differently, but another scoring will not.
    depends_on_timing = "timing_unconverged" in evaluation or any(gate.kind == "speed" for gate in missed_gates)
    return Result(
        {name: value for name, value in metrics.items() if math.isfinite(value)},  # JSON has no NaN
        {"review": review_path},
        failure=" ".join(missed_gate.message for missed_gate in missed_gates) or None,
        conclusive=not depends_on_timing,
        provisional=depends_on_timing,
    )


def _create_notes(settings: Validate, context: Context, evaluation: Evaluation) -> list[str]:
    """Return what the user would otherwise wrongly assume about the measurements."""
    notes = []
    error_limit = settings.get_error_limit(has_labels=False)
    if error_limit and not evaluation.metric:
        setting, limit = error_limit
        cause = "The data has no labels"
        if context.dataset.label_type:
            cause = f"The data has {context.dataset.label_type.description}, which model.outputs does not predict"
        notes.append(f"{cause}, so no drop is measured. The gate is output_error <= {limit:g} ({setting}).")
    if "timing_unconverged" in evaluation:
        notes.append("The timing's interval was still wide at the timeout. Run again on an idle machine to narrow it.")
    return notes


def _measure_selection_metrics(
    settings: Validate, context: Context, file: OnnxFile, baseline: OnnxFile | None
) -> dict[str, float]:
    """Return the scores that a sweep ranks its trials by. They use training images, so the verdict stays unbiased."""
    from qpipe.evaluation.evaluate import evaluate_model

    samples = draw_samples(context.get_dataset(file.signature).train, _SELECTION_SAMPLE_COUNT, seed=0)
    augmentation = _SELECTION_AUGMENTATION if context.has_labels(file.signature) else None
    evaluation = evaluate_model(
        file, samples, baseline, target=context.target, augmentation=augmentation, metric=settings.metric, seconds=0
    )
    names = [*get_metrics(), "drop", "output_error"]
    return {f"selection_{name}": evaluation[name] for name in names if name in evaluation}
