"""An activation that is written as several operators becomes one operator."""

from qpipe.ir.model import Model
from qpipe.ir.operators import aten, get_first_input
from qpipe.passes.graph_pass import graph_pass

_ACTIVATIONS_BY_GATE = {aten.sigmoid.default: aten.silu.default, aten.hardsigmoid.default: aten.hardswish.default}


@graph_pass
def fuse_activations(model: Model) -> None:
    """Replace `x * sigmoid(x)` with SiLU, and `x * hardsigmoid(x)` with Hardswish.

    Requires: nothing.
    Ensures: the outputs are unchanged in both modes. The gates remain as dead code.
    """
    for product in model.graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        for gate in product.all_input_nodes:
            if gate.target in _ACTIVATIONS_BY_GATE and set(product.args) == {gate, get_first_input(gate)}:
                product.target = _ACTIVATIONS_BY_GATE[gate.target]
                product.args = gate.args
                break
