"""`prune`: choose and mask the channels or weights to remove."""

from typing import Annotated

from pydantic import Field, model_validator

from qpipe.pipeline.registry import Reads, stage
from qpipe.pipeline.result import Result
from qpipe.pruning.settings import MAX_SAMPLE_COUNT, PruneSettings
from qpipe.stages import kinds
from qpipe.stages.context import Context


class Prune(PruneSettings):
    input: Annotated[str, Reads(kinds.FLOAT, kinds.MASKED)] = Field(
        default="model", description="The node whose model is pruned."
    )

    @model_validator(mode="before")
    @classmethod
    def _prefer_latency_to_speedup(cls, values: dict[str, object]) -> dict[str, object]:
        """Let `latency_ms` on the command line override the `speedup` in a recipe."""
        return {**values, "speedup": None} if values.get("latency_ms") else values


def _get_output_kind(settings: Prune, input_kind: str) -> str:
    if settings.schedule != "one_shot":
        return kinds.SCHEDULED if settings.pattern == "channels" else kinds.SCHEDULED_SPARSITY
    return kinds.MASKED if settings.pattern == "channels" else input_kind


def _list_dependencies(settings: Prune) -> list[str]:
    return ["data", "target", "machine"] if settings.has_latency_budget else ["data", "target"]


def _check_settings(settings: Prune, context: Context) -> None:
    from qpipe.pruning.prune import prepare_for_pruning

    prepare_for_pruning(context.model(), settings, context.target)


@stage("prune", produces=_get_output_kind, depends_on=_list_dependencies, check=_check_settings)
def run(settings: Prune, context: Context) -> Result:
    from qpipe.ir.storage import load
    from qpipe.pruning.prune import prune_with_settings

    # `speedup` counts from the model that the recipe loaded, not from this node's input.
    baseline = load(context.job.lineage[0].result.files["model"]) if settings.has_latency_budget else None
    model = context.model()
    prune_settings = PruneSettings.parse(settings.model_dump(exclude={"input"})).resolve_importance(has_data=True)
    batches = context.batches(model, MAX_SAMPLE_COUNT)
    masked_model = prune_with_settings(model, prune_settings, context.target, context.iterate_losses, batches, baseline)

    metrics = {name: value for name, value in masked_model.report.items() if isinstance(value, float)}
    if not masked_model.history.pending_pruning:
        metrics.update(context.score(masked_model))
    return context.result(masked_model, metrics)
