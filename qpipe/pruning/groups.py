"""Channel groups: which channels can be removed, and which must be removed together (DepGraph; Fang et al., 2023).

A *unit* is a connected component of tied channels, and is the smallest thing that pruning removes. A *group* is a set
of units that occur in the same tensors.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import fx

from qpipe.ir.model import Model
from qpipe.ir.operators import get_module_name, get_operator_name
from qpipe.ir.shapes import trace_shapes
from qpipe.passes.constant_folding import find_constant_nodes
from qpipe.pruning.rules.elementwise import track_elementwise  # importing the package registers every rule
from qpipe.pruning.tracker import RULES, BoolArray, ChannelTracker, IntArray, NoRuleError, ResultLayouts, describe_node

_UNPINNED = -1


@dataclass
class ChannelGroup:
    """Units that occur in the same tensors, so that removing any of them has the same effect on shapes."""

    units: IntArray
    channels_per_unit: int  # in the layer where a unit has most


class ChannelGraph:
    """The dependencies between the channels of a model, which must be in eval mode."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.tracker = _track_channels(model)
        self.unit_count, self._unit_by_channel = _find_units(self.tracker)
        self.filter_bindings = [binding for binding in self.tracker.bindings if binding.role == "filter"]
        self._pin_reasons: list[str] = []
        self._reason_index_by_unit = np.full(self.unit_count, _UNPINNED)
        for ids, reason in self.tracker.pins:
            self.pin_units(self.get_units(ids), reason)

    def get_units(self, ids: IntArray) -> IntArray:
        """Return the unit of each channel in `ids`."""
        return self._unit_by_channel[ids]

    def pin_units(self, units: IntArray, reason: str) -> None:
        """Exclude `units` from pruning. A unit that is pinned already keeps its first reason."""
        unpinned_units = units[self._reason_index_by_unit[units] == _UNPINNED]
        self._reason_index_by_unit[unpinned_units] = len(self._pin_reasons)
        self._pin_reasons.append(reason)

    @property
    def is_prunable(self) -> BoolArray:
        """Whether each unit is unpinned."""
        return self._reason_index_by_unit == _UNPINNED

    def list_channel_axes(self) -> list[IntArray]:
        """Return the ids of every channel axis in the graph, once for all the values that share an array of ids."""
        ids_by_identity = {}
        for node in self.tracker.layouts:
            for layout in self.tracker.list_layouts(node):
                ids_by_identity[id(layout.ids)] = layout.ids
        return list(ids_by_identity.values())

    def find_groups(self) -> list[ChannelGroup]:
        """Return the groups of the prunable units that some filter computes."""
        # Each axis adds a random number to its units, so units with equal sums occur in the same axes.
        generator = np.random.default_rng(0)
        usage_hashes = np.zeros(self.unit_count, np.uint64)
        for ids in self.list_channel_axes():
            np.add.at(usage_hashes, self.get_units(ids), generator.integers(2**63, dtype=np.uint64))

        channels_per_unit = np.zeros(self.unit_count, int)
        for binding in self.filter_bindings:
            units, counts = np.unique(self.get_units(binding.ids), return_counts=True)
            channels_per_unit[units] = np.maximum(channels_per_unit[units], counts)

        units_by_hash = defaultdict(list)
        for unit in np.flatnonzero(self.is_prunable & (channels_per_unit > 0)).tolist():
            units_by_hash[usage_hashes[unit]].append(unit)
        return [ChannelGroup(np.array(units), int(channels_per_unit[units[0]])) for units in units_by_hash.values()]

    def get_pin_reasons(self) -> dict[str, str]:
        """Return the reason for each layer that has pinned filters, by the layer's name."""
        reasons = {}
        for binding in self.filter_bindings:
            reason_index = self._reason_index_by_unit[self.get_units(binding.ids)].max()
            if reason_index != _UNPINNED:
                reasons[get_module_name(binding.user)] = self._pin_reasons[reason_index]
        return reasons


def _track_channels(model: Model) -> ChannelTracker:
    tracker = ChannelTracker(model, trace_shapes(model), find_constant_nodes(model))
    for node in model.graph.nodes:
        if node.op == "output":
            for value in node.all_input_nodes:
                tracker.pin_value(value, "it reaches an output of the model")
        elif node.op == "call_function":
            tracker.layouts[node] = _apply_rule(tracker, node)
    tracker.tie_shared_tensors()
    return tracker


def _apply_rule(tracker: ChannelTracker, node: fx.Node) -> ResultLayouts:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    rule = track_elementwise if is_pointwise else RULES.get(get_operator_name(node))
    try:
        if rule:
            return rule(tracker, node)
    except NoRuleError:
        pass
    for value in node.all_input_nodes:
        tracker.pin_value(value, f"there is no rule for this {describe_node(node)}")
    return None


def _find_units(tracker: ChannelTracker) -> tuple[int, IntArray]:
    """Return the number of connected components of tied channels, and each channel's component."""
    no_ids = np.zeros(0, int)
    first_ids = np.concatenate([no_ids, *(first for first, _ in tracker.ties)])
    second_ids = np.concatenate([no_ids, *(second for _, second in tracker.ties)])
    edges = np.ones(len(first_ids), bool)
    adjacency = coo_array((edges, (first_ids, second_ids)), shape=(tracker.channel_count, tracker.channel_count))
    unit_count, unit_by_channel = connected_components(adjacency, directed=False)
    return unit_count, unit_by_channel
