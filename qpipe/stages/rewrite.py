"""`rewrite`: replace what is slow in integer arithmetic."""

from typing import Annotated

from pydantic import Field

from qpipe.passes.settings import RewriteSettings
from qpipe.pipeline.registry import Reads, stage
from qpipe.pipeline.result import Result
from qpipe.stages import kinds
from qpipe.stages.context import Context


class Rewrite(RewriteSettings):
    input: Annotated[str, Reads(kinds.FLOAT)] = Field(default="model", description="The node whose model is rewritten.")


def _check_settings(settings: Rewrite, context: Context) -> None:
    from qpipe.passes.rewrite import rewrite

    if settings.exclude or settings.size:  # no other setting can be wrong for the model
        rewrite(context.model(), **settings.model_dump(exclude={"input"}))


@stage("rewrite", produces=kinds.FLOAT, depends_on=["data"], check=_check_settings)
def run(settings: Rewrite, context: Context) -> Result:
    from qpipe.passes.rewrite import rewrite

    model = rewrite(context.model(), **settings.model_dump(exclude={"input"}))
    return context.result(model, model.report | context.score(model))
