"""Attributes the kernels in a runtime's profile to the model's layers."""

import re
from collections import defaultdict
from collections.abc import Sequence

from torch import fx

from qpipe.ir.model import Model
from qpipe.ir.operators import LAYERS
from qpipe.targets.runtime import Kernel


def group_kernels_by_layer(model: Model, kernels: Sequence[Kernel]) -> dict[fx.Node, list[Kernel]]:
    """Return the `kernels` of each layer of `model`.

    A runtime names a kernel after one of the nodes that it fused. A node belongs to the last layer upstream of it.
    """
    layers_by_node_name: dict[str, fx.Node] = {}
    for node in model.graph.nodes:
        input_names = [source.name for source in node.all_input_nodes]
        upstream_layers = [layers_by_node_name[name] for name in input_names if name in layers_by_node_name]
        if node.target in LAYERS:
            layers_by_node_name[node.name] = node
        elif upstream_layers:
            layers_by_node_name[node.name] = max(upstream_layers)  # nodes compare by their order in the graph

    kernels_by_layer: dict[fx.Node, list[Kernel]] = defaultdict(list)
    if not layers_by_node_name:
        return kernels_by_layer
    # Longer names come first, and the lookahead keeps `conv2d` from matching `conv2d_1`.
    alternatives = "|".join(map(re.escape, sorted(layers_by_node_name, key=len, reverse=True)))
    pattern = re.compile(rf"(?:node_)?({alternatives})(?!_?\d|[a-z])")
    for kernel in kernels:
        if match := pattern.match(kernel.name):
            kernels_by_layer[layers_by_node_name[match[1]]].append(kernel)
    return kernels_by_layer
