"""Wide max pools of one input, as in spatial pyramid pooling, become a chain of narrow ones."""

from torch import fx

from qpipe.ir.convolutions import get_size_pair
from qpipe.ir.model import Model
from qpipe.ir.operators import aten, get_first_input, set_arguments
from qpipe.passes.graph_pass import graph_pass


@graph_pass
def cascade_pools(model: Model) -> None:
    """Compute each size-preserving max pool from the previous, narrower one of the same input.

    Requires: nothing.
    Ensures: the outputs are identical, and the node count is unchanged.
    """
    previous_pools: dict[fx.Node, tuple[fx.Node, int]] = {}  # by input: the last pool, and its radius
    for pool in model.graph.find_nodes(op="call_function", target=aten.max_pool2d.default):
        radius = get_size_pair(pool, "padding")[0]
        expected_geometry = {"kernel_size": 2 * radius + 1, "padding": radius, "stride": 1, "dilation": 1}
        if any(get_size_pair(pool, name) != [size, size] for name, size in expected_geometry.items()):
            continue
        source = get_first_input(pool)
        if source in previous_pools:
            previous_pool, previous_radius = previous_pools[source]
            extra_radius = radius - previous_radius
            if extra_radius > 0:
                kernel_size = [2 * extra_radius + 1] * 2
                set_arguments(pool, self=previous_pool, kernel_size=kernel_size, padding=[extra_radius] * 2)
        previous_pools[source] = (pool, radius)
