"""Torch-Pruning, set up as its documentation advises: output layers ignored, attention heads declared."""

import copy

import torch
import torch_pruning
from torch import nn
from torch.utils._pytree import tree_leaves

LAYER_TYPES = (nn.Conv2d, nn.Linear)


def find_output_layers(module, images):
    """Return the last layers before the outputs of `module`, found by traversing its autograd graph on `images`."""
    layers_by_grad_fn = {}

    def record_layer(layer, _inputs, output):
        layers_by_grad_fn[output.grad_fn] = layer

    hooks = [layer.register_forward_hook(record_layer) for layer in module.modules() if isinstance(layer, LAYER_TYPES)]
    outputs = tree_leaves(module(images))
    for hook in hooks:
        hook.remove()

    pending_grad_fns = [output.grad_fn for output in outputs if isinstance(output, torch.Tensor)]
    visited_grad_fns = set()
    output_layers = set()
    while pending_grad_fns:
        grad_fn = pending_grad_fns.pop()
        if grad_fn is None or grad_fn in visited_grad_fns:
            continue
        visited_grad_fns.add(grad_fn)
        layer = layers_by_grad_fn.get(grad_fn)
        if layer is not None:
            output_layers.add(layer)
        # A layer with one output channel is a fixed decoding step, so the layer before it is an output layer too.
        if layer is None or layer.weight.shape[0] == 1:
            pending_grad_fns += [input_grad_fn for input_grad_fn, _ in grad_fn.next_functions]
    return list(output_layers)


def prune_module(module, images, ratio, round_to=8):
    """Return a copy of `module` that is pruned by group magnitude (Fang et al., "DepGraph", 2023).

    Args:
        module: A float module.
        images: An example batch to trace it with.
        ratio: The fraction of each layer's channels to remove.
        round_to: The number that the remaining channel counts are multiples of.
    """
    pruned_module = copy.deepcopy(module).requires_grad_()
    attention_blocks = [
        block for block in pruned_module.modules() if hasattr(block, "num_heads") and hasattr(block, "qkv")
    ]
    pruner = torch_pruning.pruner.MetaPruner(
        pruned_module,
        images,
        torch_pruning.importance.GroupMagnitudeImportance(),
        pruning_ratio=ratio,
        round_to=round_to,
        ignored_layers=find_output_layers(pruned_module, images),
        num_heads={block.qkv: block.num_heads for block in attention_blocks},
    )
    pruner.step()
    # timm's attention reshapes by these attributes, which Torch-Pruning leaves for its user to update.
    for block in attention_blocks:
        if isinstance(block.qkv, nn.Linear):
            block.attn_dim = block.qkv.out_features // 3
            block.head_dim = block.attn_dim // block.num_heads
    return pruned_module
