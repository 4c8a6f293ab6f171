"""`evaluate_model`: the measurements of the `validate` stage, for models, modules and files."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Sample
from qpipe.data.settings import Augmentation
from qpipe.evaluation import evidence
from qpipe.evaluation.batches import convert_user_batches, load_sample_batches
from qpipe.evaluation.output_error import OutputError
from qpipe.evaluation.predictors import Evaluable, OnnxFile, Predictor, TorchModel, open_predictor, share_description
from qpipe.evaluation.result import Evaluation
from qpipe.evaluation.scores import Scores, compare_scores
from qpipe.evaluation.settings import EvaluationSettings, select_metric, select_user_metrics
from qpipe.evaluation.speed import measure_speed
from qpipe.ir.structure import to_keyword_arguments
from qpipe.onnx.export import export
from qpipe.targets.target import DEFAULT_TARGET, get_target
from qpipe.tasks.loading import Batch
from qpipe.tasks.user_batches import get_fixed_batch_size, get_user_labels, infer_task


def evaluate_model(
    model: Evaluable,
    loader: Iterable[Any],
    against: Evaluable | None = None,
    *,
    target: str | None = None,
    augmentation: Augmentation | None = None,
    **settings: Any,
) -> Evaluation:
    """Score and time a model or an ONNX file, and compare it with a baseline. Each runs once over the data.

    A model is scored in PyTorch, on its own device, and is exported to a temporary file for its size and latency.

    Args:
        model: A captured model, a module that can be captured, or the path of a file that qpipe exported.
        loader: Batches of inputs alone, of `(*inputs, labels)` or of dicts, or else qpipe's own samples. It is
            iterated once. Class indices make a model with one output [batch, classes] a classifier.
        against: The baseline, in any of the forms of `model`.
        target: Whose runtime runs the files. By default it is the target that `model` was quantized for.
        augmentation: For qpipe's own samples, scores seeded random views instead of the plain images.
        **settings: `metric`, `batch_size`, `threads`, `seconds` and `timeout_seconds`, as for the `validate` stage.
            `seconds=0` turns off the timing, and with it the export.

    Returns:
        A dict of the metrics of `validate`. Its `problems` lists what, if anything, makes them meaningless.
    """
    parsed_settings = EvaluationSettings.parse(settings)
    items = iter(loader)
    first_item = next(items, None)
    if first_item is None:
        raise QpipeError("`loader` gave no batches.")
    predictors = [open_predictor(model, first_item, target, parsed_settings.threads)]
    target = target or predictors[0].target or DEFAULT_TARGET
    if against is not None:
        predictors.append(open_predictor(against, first_item, target, parsed_settings.threads))
    _check_batch_size(predictors[0], parsed_settings)
    _align_signatures(predictors, first_item)

    signatures = [predictor.signature for predictor in predictors]
    if isinstance(first_item, Sample):
        batches = load_sample_batches([first_item, *items], signatures, augmentation)
    elif augmentation:
        raise QpipeError("`augmentation` is for qpipe's own samples. Augment in `loader` instead.")
    else:
        batches = convert_user_batches(chain([first_item], items), signatures)
    first_batches = next(batches)

    with tempfile.TemporaryDirectory() as directory:
        files = _get_files(predictors, first_batches, Path(directory), target, parsed_settings)
        evaluation = _score_predictors(predictors, first_batches, batches, parsed_settings.metric)
        for prefix, file in zip(("", "baseline_"), files, strict=False):
            evaluation[f"{prefix}size_mb"] = file.size_mb
        # A fallback runtime gives the target's outputs, but not its speed.
        if parsed_settings.seconds and get_target(target).runtime == target:
            speed = measure_speed(
                files,
                [batch.inputs for batch in first_batches],
                batch_size=parsed_settings.batch_size,
                min_seconds=parsed_settings.seconds,
                timeout_seconds=parsed_settings.get_timeout_seconds(),
            )
            evaluation.update(speed.metrics)
            evaluation.kernels = speed.kernels
    return evaluation


def _check_batch_size(predictor: Predictor, settings: EvaluationSettings) -> None:
    fixed_size = get_fixed_batch_size(predictor.signature)
    if fixed_size and settings.batch_size not in (1, fixed_size):
        raise QpipeError(f"batch_size={settings.batch_size} cannot be timed: the model's is fixed at {fixed_size}.")


def _align_signatures(predictors: Sequence[Predictor], first_item: Any) -> None:
    """Give every predictor the same task, and the baseline the thresholds that the model has embedded."""
    candidate = predictors[0]
    baseline = predictors[-1]
    share_description(candidate, baseline)
    share_description(baseline, candidate)
    for predictor in predictors:
        if not predictor.signature.task and get_user_labels(predictor.signature, first_item) is not None:
            _infer_predictor_task(predictor, first_item)
    if candidate.signature.task != baseline.signature.task:
        raise QpipeError(
            f"The model's task is {candidate.signature.task}, and the baseline's is {baseline.signature.task}. "
            "Describe both with the same output roles."
        )
    if not baseline.signature.suppression:
        baseline.signature = baseline.signature.replace(suppression=candidate.signature.suppression)


@torch.no_grad()
def _infer_predictor_task(predictor: Predictor, user_batch: Any) -> None:
    parts = list(convert_user_batches([user_batch], [predictor.signature]))
    row_count = sum(len(batch.samples) for (batch,) in parts)
    outputs = predictor.predict(parts[0][0].inputs)
    shapes = [(row_count, *output.shape[1:]) for output in outputs]
    predictor.signature = infer_task(predictor.signature, shapes, user_batch)


def _get_files(
    predictors: Sequence[Predictor],
    batches: Sequence[Batch],
    directory: Path,
    target: str,
    settings: EvaluationSettings,
) -> list[OnnxFile]:
    """Return each predictor's file. Without a timing, models are not exported, and only leading files are returned."""
    files = []
    for index, predictor in enumerate(predictors):
        if isinstance(predictor, OnnxFile):
            files.append(predictor)
        elif isinstance(predictor, TorchModel) and settings.seconds:
            path = directory / f"{index}.onnx"
            try:
                export(predictor.model, path, to_keyword_arguments(predictor.signature, batches[index].inputs), target)
            except QpipeError as error:
                raise QpipeError(f"{error} To score the model without exporting it, pass seconds=0.") from error
            files.append(OnnxFile(path, target, settings.threads))
        else:
            break
    return files


@torch.no_grad()
def _score_predictors(
    predictors: Sequence[Predictor],
    first_batches: list[Batch],
    other_batches: Iterator[list[Batch]],
    metric_name: str | None,
) -> Evaluation:
    """Run the model, and its baseline if there is one, once over the batches."""
    signatures = [predictor.signature for predictor in predictors]
    task_name = signatures[0].task
    has_labels = first_batches[0].targets is not None
    metric = select_metric(task_name, metric_name, has_labels)
    user_metrics = select_user_metrics(task_name, metric_name)
    titles = ("model", "baseline")[: len(predictors)]
    monitors = [evidence.OutputMonitor(title) for title in titles]
    all_scores = [Scores(signature, user_metrics) for signature in signatures] if metric else []
    output_error = OutputError(*signatures) if len(signatures) > 1 else None

    example_count = 0
    for batches in chain([first_batches], other_batches):
        if (batches[0].targets is not None) != has_labels:
            raise QpipeError("Some batches of `loader` have labels, and others have none.")
        example_count += len(batches[0].samples)
        outputs: list[list[Tensor]] = []
        for index, (predictor, batch) in enumerate(zip(predictors, batches, strict=True)):
            outputs.append(predictor.predict(batch.inputs))
            monitors[index].add_batch(outputs[index], batch)
            if metric:
                all_scores[index].add_batch(outputs[index], batch)
        if output_error:
            output_error.add_batch(outputs[0], batches[0], outputs[1], batches[1])

    evaluation = Evaluation()
    evaluation.metric = metric
    evaluation.records = [scores.records for scores in all_scores]
    if metric:
        evaluation.update(
            compare_scores(all_scores[0], all_scores[1], metric) if output_error else all_scores[0].metrics
        )
    if output_error:
        error = output_error.compute_error()
        if not (metric and math.isinf(error)):  # with labels, outputs of different shapes need no comparing
            evaluation["output_error"] = error

    non_finite_problems = [monitor.find_non_finite_problem() for monitor in monitors]
    if any(non_finite_problems):
        evaluation.has_non_finite_outputs = True
        evaluation.problems = list(filter(None, non_finite_problems))
        evaluation.update(dict.fromkeys(evaluation, math.nan))  # an argmax or a suppression would hide the NaN
        return evaluation
    problems = [evidence.find_example_count_problem(example_count)]
    problems.append(monitors[-1].find_constant_problem() or monitors[0].find_constant_problem())
    if metric:
        problems.append(evidence.find_score_problem(all_scores[-1], metric, titles[-1]))
    evaluation.problems = list(filter(None, problems))
    return evaluation
