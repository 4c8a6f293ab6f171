"""Applies the exact passes that make a float model faster."""

import torch

from qpipe.ir.model import Model
from qpipe.passes.activations import fuse_activations
from qpipe.passes.batch_norm_folding import fold_batch_norms
from qpipe.passes.branches import merge_branches
from qpipe.passes.constant_folding import fold_constants
from qpipe.passes.pooling import cascade_pools
from qpipe.passes.space_to_depth import absorb_space_to_depth
from qpipe.targets.target import GraphPass, Target


@torch.no_grad()
def simplify_model(model: Model, target: Target) -> None:
    """Rewrite the float `model`, in place, into its fastest equivalent form for inference on `target`."""
    graph_passes: list[GraphPass] = [fold_constants, fuse_activations, fold_batch_norms, cascade_pools]
    # These passes combine weights, which would fill the zeros of a sparse pattern.
    if not model.history.sparse:
        graph_passes += [merge_branches, fold_batch_norms, absorb_space_to_depth]
    graph_passes += target.get_graph_passes()
    for graph_pass in graph_passes:
        graph_pass(model)
        model.remove_dead_code()
