"""SiLU becomes a sigmoid and a product, whose integer kernels are faster than a round trip through float."""

from qpipe.ir.model import Model
from qpipe.ir.operators import aten, get_first_input, insert_before
from qpipe.passes.graph_pass import graph_pass


@graph_pass
def decompose_silu(model: Model) -> None:
    """Replace each SiLU with `x * sigmoid(x)`.

    Requires: `fuse_activations`, its inverse, does not run afterwards.
    Ensures: the outputs are unchanged, and no SiLU remains.
    """
    for node in model.graph.find_nodes(op="call_function", target=aten.silu.default):
        source = get_first_input(node)
        gate = insert_before(node, aten.sigmoid.default, source)
        node.target = aten.mul.Tensor
        node.args = (source, gate)
