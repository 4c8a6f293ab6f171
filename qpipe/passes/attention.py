"""Fused attention becomes its two matrix products, so that their inputs can be quantized."""

import math

from qpipe.ir.model import Model
from qpipe.ir.operators import aten, get_arguments, insert_before
from qpipe.ir.shapes import trace_shapes
from qpipe.passes.graph_pass import graph_pass


@graph_pass
def decompose_attention(model: Model) -> None:
    """Replace each `scaled_dot_product_attention` with `softmax(query @ key.T * scale) @ value`.

    Requires: the model is in eval mode.
    Ensures: the outputs are unchanged. Masked, causal and grouped-query attention stay fused, and the replaced nodes
        remain as dead code.
    """
    nodes = model.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
    shapes = trace_shapes(model) if nodes else {}
    for node in nodes:
        arguments = get_arguments(node)
        if arguments["attn_mask"] or arguments["is_causal"] or arguments["enable_gqa"]:
            continue
        head_width = shapes[arguments["query"]][-1]
        scale = arguments["scale"] or 1 / math.sqrt(head_width)
        transposed_keys = insert_before(node, aten.transpose.int, arguments["key"], -2, -1)
        scores = insert_before(node, aten.matmul.default, arguments["query"], transposed_keys)
        scaled_scores = insert_before(node, aten.mul.Tensor, scores, scale)
        probabilities = insert_before(node, aten.softmax.int, scaled_scores, -1)
        output = insert_before(node, aten.matmul.default, probabilities, arguments["value"])
        shapes[output] = shapes[node]  # another attention may read it
        node.replace_all_uses_with(output)
