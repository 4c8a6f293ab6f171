"""What `validate` records for the run's report, beyond its metrics."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Sample
from qpipe.evaluation.layers import describe_layers
from qpipe.evaluation.predictors import OnnxFile, Predictor
from qpipe.evaluation.result import Evaluation
from qpipe.evaluation.samples import draw_disagreements
from qpipe.evaluation.settings import EvaluationSettings
from qpipe.evaluation.speed import create_timing_inputs
from qpipe.hardware.timing import measure_latencies
from qpipe.ir.model import Model
from qpipe.ir.shapes import hash_architecture
from qpipe.ir.storage import load
from qpipe.onnx.export import export
from qpipe.stages.context import Context
from qpipe.tasks.loading import create_loader
from qpipe.tasks.user_batches import get_fixed_batch_size

_HISTORY_TIMING_SECONDS = 0.5  # no gate reads these latencies, so a longer timing would only steady the report's bars
_METRIC_PREFIXES = {"input": "", "against": "baseline_"}

type Costs = dict[str, float]  # `size_mb`, and `latency_ms` if the target can be timed


def create_review(
    context: Context,
    files: Mapping[str, OnnxFile],
    samples: Sequence[Sample],
    evaluation: Evaluation,
    settings: EvaluationSettings,
    picture_count: int,
) -> dict[str, Any]:
    """Return the content of `review.json`.

    Args:
        context: The context of the `validate` node.
        files: The file and its baseline, by the settings `input` and `against`.
        samples: The validation samples.
        evaluation: The measurements of `files` on `samples`.
        settings: How they were timed.
        picture_count: The number of images to draw.
    """
    file = files["input"]
    review: dict[str, Any] = {
        "quantized": bool(file.target),
        "metric": evaluation.metric and evaluation.metric.name,
        "history": _measure_history(context, file, samples[0], evaluation, settings),
        "layers": _describe_file_layers(context, samples[0], evaluation),
    }
    if context.has_labels(file.signature) and evaluation.records and not evaluation.has_non_finite_outputs:
        predictors: dict[str, Predictor] = {"baseline": files["against"]} if "against" in files else {}
        predictors["int8" if file.target else "file"] = file
        review["samples"] = draw_disagreements(samples, predictors, evaluation.records[::-1], picture_count)
    return review


def _measure_history(
    context: Context, file: OnnxFile, sample: Sample, evaluation: Evaluation, settings: EvaluationSettings
) -> list[Costs]:
    """Return the costs of each node up to the file. Training and masking change no cost, so few are exported."""
    costs_by_architecture: dict[str, Costs] = {}
    for setting, lineage in context.job.lineages.items():
        model_path = lineage[-2].result.files.get("model")
        if model_path:
            costs_by_architecture.setdefault(hash_architecture(load(model_path)), _get_costs(evaluation, setting))

    history: list[Costs] = []
    exported_files: list[tuple[OnnxFile, Costs]] = []
    with tempfile.TemporaryDirectory(dir=context.folder) as directory:
        for index, step in enumerate(context.job.lineage[:-1]):
            if "model" not in step.result.files:
                history.append({})
                continue
            model = load(step.result.files["model"])
            architecture = hash_architecture(model)
            if architecture not in costs_by_architecture:
                costs = costs_by_architecture[architecture] = {}
                exported_file = _try_export(model, Path(directory, f"{index}.onnx"), context.target, settings.threads)
                if exported_file:
                    costs["size_mb"] = exported_file.size_mb
                    exported_files.append((exported_file, costs))
            history.append(costs_by_architecture[architecture])
        if exported_files and "latency_ms" in evaluation:
            batch_size = get_fixed_batch_size(file.signature) or settings.batch_size
            _add_latencies(exported_files, sample, batch_size, min(settings.seconds, _HISTORY_TIMING_SECONDS))
    return [*history, _get_costs(evaluation, "input")]


def _get_costs(evaluation: Evaluation, setting: str) -> Costs:
    prefix = _METRIC_PREFIXES[setting]
    return {name: evaluation[prefix + name] for name in ("size_mb", "latency_ms") if prefix + name in evaluation}


def _try_export(model: Model, path: Path, target: str, threads: int | None) -> OnnxFile | None:
    try:
        export(model, path, target=target, float_where_slower=False)
    except QpipeError:
        return None  # a gap in the report is no reason to fail the final file
    return OnnxFile(path, target, threads)


def _add_latencies(files: Sequence[tuple[OnnxFile, Costs]], sample: Sample, batch_size: int, seconds: float) -> None:
    inputs = []
    for file, _ in files:
        (batch,) = create_loader([sample], file.signature)
        inputs.append(create_timing_inputs(file.signature, batch.inputs, batch_size))
    latencies = measure_latencies([file.session for file, _ in files], inputs, seconds)
    for (_, costs), latency_ms in zip(files, latencies, strict=True):
        costs["latency_ms"] = latency_ms


def _describe_file_layers(context: Context, sample: Sample, evaluation: Evaluation) -> list[dict[str, Any]]:
    original_path = context.job.lineage[0].result.files.get("model")
    model_path = context.job.lineage[-2].result.files.get("model")
    if not (original_path and model_path):  # a user's stage made the file
        return []
    model = load(model_path)
    (batch,) = create_loader([sample], model.signature)
    has_float_regions = bool(context.inputs["input"].metrics.get("layers_faster_in_float"))
    return describe_layers(model, load(original_path), batch.inputs, evaluation.kernels, has_float_regions)
