"""A convolution whose channels are split afterwards becomes one convolution for each part, which saves the copy."""

import operator
from itertools import accumulate
from typing import Any

from torch import Tensor, fx, nn

from qpipe.ir.convolutions import is_plain_convolution
from qpipe.ir.layers import get_bias, get_group_count
from qpipe.ir.model import Model
from qpipe.ir.operators import (
    ACTIVATIONS,
    SPLITS,
    get_arguments,
    get_first_input,
    get_module_name,
    get_operator_name,
    insert_before,
)
from qpipe.ir.shapes import trace_shapes
from qpipe.passes.graph_pass import graph_pass

_MIN_PART_WIDTH = 16  # kernels pad narrower parts, which costs more than the split's copy


@graph_pass
def split_convolutions(model: Model) -> None:
    """Replace a convolution, an optional activation and a split of the channels with one branch for each part.

    Requires: the model is in eval mode, and the convolution's BatchNorm is folded.
    Ensures: the outputs are unchanged. The original convolution and the split remain as dead code.
    """
    producers = {node: _match_producers(node) for node in model.graph.nodes}
    splits = [node for node in producers if producers[node]]
    shapes = trace_shapes(model) if splits else {}
    for split in splits:
        layer, *activations = producers[split]
        parts = sorted(split.users, key=lambda part: part.args[1])
        widths = [shapes[part][1] for part in parts]
        weight = model.get_operand(layer, "weight")
        bias = get_bias(model, layer)
        if sum(widths) != len(weight) or min(widths) < _MIN_PART_WIDTH:
            continue
        for part, width, end in zip(parts, widths, accumulate(widths), strict=True):
            part_weight = _add_parameter(model, layer, f"weight_{end}", weight[end - width : end])
            part_bias = _add_parameter(model, layer, f"bias_{end}", bias[end - width : end])
            value = _duplicate_node(layer, layer.args[0], part_weight, part_bias)
            for activation in activations:
                value = _duplicate_node(activation, value)
            part.replace_all_uses_with(value)


def _match_producers(node: fx.Node) -> list[fx.Node]:
    """Return [convolution] or [convolution, activation] if `node` splits their channels and is their only user."""
    if get_operator_name(node) not in SPLITS or get_arguments(node)["dim"] not in (1, -3):
        return []
    if any(user.target is not operator.getitem for user in node.users):
        return []
    source = get_first_input(node)
    producers = [get_first_input(source), source] if get_operator_name(source) in ACTIVATIONS else [source]
    if any(len(producer.users) != 1 for producer in producers):
        return []
    layer = producers[0]
    return producers if is_plain_convolution(layer) and get_group_count(layer) == 1 else []


def _add_parameter(model: Model, layer: fx.Node, name: str, value: Tensor) -> fx.Node:
    return model.add_tensor(f"{get_module_name(layer)}.{name}", nn.Parameter(value.clone()))


def _duplicate_node(node: fx.Node, *leading_args: Any) -> fx.Node:
    """Insert a copy of `node` whose first arguments are `leading_args`."""
    target: Any = node.target
    duplicate = insert_before(node, target, *leading_args, *node.args[len(leading_args) :])
    duplicate.kwargs = node.kwargs
    return duplicate
