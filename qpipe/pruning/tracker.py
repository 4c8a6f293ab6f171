"""Tracks channels through a graph.

Every filter gets a channel id. A tensor's `Layout` gives the axis that holds its channels and the id at each index.
An operator's rule moves the ids as the operator moves the data. Channels that must be removed together are *tied*.
Channels that cannot be removed are *pinned*, with the reason.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx

from qpipe.ir.model import Model
from qpipe.ir.operators import aten, get_arguments, get_module_name, get_operator_name, insert_before, set_arguments
from qpipe.ir.shapes import Shapes

IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
# A stored tensor computes a channel (filter), reads it (column), scales it, shifts it, or has another entry for it.
TensorRole = Literal["filter", "column", "scale", "shift", "entry"]
# Rewrites sizes in the graph, given whether each channel id is kept.
SizeEdit = Callable[[BoolArray], None]


class Layout(NamedTuple):
    """The channel axis of a value, and the channel id at each index."""

    axis: int
    ids: IntArray


class Binding(NamedTuple):
    """One axis of a stored tensor as the node `user` reads it, and the channel id at each index."""

    user: fx.Node
    tensor: fx.Node
    axis: int
    ids: IntArray
    role: TensorRole

    @property
    def tensor_name(self) -> str:
        return str(self.tensor.target)


# A list describes an operator with several results, and None a result without tracked channels.
ResultLayouts = Layout | list[Layout | None] | None
Rule = Callable[["ChannelTracker", fx.Node], ResultLayouts]
RULES: dict[str, Rule] = {}


class NoRuleError(Exception):
    """Raised by a rule that does not cover this use of its operator."""


def register_rule[Function: Rule](*operator_names: str) -> Callable[[Function], Function]:
    """Return a decorator that makes a function the rule of the operators in `operator_names`."""

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(operator_names, function))
        return function

    return register


@dataclass
class ChannelTracker:
    """What the rules have recorded about one model."""

    model: Model
    shapes: Shapes
    constants: set[fx.Node]
    channel_count: int = 0
    layouts: dict[fx.Node, ResultLayouts] = field(default_factory=dict)
    ties: list[tuple[IntArray, IntArray]] = field(default_factory=list)
    pins: list[tuple[IntArray, str]] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)
    consumers: list[tuple[fx.Node, Layout]] = field(default_factory=list)  # layers that sum over their input's channels
    equal_splits: list[list[IntArray]] = field(default_factory=list)  # the parts of each split into equal sizes
    size_edits: list[SizeEdit] = field(default_factory=list)

    def get_layout(self, value: Any) -> Layout | None:
        """Return the layout of `value`, if it is a node that gives one tensor with tracked channels."""
        layout = self.layouts.get(value) if isinstance(value, fx.Node) else None
        return layout if isinstance(layout, Layout) else None

    def list_layouts(self, node: fx.Node) -> list[Layout]:
        """Return the layouts of all of the node's results that have tracked channels."""
        layouts = self.layouts.get(node)
        return [layout for layout in (layouts if isinstance(layouts, list) else [layouts]) if layout]

    def get_rank(self, node: fx.Node) -> int:
        return len(self.shapes[node])

    def allocate_channels(self, count: int, pin_reason: str | None = None) -> IntArray:
        """Return `count` new channel ids, which are pinned if there is a `pin_reason`."""
        ids = np.arange(self.channel_count, self.channel_count + count)
        self.channel_count += count
        if pin_reason:
            self.pin_channels(ids, pin_reason)
        return ids

    def tie_channels(self, first_ids: IntArray, second_ids: IntArray) -> None:
        """Tie the ids of two arrays element by element, with broadcasting."""
        first_ids, second_ids = np.broadcast_arrays(first_ids, second_ids)
        self.ties.append((first_ids.ravel(), second_ids.ravel()))

    def pin_channels(self, ids: IntArray, reason: str) -> None:
        self.pins.append((ids, reason))

    def pin_value(self, value: fx.Node, reason: str) -> None:
        """Pin all tracked channels of `value`."""
        for layout in self.list_layouts(value):
            self.pin_channels(layout.ids, reason)

    def resolve_channels(self, node: fx.Node, value: fx.Node, axis: int) -> IntArray:
        """Return the channel ids on `axis` of `value`, an input of `node`. An untracked axis gets new ids."""
        layout = self.get_layout(value)
        if layout and layout.axis == axis:
            return layout.ids
        self.pin_value(value, f"{describe_node(node)} works along another axis")
        size = self.shapes[value][axis]
        if value.op == "get_attr":
            ids = self.allocate_channels(size)
            self.bind_tensor(node, value, axis, ids, "entry")
            return ids
        if value in self.constants and layout is None:
            return self._track_computed_constant(node, value, axis)
        origin = "a model input" if value.op == "placeholder" else describe_node(value)
        return self.allocate_channels(size, f"{describe_node(node)} ties it to {origin}")

    def _track_computed_constant(self, node: fx.Node, constant: fx.Node, axis: int) -> IntArray:
        """A computed constant has no stored tensor to slice, so `node` reads it through an `index_select`."""
        ids = self.allocate_channels(self.shapes[constant][axis])

        def select_kept_channels(is_kept: BoolArray) -> None:
            if is_kept[ids].all():
                return
            indices = torch.from_numpy(np.flatnonzero(is_kept[ids])).to(self.model.device)
            indices_node = self.model.add_tensor(f"{get_module_name(node)}.kept_channels", indices)
            selection = insert_before(node, aten.index_select.default, constant, axis, indices_node)
            node.replace_input_with(constant, selection)

        self.size_edits.append(select_kept_channels)
        return ids

    def bind_tensor(self, user: fx.Node, tensor: fx.Node | None, axis: int, ids: IntArray, role: TensorRole) -> None:
        """Record that `axis` of `tensor` holds the channels `ids`. If `tensor` is computed, they are pinned."""
        if tensor is None:
            return
        if tensor.op == "get_attr":
            self.bindings.append(Binding(user, tensor, axis, ids, role))
            return
        reason = f"{describe_node(user)} has computed weights"
        self.pin_value(tensor, reason)
        self.pin_channels(ids, reason)

    def bind_size_argument(self, node: fx.Node, argument: str, ids: IntArray, index: int | None = None) -> None:
        """On shrinking, set the node's `argument`, or its element at `index`, to the number of `ids` that are kept."""

        def set_size(is_kept: BoolArray) -> None:
            kept_count = int(is_kept[ids].sum())
            if index is None:
                set_arguments(node, **{argument: kept_count})
                return
            sizes = list(get_arguments(node)[argument])
            sizes[index] = kept_count
            set_arguments(node, **{argument: sizes})

        self.size_edits.append(set_size)

    def tie_shared_tensors(self) -> None:
        """Make all users of a stored tensor lose the same channels, or none if one of them has no binding."""
        bindings_by_axis: dict[tuple[fx.Node, int], list[Binding]] = defaultdict(list)
        for binding in self.bindings:
            bindings_by_axis[binding.tensor, binding.axis].append(binding)
        for (tensor, _), bindings in bindings_by_axis.items():
            ids = bindings[0].ids
            for binding in bindings[1:]:
                self.tie_channels(ids, binding.ids)
            unbound_users = tensor.users.keys() - {binding.user for binding in bindings}
            if unbound_users:
                self.pin_channels(ids, f"'{tensor.target}' is also read by {describe_node(min(unbound_users))}")


def describe_node(node: fx.Node) -> str:
    """Return the node's operator and module, for messages."""
    return f"{get_operator_name(node) or node.op} in '{get_module_name(node)}'"
