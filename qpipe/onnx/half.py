"""Converts a model's float layers to float16. Inputs, outputs, the decoding tail and integer regions are unchanged."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from qpipe._utils.errors import QpipeError
from qpipe.ir import quantizers
from qpipe.ir.decoding import find_decoding_tail
from qpipe.ir.layers import is_stored_layer
from qpipe.ir.model import Model
from qpipe.ir.operators import aten, get_module_name, get_operator_name, insert_after
from qpipe.passes.constant_folding import find_constant_nodes

# Real inputs can give larger values than the sample input does. A wider margin leaves more layers in float32.
_MAX_HALF_MAGNITUDE = torch.finfo(torch.float16).max / 8


@torch.no_grad()
def select_half_nodes(model: Model) -> dict[str, bool]:
    """Return, by name, whether each float32 node is to compute in float16."""
    float_nodes: set[fx.Node] = set()
    in_range_nodes: set[fx.Node] = set()

    def record_range(node: fx.Node, value: Any) -> None:
        tensors = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(tensor, Tensor) and tensor.dtype == torch.float32 for tensor in tensors):
            float_nodes.add(node)
            if all(tensor.nan_to_num(0, 0, 0).abs().le(_MAX_HALF_MAGNITUDE).all() for tensor in tensors):
                in_range_nodes.add(node)

    model.run(model.create_sample_inputs(1), record_range)

    half_nodes = set()
    for node in in_range_nodes - find_decoding_tail(model) - find_constant_nodes(model):
        has_inputs_in_range = float_nodes.intersection(node.all_input_nodes) <= in_range_nodes
        if has_inputs_in_range and _can_convert(node):
            half_nodes.add(node)
    if not half_nodes and not model.history.target:
        first_name = get_module_name(min(float_nodes))
        raise QpipeError(f"fp16=true: from '{first_name}' on, no layer's values are within the range of float16.")

    is_half_by_name = {}
    for node in float_nodes:
        # An element of a tuple has the precision of the node that returns the tuple.
        producer = node.args[0] if get_operator_name(node) == "getitem" else node
        is_half_by_name[node.name] = producer in half_nodes
    return is_half_by_name


def insert_half_casts(model: Model, is_half_by_name: Mapping[str, bool]) -> None:
    """Cast each value that passes between a float32 node and a float16 node."""
    for node in list(model.graph.nodes):
        if node.name not in is_half_by_name:
            continue
        is_half = is_half_by_name[node.name]
        other_precision_users = [
            user
            for user in node.users
            if get_operator_name(user) != "sym_size" and is_half_by_name.get(user.name, False) != is_half
        ]
        if not other_precision_users:
            continue
        if node.op == "get_attr":
            cast = model.add_tensor(f"{node.target}_half", model.get_tensor(node).detach().half())
        else:
            cast = insert_after(node, aten.to.dtype, node, torch.float32 if is_half else torch.float16)
        for user in other_precision_users:
            user.replace_input_with(node, cast)
    model.remove_dead_code()


def _can_convert(node: fx.Node) -> bool:
    if node.op != "call_function" or get_operator_name(node) == "getitem":
        return False
    has_dtype_argument = any(isinstance(argument, torch.dtype) for argument in (*node.args, *node.kwargs.values()))
    return not has_dtype_argument and not _is_in_integer_region(node)


def _is_in_integer_region(node: fx.Node) -> bool:
    neighbours = [node, *node.all_input_nodes, *node.users]
    return not is_stored_layer(node) and any(neighbour.target in quantizers.FUNCTIONS for neighbour in neighbours)
