"""`checkpoint`: write a float model in the format that its source reads."""

from typing import Annotated

from pydantic import Field

from qpipe._utils.settings import Settings
from qpipe.pipeline.registry import Reads, stage
from qpipe.pipeline.result import Result
from qpipe.stages import kinds
from qpipe.stages.context import Context
from qpipe.stages.model import get_source


class CheckpointSettings(Settings):
    """The settings of the `checkpoint` stage."""

    input: Annotated[str, Reads(kinds.FLOAT, kinds.MASKED)] = Field(
        default="model", description="The node of the float model to write."
    )


@stage("checkpoint", produces="checkpoint", depends_on=[])
def run_checkpoint_stage(settings: CheckpointSettings, context: Context) -> Result:
    """Write the model as its source's own kind of checkpoint. A source without one gives no file."""
    from qpipe.pruning.restoration import restore_module

    return Result(files=get_source(context).write_checkpoint(context.model().cpu(), context.folder, restore_module))
