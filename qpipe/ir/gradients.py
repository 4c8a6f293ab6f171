"""Expands the gradients that a `forward` takes into operators that ONNX has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from qpipe._utils import torch_private
from qpipe._utils.errors import QpipeError
from qpipe.ir.annotations import GRADIENT_PLACEHOLDER
from qpipe.ir.operators import aten


def expand_gradients(graph: fx.Graph) -> None:
    """Replace each gradient placeholder. `graph` must be functional, with example values in its nodes' `meta`."""
    for node in graph.find_nodes(op="call_function", target=GRADIENT_PLACEHOLDER):
        output, source, grad_output = node.args
        path = _find_nodes_between(source, output)
        path_nodes = set(path)
        path_inputs = [input_node for step in path for input_node in step.all_input_nodes]
        operands = [
            operand for operand in dict.fromkeys([source, grad_output, *path_inputs]) if operand not in path_nodes
        ]
        backward = _trace_backward(path, operands, output, grad_output)
        with graph.inserting_before(node):
            bindings = dict(zip(backward.graph.find_nodes(op="placeholder"), operands, strict=True))
            node.replace_all_uses_with(graph.graph_copy(backward.graph, bindings))
        graph.erase_node(node)


def _find_nodes_between(source: fx.Node, output: fx.Node) -> list[fx.Node]:
    """Return the nodes on any path from `source` (excluded) to `output` (included), in the graph's order."""
    nodes = source.graph.nodes
    descendants = {source}
    for node in nodes:
        if not descendants.isdisjoint(node.all_input_nodes):
            descendants.add(node)
    if output not in descendants:
        raise QpipeError("grad: the output does not depend on one of the inputs.")
    ancestors = {output}
    for node in reversed(nodes):
        if node in ancestors:
            ancestors.update(node.all_input_nodes)
    return [node for node in nodes if node in descendants and node in ancestors and node is not source]


def _trace_backward(
    path: list[fx.Node], operands: list[fx.Node], output: fx.Node, grad_output: fx.Node
) -> fx.GraphModule:
    """Return a graph from `operands` to the gradient of `output` with respect to the first operand."""

    def compute_gradient(*operand_values: Any) -> Tensor:
        detached_values = [value.detach() if isinstance(value, Tensor) else value for value in operand_values]
        values = dict(zip(operands, detached_values, strict=True))
        with torch.enable_grad():
            source_value = detached_values[0].requires_grad_()
            for node in path:
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                function: Any = _FORWARD_DECOMPOSITIONS.get(node.target, node.target)
                values[node] = function(*args, **kwargs)
            return torch.autograd.grad(values[output], source_value, values[grad_output])[0]

    decompositions = {**torch_private.core_aten_decompositions(), **_BACKWARD_DECOMPOSITIONS}
    examples = [operand.meta["val"] for operand in operands]
    traced = torch_private.make_fx(compute_gradient, decompositions, "symbolic")(*examples)
    traced = torch_private.make_fx(torch.func.functionalize(traced), decompositions, "symbolic")(*examples)
    traced.graph.eliminate_dead_code()
    if traced.graph.find_nodes(op="get_attr"):
        raise QpipeError("grad: an operator between the input and the output has a gradient that cannot be exported.")
    return traced


def _decompose_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Tensor:
    if mean is None:
        return aten.batch_norm.default(x, weight, bias, mean, variance, *options)
    _training, _momentum, epsilon, *_ = options
    channel_shape = [-1] + [1] * (x.dim() - 2)
    x = (x - mean.reshape(channel_shape)) * (variance + epsilon).rsqrt().reshape(channel_shape)
    if weight is not None:
        x = x * weight.reshape(channel_shape)
    if bias is not None:
        x = x + bias.reshape(channel_shape)
    return x


def _decompose_convolution_backward(
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    _bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Any,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The input's gradient is the transposed convolution, and the weight's is a convolution across the batch."""
    spatial_rank = x.dim() - 2
    stride = _expand_sizes(stride, spatial_rank)
    padding = _expand_sizes(padding, spatial_rank)
    dilation = _expand_sizes(dilation, spatial_rank)
    no_padding = [0] * spatial_rank
    needs_input_gradient, needs_weight_gradient, needs_bias_gradient = output_mask
    grad_input = grad_weight = grad_bias = None

    if needs_input_gradient:
        output_padding = list(no_padding)
        if not transposed:
            # A stride can leave the input's last rows and columns unread.
            for axis in range(spatial_rank):
                window_size = dilation[axis] * (weight.shape[2 + axis] - 1) + 1
                covered_size = (grad_output.shape[2 + axis] - 1) * stride[axis] - 2 * padding[axis] + window_size
                output_padding[axis] = x.shape[2 + axis] - covered_size
        grad_input = aten.convolution(
            grad_output, weight, None, stride, padding, dilation, not transposed, output_padding, groups
        )

    if needs_weight_gradient:
        signal, filters = (grad_output, x) if transposed else (x, grad_output)
        # The batch axis becomes the channel axis, and stride and dilation swap roles.
        signal = signal.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
        filters = filters.transpose(0, 1)
        correlation = aten.convolution(signal, filters, None, dilation, padding, stride, False, no_padding, groups)
        kernel_slices = [slice(size) for size in weight.shape[2:]]
        grad_weight = correlation.transpose(0, 1)[..., *kernel_slices]

    if needs_bias_gradient:
        grad_bias = grad_output.sum([0, *range(2, x.dim())])
    return grad_input, grad_weight, grad_bias


def _expand_sizes(sizes: Sequence[int], spatial_rank: int) -> list[int]:
    return list(sizes) * (spatial_rank // len(sizes))


def _decompose_max_pool_backward(grad_output: Tensor, x: Tensor, *options: Any) -> Tensor:
    indices = options[-1]
    grad_input = torch.zeros_like(x).flatten(2).scatter_add(2, indices.flatten(2), grad_output.flatten(2))
    return grad_input.reshape(x.shape)


_FORWARD_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {aten.batch_norm.default: _decompose_batch_norm}
_BACKWARD_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.convolution_backward.default: _decompose_convolution_backward,
    aten.max_pool2d_with_indices_backward.default: _decompose_max_pool_backward,
}
