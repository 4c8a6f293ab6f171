"""Multiply-accumulates (MACs) and parameters of a model, as it is or as it would be without some channels."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from torch import fx, nn

from qpipe.ir.layers import get_layer_kind
from qpipe.ir.model import Model
from qpipe.ir.operators import LAYERS, get_arguments, get_first_input, get_operator_name
from qpipe.ir.shapes import Shapes, trace_shapes
from qpipe.pruning.groups import ChannelGraph
from qpipe.pruning.tracker import BoolArray, IntArray

CostMetric = Literal["macs", "parameters"]

_TRACED_BATCH_SIZE = 2  # the default of `trace_shapes`


def count_macs_by_node(model: Model, shapes: Shapes) -> dict[fx.Node, float]:
    """Return the MACs of each layer and matrix product for one sample, given the `shapes` from `trace_shapes`."""
    macs = {}
    for node in model.graph.nodes:
        if node.target in LAYERS:
            # A kernel is applied once for each output element, or for each input element if it is transposed.
            iterated_value = get_first_input(node) if get_layer_kind(node) == "transposed" else node
            kernel_size = shapes[get_arguments(node)["weight"]][1:].numel()
            macs[node] = shapes[iterated_value].numel() * kernel_size
        elif get_operator_name(node) in ("matmul", "bmm", "mm"):
            macs[node] = shapes[node].numel() * shapes[get_first_input(node)][-1]
        elif get_operator_name(node) == "scaled_dot_product_attention":
            arguments = get_arguments(node)
            key_count = shapes[arguments["key"]][-2]
            macs[node] = (shapes[arguments["query"]].numel() + shapes[node].numel()) * key_count
    batch_size = _TRACED_BATCH_SIZE if model.signature.dynamic_batch else model.signature.inputs[0].shape[0] or 1
    return {node: count / batch_size for node, count in macs.items()}


def count_macs(model: Model, shapes: Shapes | None = None) -> float:
    """Return the model's MACs for one sample. Passing `shapes` saves a forward pass."""
    return sum(count_macs_by_node(model, shapes or trace_shapes(model)).values())


def count_parameters(model: nn.Module) -> int:
    """Return the number of elements in the model's parameters."""
    return sum(parameter.numel() for parameter in model.parameters())


@contextmanager
def record_layer_removal(model: Model) -> Iterator[None]:
    """Record in the model's history how much the enclosed code shrinks it, so reports count from the full size."""
    costs_before = {"macs": count_macs(model), "parameters": count_parameters(model)}
    yield
    costs_after = {"macs": count_macs(model), "parameters": count_parameters(model)}
    fractions = {}
    for metric, cost_before in costs_before.items():
        earlier_fraction = model.history.fractions_after_layer_removal.get(metric, 1.0)
        fractions[metric] = earlier_fraction * costs_after[metric] / cost_before if cost_before else 1.0
    model.history = model.history.replace(fractions_after_layer_removal=fractions)


class CostModel:
    """Predicts the fraction of a model's MACs or parameters that remains when only some units are kept."""

    def __init__(self, channel_graph: ChannelGraph, metric: CostMetric) -> None:
        tracker = channel_graph.tracker
        model = channel_graph.model
        units_by_axis: dict[fx.Node, dict[int, IntArray]] = defaultdict(dict)
        for binding in tracker.bindings:
            units_by_axis[binding.tensor][binding.axis] = channel_graph.get_units(binding.ids)

        # Each term is a cost, and the units of each axis that it is proportional to.
        self._terms: list[tuple[float, list[IntArray]]] = []
        if metric == "parameters":
            for node in model.graph.find_nodes(op="get_attr"):
                tensor = model.get_tensor(node)
                if isinstance(tensor, nn.Parameter):
                    self._terms.append((tensor.numel(), list(units_by_axis[node].values())))
            return
        for node, macs in count_macs_by_node(model, tracker.shapes).items():
            if node.target in LAYERS:
                axes = list(units_by_axis[get_arguments(node)["weight"]].values())
            else:
                axes = [channel_graph.get_units(layout.ids) for layout in tracker.list_layouts(node)]
            self._terms.append((macs, axes))

    def predict_fraction(self, is_kept: BoolArray) -> float:
        """Return the remaining fraction of the cost, given whether each unit is kept."""
        remaining_cost = sum(cost * math.prod(is_kept[units].mean() for units in axes) for cost, axes in self._terms)
        return float(remaining_cost / sum(cost for cost, _ in self._terms))
