"""`speedup`: remove the masked channels."""

from typing import Annotated

from pydantic import Field, FilePath

from qpipe._utils.errors import ConfigError
from qpipe._utils.settings import Settings
from qpipe.pipeline.registry import Reads, stage
from qpipe.pipeline.result import Result
from qpipe.stages import kinds
from qpipe.stages.context import Context
from qpipe.tasks.registry import get_metrics


class Speedup(Settings):
    input: Annotated[str, Reads(kinds.MASKED, kinds.FLOAT)] = Field(
        default="model", description="The node whose masked channels are removed."
    )
    masks: FilePath | None = Field(default=None, description="An NNI masks file to apply first.")


def _get_output_kind(settings: Speedup, input_kind: str) -> str:
    if input_kind == kinds.FLOAT and not settings.masks:
        raise ConfigError(
            f"'{settings.input}' has no masked channels. Read a `prune` node of channels, or set `masks`."
        )
    return kinds.FLOAT


@stage("speedup", produces=_get_output_kind, depends_on=[])
def run(settings: Speedup, context: Context) -> Result:
    from qpipe.pruning.speedup import speedup

    model = speedup(context.model(), settings.masks)
    metrics = {"output_error": model.report["output_error"]}
    if not settings.masks:
        # The model is equivalent to its input, so the input's scores still hold.
        input_metrics = context.inputs["input"].metrics
        metrics.update({name: value for name, value in input_metrics.items() if name in get_metrics()})
    for name in ("parameters", "macs"):
        metrics[f"{name}_before"], metrics[name] = model.report[name]
    return context.result(model, metrics)
