"""Decides where quantizers go: exactly where the target can then run an integer kernel."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch.nn import functional

from qpipe.ir.convolutions import is_pointwise
from qpipe.ir.decoding import find_decoding_tail
from qpipe.ir.layers import get_group_count, get_layer_kind, is_stored_layer
from qpipe.ir.model import Model
from qpipe.ir.operators import ACTIVATIONS, SPLITS, get_arguments, get_first_input, get_operator_name
from qpipe.ir.shapes import Shapes
from qpipe.passes.constant_folding import find_constant_nodes
from qpipe.targets.target import Target

# Operators that only move or select values, so their result lies on their input's grid.
_GRID_PRESERVING_OPERATORS = frozenset(
    {"dropout", "feature_dropout", "flatten", "max_pool2d", "permute", "reshape", "slice"}
    | {"squeeze", "transpose", "unflatten", "unsqueeze", "upsample_nearest2d"}
)


class Clamp(NamedTuple):
    """The bounds of a ReLU or ReLU6."""

    floor: float
    ceiling: float | None


@dataclass(eq=False)
class QuantizationPoint:
    """A value that gets a quantizer.

    Attributes:
        node: Computes the value.
        consumers: The users that read the quantized value.
        clamp: The bounds of `node`, if it is an activation that the quantizer replaces.
        next_activation: The function that is applied to the value, if that is its only use.
    """

    node: fx.Node
    consumers: set[fx.Node]
    clamp: Clamp | None = None
    next_activation: Callable[[Tensor], Tensor] | None = None


@dataclass
class Placement:
    """Where a model is quantized.

    Attributes:
        integer_layers: The layers that compute on integers.
        float_layers: The layers that store integer weights, but compute in float.
        points: The values that get a quantizer, by node.
        grid_sources: For each grid-preserving operator on integers, the node of the point that its values came from.
        concatenations: The inputs of each concatenation of integers.
    """

    integer_layers: list[fx.Node] = field(default_factory=list)
    float_layers: list[fx.Node] = field(default_factory=list)
    points: dict[fx.Node, QuantizationPoint] = field(default_factory=dict)
    grid_sources: dict[fx.Node, fx.Node] = field(default_factory=dict)
    concatenations: dict[fx.Node, list[fx.Node]] = field(default_factory=dict)

    def get_source_point(self, value: fx.Node) -> QuantizationPoint:
        """Return the point whose grid `value` lies on."""
        return self.points[self.grid_sources.get(value, value)]


def place_quantizers(model: Model, target: Target, float_shapes: Shapes, excluded_layers: set[fx.Node]) -> Placement:
    """Decide which values and layers of `model` are quantized.

    Args:
        model: A float model that is prepared for `target`.
        target: Says which operators have integer kernels.
        float_shapes: The shapes of the floating-point values.
        excluded_layers: The layers that stay in float.
    """
    tail = find_decoding_tail(model)
    constants = find_constant_nodes(model)
    body = [node for node in model.graph.nodes if node not in tail and node not in constants]

    placement = Placement()
    for layer in body:
        if is_stored_layer(layer) and layer not in excluded_layers:
            layers = placement.integer_layers if _has_layer_kernel(layer, target) else placement.float_layers
            layers.append(layer)

    region = _IntegerRegion(body, float_shapes, target, placement.integer_layers)
    region.propagate_forward()
    # Predictions need more than 8 bits, and a matrix product can write them in float.
    region.results -= {node for node in region.results if tail.issuperset(node.users) and is_pointwise(model, node)}
    region.propagate_backward()

    consumers = region.find_quantized_consumers()
    for node in body:
        moved_input = _get_moved_input(node)
        if node in region.operands and moved_input:
            placement.grid_sources[node] = placement.grid_sources.get(moved_input, moved_input)
        elif node in consumers:
            if node in region.operands and _get_moved_inputs(node):
                placement.concatenations[node] = region.operands[node]
            may_replace_clamp = consumers[node].issuperset(node.users) and not target.signed
            clamp = _match_clamp(node) if may_replace_clamp else None
            placement.points[node] = QuantizationPoint(node, consumers[node], clamp, _match_next_activation(node))
    return placement


class _IntegerRegion:
    """The nodes that compute on integers, grown outwards from the integer layers.

    Attributes:
        operands: For each node of the region, the values that it reads as integers.
        results: The values that integer kernels write.
    """

    def __init__(self, body: list[fx.Node], float_shapes: Shapes, target: Target, layers: list[fx.Node]) -> None:
        self._body = body
        self._shapes = float_shapes
        self._target = target
        self._float_values = {node for node in body if node in float_shapes}
        self.results: set[fx.Node] = set()
        self.operands = {layer: [get_first_input(layer)] for layer in layers}
        if "attention" in target.integer_layers:
            for node in body:
                if get_operator_name(node) in ("matmul", "bmm") and self._float_values.issuperset(node.all_input_nodes):
                    self.operands[node] = node.all_input_nodes
        self._layer_inputs = {source for sources in self.operands.values() for source in sources}

    def propagate_forward(self) -> None:
        """Add the operators that follow integer ones and have an integer kernel."""
        for node in self._body:
            if node in self._float_values and self._try_add_node(node):
                self.results.add(node)

    def propagate_backward(self) -> None:
        """Add each pool, reshape or concatenation that only feeds integer nodes, since bytes move faster."""
        for node in reversed(self._body):
            moved_inputs = _get_moved_inputs(node)
            moves_floats = moved_inputs and self._float_values.issuperset([node, *moved_inputs])
            if moves_floats and self._feeds_only_integer_nodes(node):
                self.operands[node] = moved_inputs
        # A split reads either floats or integers, for all of its parts.
        for node in self._body:
            if get_operator_name(node) in SPLITS and any(part in self.operands for part in node.users):
                for part in node.users:
                    self.operands[part] = [get_first_input(node)]

    def find_quantized_consumers(self) -> dict[fx.Node, set[fx.Node]]:
        """Return each value that is read as integers, and the nodes that read it so."""
        consumers: dict[fx.Node, set[fx.Node]] = {}
        for node, sources in self.operands.items():
            consumer = get_first_input(node) if node.target is operator.getitem else node  # a part's split
            for source in sources:
                consumers.setdefault(source, set()).add(consumer)
        if self._target.quantized_outputs:
            moves = {node for node in self.operands if _get_moved_inputs(node) and node in self._float_values}
            for node in self.results | moves:
                if not self._is_quantized_by_next_clamp(node):
                    consumers[node] = set(node.users)
        return consumers

    def _try_add_node(self, node: fx.Node) -> bool:
        """Record the operands of `node` if it joins the region, and return whether it writes integers."""
        if node in self.operands:
            return is_stored_layer(node) and get_layer_kind(node) != "linear"
        sources = node.all_input_nodes
        if get_operator_name(node) in ACTIVATIONS and sources[0] in self.results and _can_fuse(node, self._target):
            return True

        moved_inputs = _get_moved_inputs(node)
        if self._float_values.issuperset(moved_inputs) and not self.results.isdisjoint(moved_inputs):
            if self._target.quantized_outputs:
                self.operands[node] = moved_inputs
            return True

        if not _has_operator_kernel(node, self._target):
            return False
        scaled_terms = self._find_scaled_terms(node) if get_operator_name(node) == "add" else []
        if scaled_terms:
            plain_terms = [source for source in sources if source not in scaled_terms]
            if not self.results.issuperset(plain_terms):
                return False
            for term in scaled_terms:
                self.operands[term] = [_get_variable_factor(term)]
            self.operands[node] = plain_terms
            return True
        if self.results.isdisjoint(sources) or not all(map(self._is_quantized, sources)):
            return False
        self.operands[node] = sources
        return True

    def _find_scaled_terms(self, addition: fx.Node) -> list[fx.Node]:
        """Return the terms that are integers times a stored scalar, as in a weighted skip. That is only a new scale."""
        scaled_terms = []
        for term in addition.all_input_nodes:
            if get_operator_name(term) != "mul" or len(term.users) != 1:
                continue
            stored_factors = [source for source in term.all_input_nodes if source.op == "get_attr"]
            stored_sizes = [self._shapes[factor].numel() for factor in stored_factors if factor in self._shapes]
            if stored_sizes == [1] and self._is_quantized(_get_variable_factor(term)):
                scaled_terms.append(term)
        return scaled_terms

    def _is_quantized(self, value: fx.Node) -> bool:
        return value in self.results or value in self._layer_inputs

    def _feeds_only_integer_nodes(self, node: fx.Node) -> bool:
        return all(node in self.operands.get(user, ()) or get_operator_name(user) == "sym_size" for user in node.users)

    def _is_quantized_by_next_clamp(self, node: fx.Node) -> bool:
        """Return whether only a ReLU reads `node`, whose quantizer serves for both."""
        user, *other_users = node.users
        if other_users or _get_moved_input(node):
            return False
        return user in self.results and _match_clamp(user) is not None


def _get_variable_factor(product: fx.Node) -> fx.Node:
    return min(product.all_input_nodes, key=lambda source: source.op == "get_attr")


def _get_moved_input(node: fx.Node) -> fx.Node | None:
    """Return the input of a grid-preserving operator or of a split's part, or None for any other node."""
    if node.target is operator.getitem and get_operator_name(get_first_input(node)) in SPLITS:
        split = get_first_input(node)
        return get_first_input(split)
    return get_first_input(node) if get_operator_name(node) in _GRID_PRESERVING_OPERATORS else None


def _get_moved_inputs(node: fx.Node) -> list[fx.Node]:
    """Like `_get_moved_input`, and for a concatenation too."""
    if get_operator_name(node) in ("cat", "concat"):
        return node.all_input_nodes
    moved_input = _get_moved_input(node)
    return [moved_input] if moved_input else []


def _has_layer_kernel(layer: fx.Node, target: Target) -> bool:
    kind = get_layer_kind(layer)
    is_grouped_transposed = kind == "transposed" and get_group_count(layer) > 1
    return kind in target.integer_layers and not is_grouped_transposed


def _has_operator_kernel(node: fx.Node, target: Target) -> bool:
    operator_name = get_operator_name(node)
    if operator_name not in target.integer_operators:
        return False
    if operator_name in ("add", "mul"):
        return not node.kwargs and all(isinstance(argument, fx.Node) for argument in node.args)
    return True


def _can_fuse(activation: fx.Node, target: Target) -> bool:
    """Return whether the kernel before `activation` can apply it before it rounds."""
    if len(get_first_input(activation).users) != 1:
        return False
    return not target.quantized_outputs or _match_clamp(activation) is not None


def _match_clamp(node: fx.Node) -> Clamp | None:
    operator_name = get_operator_name(node)
    if operator_name == "relu":
        return Clamp(0.0, None)
    if operator_name == "relu6":
        return Clamp(0.0, 6.0)
    if operator_name == "hardtanh" and get_arguments(node)["min_val"] == 0:
        return Clamp(0.0, float(get_arguments(node)["max_val"]))
    return None


def _match_next_activation(node: fx.Node) -> Callable[[Tensor], Tensor] | None:
    user, *other_users = sorted(node.users)
    is_gate = get_operator_name(user) == "sigmoid" and list(user.users) == other_users
    if is_gate and get_operator_name(other_users[0]) == "mul":
        return functional.silu
    if other_users or get_operator_name(user) not in ACTIVATIONS:
        return None
    function: Any = user.target
    args = user.args[1:]
    kwargs = user.kwargs
    return lambda x: function(x, *args, **kwargs)
