"""The node that every recipe starts from: it loads and captures the model."""

from qpipe.pipeline.dag import SOURCE, Node
from qpipe.pipeline.registry import Stage
from qpipe.pipeline.result import Result
from qpipe.sources.source import Source
from qpipe.stages import kinds
from qpipe.stages.context import Context


def create_source_node(source: Source) -> Node:
    """Return the DAG's first node, whose settings are `source`."""
    stage = Stage(SOURCE, _load_model, type(source), kinds.FLOAT, frozenset({"data"}), source.is_cacheable, None)
    return Node(SOURCE, stage, source, {})


def get_source(context: Context) -> Source:
    """Return the source from which the `input` of a stage descends."""
    source = context.job.lineage[0].settings
    assert isinstance(source, Source)
    return source


def _load_model(source: Source, context: Context) -> Result:
    context.initialize_torch()
    model = source.load_model(context.dataset, context.data.image_size)
    context.get_dataset(model.signature)  # fail now on classes that the model does not know
    return context.result(model, {"parameters": sum(parameter.numel() for parameter in model.parameters())})
