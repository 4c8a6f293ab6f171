"""The sequence of passes that gives a target's integer kernels more of the graph."""

from qpipe.ir.model import Model
from qpipe.passes.attention import decompose_attention
from qpipe.passes.global_pooling import replace_spatial_means
from qpipe.passes.silu import decompose_silu
from qpipe.passes.transposed import replace_transposed_convolutions
from qpipe.targets.simplify import simplify_model
from qpipe.targets.target import Target


def prepare_model(model: Model, target: Target) -> None:
    """Edit a float `model` in place for quantization on `target`. Its outputs in eval mode do not change."""
    simplify_model(model, target)
    replace_spatial_means(model)
    if "transposed" not in target.integer_layers and not model.history.sparse:
        replace_transposed_convolutions(model)
    if {"sigmoid", "mul"} <= target.integer_operators:
        decompose_silu(model)
    if "attention" in target.integer_layers:
        decompose_attention(model)
    model.remove_dead_code()
