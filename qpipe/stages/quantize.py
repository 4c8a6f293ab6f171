"""`quantize`: insert quantizers and calibrate them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, PositiveInt

from qpipe.pipeline.registry import Reads, stage
from qpipe.pipeline.result import Result
from qpipe.quantization.settings import QuantizeSettings
from qpipe.stages import kinds
from qpipe.stages.context import Context

if TYPE_CHECKING:
    from qpipe.ir.model import Model
    from qpipe.ir.signature import ModelSignature

# `max_drop` is measured on training images, so that the validation split only gives the verdict. More would lower the
# noise of each step of the search, and slow it.
_SCORED_SAMPLE_COUNT = 256


class Quantize(QuantizeSettings):
    input: Annotated[str, Reads(kinds.FLOAT, kinds.MASKED)] = Field(
        default="model", description="The node whose model is quantized."
    )
    samples: PositiveInt = Field(default=128, description="The number of training images to calibrate on.")


def _check_settings(settings: Quantize, context: Context) -> None:
    from qpipe.quantization.quantize import check_settings

    check_settings(context.model(), settings, context.target)


@stage("quantize", produces=kinds.QUANTIZED, check=_check_settings)
def run(settings: Quantize, context: Context) -> Result:
    from qpipe.quantization.quantize import quantize

    model = context.model()
    batches = context.batches(model, settings.samples)
    score = None if settings.max_drop is None else _create_score_function(model.signature, context)
    quantize_settings = settings.model_dump(include=set(QuantizeSettings.model_fields), exclude_unset=True)
    quantized = quantize(model, batches, context.target, score=score, **quantize_settings)

    metrics = {**context.score(quantized), "damage": quantized.report["damage"]}
    if "kept_in_float" in quantized.report:
        metrics["layers_kept_in_float"] = len(quantized.report["kept_in_float"])
    return context.result(quantized, metrics)


def _create_score_function(signature: ModelSignature, context: Context) -> Callable[[Model], float] | None:
    """Return the task's first metric as a function of a model, signed so that higher is better. None without labels."""
    from qpipe.data.dataset import draw_samples
    from qpipe.evaluation.scoring import score_model
    from qpipe.tasks.registry import get_task

    metrics = get_task(signature).metrics
    if not metrics or not context.has_labels(signature):
        return None
    metric = metrics[0]
    sign = 1 if metric.higher_is_better else -1
    # Another seed than that of the calibration images.
    samples = draw_samples(context.get_dataset(signature).train, _SCORED_SAMPLE_COUNT, context.seed + 1)
    return lambda model: sign * score_model(model, samples)[metric.name]
