"""Finds and removes whole residual blocks, since a layer has a fixed latency however narrow it is."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

import numpy as np
from torch import fx

from qpipe.ir.history import RemovedBlock
from qpipe.ir.layers import is_stored_layer
from qpipe.ir.model import Model
from qpipe.ir.operators import get_module_name, get_operator_name
from qpipe.pruning.groups import ChannelGraph
from qpipe.pruning.selection import Ranking
from qpipe.pruning.tracker import IntArray

_IDEMPOTENT_ACTIVATIONS = frozenset({"relu", "relu6", "hardtanh"})


@dataclass
class ResidualBlock:
    """A branch that is added to its own input. Nodes are given by name, so it also describes copies of the model."""

    addition_name: str
    skip_index: int  # the operand of the addition that is the skip connection
    layer_names: list[str]
    module_names: list[str]  # of all nodes in the branch
    group_indices: list[int]  # of the rankings whose channels lie entirely inside the branch


def find_residual_blocks(
    channel_graph: ChannelGraph, rankings: Sequence[Ranking], removable_layers: Set[fx.Node]
) -> list[ResidualBlock]:
    """Return the blocks that have channels of their own and no layer outside `removable_layers`."""
    tracker = channel_graph.tracker
    group_index_by_unit = map_units_to_groups(channel_graph, rankings)
    users_by_group: list[set[fx.Node]] = [set() for _ in range(len(rankings) + 1)]
    for binding in tracker.bindings:
        for group_index in np.unique(group_index_by_unit[channel_graph.get_units(binding.ids)]):
            users_by_group[group_index].add(binding.user)

    blocks = []
    for addition in channel_graph.model.graph.nodes:
        if get_operator_name(addition) != "add" or addition.kwargs or len(addition.all_input_nodes) != 2:
            continue
        skip, branch_output = sorted(addition.all_input_nodes)  # nodes compare by their order in the graph
        branch = _collect_branch(skip, branch_output, tracker.constants)
        has_outside_users = any(user not in branch and user is not addition for node in branch for user in node.users)
        layers = sorted(filter(is_stored_layer, branch))
        is_broadcast = tracker.shapes.get(skip) != tracker.shapes.get(addition)
        if has_outside_users or is_broadcast or not removable_layers >= set(layers):
            continue
        group_indices = [index for index in range(len(rankings)) if users_by_group[index] <= branch]
        if group_indices:
            block = ResidualBlock(
                addition_name=addition.name,
                skip_index=addition.args.index(skip),
                layer_names=[get_module_name(layer) for layer in layers],
                module_names=sorted({get_module_name(node) for node in branch}),
                group_indices=group_indices,
            )
            blocks.append(block)
    return blocks


def map_units_to_groups(channel_graph: ChannelGraph, rankings: Sequence[Ranking]) -> IntArray:
    """Return the index of each unit's ranking, or `len(rankings)` for a unit that is in none."""
    group_indices = np.full(channel_graph.unit_count, len(rankings))
    for index, ranking in enumerate(rankings):
        group_indices[ranking.group.units] = index
    return group_indices


def select_empty_blocks(blocks: Iterable[ResidualBlock], counts: Sequence[int]) -> list[ResidualBlock]:
    """Return the blocks whose groups all keep no unit in `counts`."""
    return [block for block in blocks if not any(counts[index] for index in block.group_indices)]


def remove_blocks(model: Model, blocks: Iterable[ResidualBlock]) -> None:
    """Replace each block by its skip connection, in place, and record that in the model's history."""
    node_by_name = {node.name: node for node in model.graph.nodes}
    records = list(model.history.removed_blocks)
    for block in blocks:
        addition = node_by_name[block.addition_name]
        skip = addition.args[block.skip_index]
        addition.replace_all_uses_with(skip)
        _bypass_repeated_activation(skip)
        records.append(RemovedBlock(module=get_module_name(addition), branch_modules=tuple(block.module_names)))
    model.remove_dead_code()
    model.history = model.history.replace(removed_blocks=records)


def _bypass_repeated_activation(node: fx.Node) -> None:
    """Without its block, a ResNet's ReLU directly follows the ReLU before the block."""
    if get_operator_name(node) not in _IDEMPOTENT_ACTIVATIONS:
        return
    for user in list(node.users):
        if user.target is node.target and user.args[1:] == node.args[1:]:
            user.replace_all_uses_with(node)


def _collect_branch(skip: fx.Node, branch_output: fx.Node, constants: Set[fx.Node]) -> set[fx.Node]:
    """Return the nodes after `skip` up to `branch_output`, or none if they depend on an earlier value."""
    branch: set[fx.Node] = set()
    pending_nodes = [branch_output]
    while pending_nodes:
        node = pending_nodes.pop()
        if node is skip or node in branch or node in constants or get_operator_name(node) == "sym_size":
            continue
        if node < skip or node.op == "placeholder":
            return set()
        branch.add(node)
        pending_nodes += node.all_input_nodes
    return branch
