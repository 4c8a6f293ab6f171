"""`rewrite`: replace what is slow in integer arithmetic, before the training that recovers the accuracy."""

from typing import Any

import torch
from torch import fx, nn

from qpipe._utils.errors import QpipeError
from qpipe.ir.decoding import find_decoding_tail
from qpipe.ir.equivalence import assert_equivalent, create_output_measure
from qpipe.ir.model import Model, require_float
from qpipe.ir.names import select_nodes
from qpipe.ir.operators import (
    CONVOLUTIONS,
    TRANSPOSED_CONVOLUTIONS,
    aten,
    get_first_input,
    get_module_name,
    get_operator_name,
)
from qpipe.passes.activations import fuse_activations
from qpipe.passes.batch_norm_folding import fold_batch_norms
from qpipe.passes.branches import merge_branches
from qpipe.passes.settings import RewriteSettings

# These differ from ReLU mainly near zero. Every target fuses a ReLU into the convolution before it.
_RELU_LIKE_ACTIVATIONS = frozenset({"celu", "elu", "gelu", "hardswish", "leaky_relu", "mish", "silu"})


@torch.no_grad()
def rewrite(model: nn.Module, **settings: Any) -> Model:
    """Merge parallel branches (RepVGG; Ding et al., 2021), replace slow activations and change the input size.

    Args:
        model: A captured float model. It is not modified.
        **settings: The fields of `RewriteSettings`.

    Returns:
        The rewritten copy. It needs training, unless only branches were merged.
    """
    source = require_float(model, "rewrite")
    parsed_settings = RewriteSettings.parse(settings)
    result = source.copy()
    fuse_activations(result)
    result.remove_dead_code()

    # Merging sums weights, which would fill in the zeros of a mask.
    is_masked = source.history.sparse or source.history.masks
    merged_count = _merge_parallel_branches(result) if parsed_settings.merge_branches and not is_masked else 0
    assert_equivalent(
        source.copy(share_tensors=True).run,  # the copy is in eval mode
        result.run,
        [source.create_sample_inputs()],
        failure="Merging branches changed the model's outputs",
        measure=create_output_measure(source.signature),
    )

    replaced_count = _replace_activations(result, parsed_settings)
    is_resized = _resize_inputs(result, parsed_settings.size)
    if replaced_count or is_resized:
        result.history = result.history.replace(trained=False)
    result.report = {"branches_merged": merged_count, "activations_replaced": replaced_count}
    return result


def _merge_parallel_branches(model: Model) -> int:
    """Merge in place, and return the number of branches that were merged."""
    # Training needs the BatchNorms outside the branches, so a trial run finds the ones that have to be folded.
    trial_model = model.copy()
    fold_batch_norms(trial_model)
    merge_branches(trial_model)
    branch_names: set[str] = set()
    for node in trial_model.graph.nodes:
        if "merged" in node.meta:
            branch_names.update([get_module_name(node), *node.meta["merged"]])

    fold_batch_norms(model, lambda layer: get_module_name(layer) in branch_names)
    addition_count = _count_additions(model)
    merge_branches(model)
    model.remove_dead_code()
    merged_layers = [get_module_name(node) for node in model.graph.nodes if "merged" in node.meta]
    model.history = model.history.replace(merged_branches=merged_layers)
    return addition_count - _count_additions(model)


def _count_additions(model: Model) -> int:
    return len(model.graph.find_nodes(op="call_function", target=aten.add.Tensor))


def _replace_activations(model: Model, settings: RewriteSettings) -> int:
    """Replace in place, and return the number of activations that were replaced."""
    nodes = [node for node in model.graph.nodes if node.op == "call_function"]
    excluded_nodes = select_nodes(nodes, settings.exclude, "exclude") | find_decoding_tail(model)
    if settings.activation is None:
        return 0

    candidates = [node for node in nodes if get_operator_name(node) in _RELU_LIKE_ACTIVATIONS]
    activations = [node for node in candidates if node not in excluded_nodes and _follows_convolution(node)]
    replacements = dict(model.history.replaced_activations)
    for node in activations:
        node.target = getattr(aten, settings.activation).default
        node.args = node.args[:1]
        node.kwargs = {}
        replacements[get_module_name(node)] = settings.activation
    model.history = model.history.replace(replaced_activations=replacements)
    return len(activations)


def _follows_convolution(activation: fx.Node) -> bool:
    """False for a transformer's GELU, which takes little of the latency and needs long training to replace."""
    producer = get_first_input(activation)
    while get_operator_name(producer) in ("batch_norm", "add"):
        producer = get_first_input(producer)
    return producer.target in CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS or get_operator_name(producer) == "cat"


def _resize_inputs(model: Model, size: tuple[int, int] | None) -> bool:
    """Set the height and width in the model's signature, and return whether they changed."""
    signature = model.signature
    if size is None or size == signature.inputs[0].shape[2:]:
        return False
    if not signature.inputs[0].free:
        raise QpipeError(f"size={size}: the model has a fixed size. Capture it with dynamic_size=True.")

    inputs = [
        spec.model_copy(update={"shape": (*spec.shape[:2], *size)}) if spec.free else spec for spec in signature.inputs
    ]
    preprocessing = signature.preprocessing and signature.preprocessing.model_copy(update={"size": size})
    model.signature = signature.replace(inputs=inputs, preprocessing=preprocessing)
    try:
        model.run(model.create_sample_inputs(1))
    except RuntimeError as error:
        raise QpipeError(f"size={size}: the model does not run at that size. Try a multiple of 32. ({error})") from None
    return True
