"""Four strided slices, concatenated and convolved (a "Focus" layer), become one convolution."""

from typing import NamedTuple

from torch import fx

from qpipe.ir.convolutions import get_size_pair, is_plain_convolution
from qpipe.ir.layers import get_group_count
from qpipe.ir.model import Model
from qpipe.ir.operators import aten, get_arguments, get_first_input, set_arguments
from qpipe.ir.shapes import Shapes, trace_shapes
from qpipe.passes.graph_pass import graph_pass


class _Phase(NamedTuple):
    """The slice `source[:, :, row::2, column::2]`."""

    source: fx.Node
    row: int
    column: int


@graph_pass
def absorb_space_to_depth(model: Model) -> None:
    """Replace a Focus layer with a convolution of twice the kernel size, stride and padding.

    Requires: the model is in eval mode, and no sparsity pattern has to be kept.
    Ensures: the outputs are unchanged. The slices and their concatenation remain as dead code.
    """
    layers = [node for node in model.graph.nodes if _reads_four_slices(node)]
    shapes = trace_shapes(model) if layers else {}
    for layer in layers:
        slices = get_arguments(get_first_input(layer))["tensors"]
        phases = [phase for node in slices if (phase := _match_phase(node, shapes))]
        if not phases:
            continue
        source = phases[0].source
        if set(phases) != {_Phase(source, row, column) for row in (0, 1) for column in (0, 1)}:
            continue
        weight = model.get_operand(layer, "weight")
        output_count, input_count, height, width = weight.shape
        new_weight = weight.new_zeros(output_count, input_count // 4, 2 * height, 2 * width)
        for phase, phase_weight in zip(phases, weight.chunk(4, 1), strict=True):
            new_weight[:, :, phase.row :: 2, phase.column :: 2] = phase_weight
        model.set_operand(layer, "weight", new_weight)
        stride = [2 * size for size in get_size_pair(layer, "stride")]
        padding = [2 * size for size in get_size_pair(layer, "padding")]
        set_arguments(layer, input=source, stride=stride, padding=padding)


def _reads_four_slices(node: fx.Node) -> bool:
    if not is_plain_convolution(node) or get_group_count(node) != 1:
        return False
    concatenation = get_first_input(node)
    if concatenation.target is not aten.cat.default:
        return False
    arguments = get_arguments(concatenation)
    return arguments["dim"] in (1, -3) and [part.target for part in arguments["tensors"]] == [aten.slice.Tensor] * 4


def _match_phase(node: fx.Node, shapes: Shapes) -> _Phase | None:
    starts_by_axis: dict[int, int] = {}
    while node.target is aten.slice.Tensor:
        arguments = get_arguments(node)
        source = get_first_input(node)
        axis = arguments["dim"] % 4
        if shapes[node] != shapes[source]:
            halves_axis = arguments["step"] == 2 and 2 * shapes[node][axis] == shapes[source][axis]
            if not halves_axis or axis in starts_by_axis:
                break
            starts_by_axis[axis] = arguments["start"] or 0
        node = source
    if starts_by_axis.keys() != {2, 3}:
        return None
    return _Phase(node, starts_by_axis[2], starts_by_axis[3])
