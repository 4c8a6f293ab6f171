"""A graph as JSON-compatible records. Decoding resolves only pure operators, so a record can never run code."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from qpipe.ir import operators

NodeRecord = dict[str, Any]

_TORCH_CONSTANT_TYPES = torch.dtype | torch.layout | torch.memory_format


def encode_graph(graph: fx.Graph) -> list[NodeRecord]:
    """Return one record for each node. Raises QpipeError for an operator that `decode_graph` would refuse."""
    return [_encode_node(node) for node in graph.nodes]


def decode_graph(records: Sequence[NodeRecord], tensor_names: Container[str]) -> fx.Graph:
    """Return the graph that `records` describe. Its `get_attr` nodes may read only `tensor_names`."""
    graph = fx.Graph()
    nodes: dict[str, fx.Node] = {}
    for record in records:
        op = record["op"]
        target = record["target"]
        reads_stored_tensor = op == "get_attr" and target in tensor_names
        if op == "call_function":
            target = operators.resolve_operator(target)
        elif op not in ("placeholder", "output") and not reads_stored_tensor:
            raise ValueError(f"unknown {op} '{target}'")
        args = tuple(_decode_argument(record["args"], nodes))
        kwargs = {key: _decode_argument(value, nodes) for key, value in record["kwargs"].items()}
        node = graph.create_node(op, target, args, kwargs, record["name"])
        node.meta = dict(record["meta"])
        nodes[record["name"]] = node
    return graph


def _encode_node(node: fx.Node) -> NodeRecord:
    target = operators.get_qualified_name(node.target)
    if node.op == "call_function":
        operators.resolve_operator(target)  # refuse now what could not be loaded later
    return {
        "name": node.name,
        "op": node.op,
        "target": target,
        "args": _encode_argument(node.args),
        "kwargs": {key: _encode_argument(value) for key, value in node.kwargs.items()},
        "meta": node.meta,
    }


def _encode_argument(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return {"node": value.name}
    if isinstance(value, list | tuple):
        return [_encode_argument(item) for item in value]
    if isinstance(value, torch.device):
        return {"device": "input"}  # `Model.run` substitutes the device of its inputs
    if isinstance(value, _TORCH_CONSTANT_TYPES):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value


def _decode_argument(value: Any, nodes: Mapping[str, fx.Node]) -> Any:
    match value:
        case list():
            return [_decode_argument(item, nodes) for item in value]
        case {"node": name}:
            return nodes[name]
        case {"device": _}:
            return torch.device("cpu")
        case {"torch": name} if isinstance(vars(torch).get(name), _TORCH_CONSTANT_TYPES):
            return vars(torch)[name]
        case {"float": text}:
            return float(text)
        case dict():
            raise ValueError(f"unknown argument {value}")
    return value
