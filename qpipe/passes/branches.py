"""Structural re-parameterization: Ding et al., "RepVGG: Making VGG-style ConvNets Great Again", 2021."""

import torch
from torch import Tensor, fx
from torch.nn import functional

from qpipe.ir.convolutions import get_size_pair, is_plain_convolution
from qpipe.ir.layers import get_bias, get_group_count
from qpipe.ir.model import Model
from qpipe.ir.operators import aten, get_arguments, get_first_input, get_module_name, set_arguments
from qpipe.passes.batch_norm_folding import get_batch_norm_affine
from qpipe.passes.graph_pass import graph_pass


@graph_pass
def merge_branches(model: Model) -> None:
    """Replace a sum of parallel convolutions, BatchNorms and skip connections with one convolution.

    Requires: the BatchNorm after each branch's convolution is folded, and no sparsity pattern has to be kept.
    Ensures: the outputs are unchanged in eval mode. `meta["merged"]` of the remaining convolution names the modules
        that it absorbed, which remain as dead code.
    """
    for addition in model.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if addition.kwargs or len(addition.all_input_nodes) != 2:
            continue
        left, right = addition.all_input_nodes
        for convolution, branch in ((left, right), (right, left)):
            if not _is_mergeable(model, convolution):
                continue
            branch_parameters = _express_as_convolution(model, branch, convolution)
            if branch_parameters is None:
                continue
            _add_to_convolution(model, convolution, *branch_parameters)
            convolution.meta["merged"] = [*convolution.meta.get("merged", ()), get_module_name(branch)]
            addition.replace_all_uses_with(convolution)
            model.graph.erase_node(addition)
            break


def _is_mergeable(model: Model, node: fx.Node) -> bool:
    """Return whether `node` is a convolution with one user, and with the padding that centres its kernel."""
    if not is_plain_convolution(node) or len(node.users) != 1:
        return False
    kernel_size = list(model.get_operand(node, "weight").shape[2:])
    return kernel_size == [2 * padding + 1 for padding in get_size_pair(node, "padding")]


def _express_as_convolution(model: Model, branch: fx.Node, convolution: fx.Node) -> tuple[Tensor, Tensor] | None:
    """Return the weight and bias with which `convolution` would compute `branch`, or None if there are none."""
    source = get_first_input(convolution)
    weight = model.get_operand(convolution, "weight")
    stride = get_size_pair(convolution, "stride")
    if _is_mergeable(model, branch) and get_first_input(branch) is source:
        branch_weight = model.get_operand(branch, "weight")
        if branch_weight.shape[:2] == weight.shape[:2] and get_size_pair(branch, "stride") == stride:
            return branch_weight, get_bias(model, branch)

    output_count, inputs_per_group = weight.shape[:2]
    group_count = get_group_count(convolution)
    if stride != [1, 1] or output_count != inputs_per_group * group_count:
        return None
    identity = torch.eye(inputs_per_group, device=weight.device).repeat(group_count, 1)[:, :, None, None]
    if branch is source:
        return identity, weight.new_zeros(output_count)
    is_norm_of_source = branch.target is aten.batch_norm.default and get_first_input(branch) is source
    if is_norm_of_source and get_arguments(branch)["running_var"]:
        scale, shift = get_batch_norm_affine(model, branch)
        return identity * scale[:, None, None, None], shift
    return None


def _add_to_convolution(model: Model, convolution: fx.Node, branch_weight: Tensor, branch_bias: Tensor) -> None:
    weight = model.get_operand(convolution, "weight")
    height = max(weight.shape[2], branch_weight.shape[2])
    width = max(weight.shape[3], branch_weight.shape[3])
    merged_weight = _pad_kernel(weight, height, width) + _pad_kernel(branch_weight, height, width)
    merged_bias = get_bias(model, convolution) + branch_bias
    model.set_operand(convolution, "bias", merged_bias.to(weight.dtype))
    model.set_operand(convolution, "weight", merged_weight.to(weight.dtype))
    set_arguments(convolution, padding=[height // 2, width // 2])


def _pad_kernel(weight: Tensor, height: int, width: int) -> Tensor:
    vertical = (height - weight.shape[2]) // 2
    horizontal = (width - weight.shape[3]) // 2
    return functional.pad(weight, [horizontal, horizontal, vertical, vertical])
