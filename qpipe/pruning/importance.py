"""Importance scores of units and of single weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qpipe._utils.errors import QpipeError
from qpipe.ir.layers import get_layer_kind, reshape_for_broadcast
from qpipe.ir.model import Model
from qpipe.ir.operators import ACTIVATIONS, get_arguments, get_first_input, get_operator_name
from qpipe.passes.batch_norm_folding import get_batch_norm_affine
from qpipe.pruning.groups import ChannelGraph
from qpipe.pruning.settings import Importance
from qpipe.pruning.tracker import Binding, TensorRole

Scores = NDArray[np.float64]
LossFunction = Callable[[Model], Iterable[Tensor]]  # yields a model's loss on each batch of some data

_QUANTILE_COUNT = 64  # points that represent a normal distribution; more cost time and barely change a ranking


def compute_unit_scores(channel_graph: ChannelGraph, importance: Importance, losses: LossFunction) -> Scores:
    """Score every unit. Those with the lowest scores are removed first.

    Args:
        channel_graph: The model's channels.
        importance: The criterion.
        losses: The losses that `taylor` differentiates. No other criterion calls it.
    """
    match importance:
        case "l1" | "l2":  # Li et al., 2017
            scores = _score_by_norm(channel_graph, channel_graph.filter_bindings, int(importance[1]))
        case "fpgm":
            scores = _score_by_filter_distance(channel_graph)
        case "bn_scale":
            scores = _score_by_batch_norm_scale(channel_graph)
        case "taylor":
            return _score_by_taylor_expansion(channel_graph, losses)
        case "magnitude":
            scores = _score_by_magnitude(channel_graph)
    return np.nan_to_num(scores)


def _score_by_norm(channel_graph: ChannelGraph, bindings: Sequence[Binding], order: int = 2) -> Scores:
    norms = (_get_channel_rows(channel_graph.model, binding).norm(order, 1) for binding in bindings)
    return _average_by_unit(channel_graph, bindings, norms)


def _score_by_filter_distance(channel_graph: ChannelGraph) -> Scores:
    """Filters near the geometric median of their layer are the most redundant (FPGM; He et al., 2019)."""
    filters_by_layer = (_get_channel_rows(channel_graph.model, binding) for binding in channel_graph.filter_bindings)
    distances = (torch.cdist(filters, filters).sum(1) for filters in filters_by_layer)
    return _average_by_unit(channel_graph, channel_graph.filter_bindings, distances)


def _score_by_batch_norm_scale(channel_graph: ChannelGraph) -> Scores:
    """Network slimming (Liu et al., 2017). A unit without a BatchNorm is scored by its filter's norm."""
    scale_bindings = _select_bindings(channel_graph, "scale")
    if not scale_bindings:
        raise QpipeError("importance=bn_scale needs a model with BatchNorm. Choose another importance.")
    scale_scores = _score_by_norm(channel_graph, scale_bindings)
    filter_scores = _score_by_norm(channel_graph, channel_graph.filter_bindings)
    return np.where(np.isnan(scale_scores), filter_scores, scale_scores)


def _score_by_magnitude(channel_graph: ChannelGraph) -> Scores:
    """A channel's standard deviation, estimated without data, times the norm of the weights that read it."""
    model = channel_graph.model
    scale_bindings = _select_bindings(channel_graph, "scale")
    normalized_layers = {get_first_input(binding.user) for binding in scale_bindings}
    filter_bindings = [binding for binding in channel_graph.filter_bindings if binding.user not in normalized_layers]
    deviations = [_estimate_standard_deviation(model, binding) for binding in scale_bindings]
    deviations += [_get_channel_rows(model, binding).norm(2, 1) for binding in filter_bindings]
    producer_scores = _average_by_unit(channel_graph, [*scale_bindings, *filter_bindings], deviations)

    column_bindings = _select_bindings(channel_graph, "column")
    column_norms = (
        _flatten_by_channel(_get_effective_weight(model, binding), binding).float().norm(2, 1)
        for binding in column_bindings
    )
    return producer_scores * _average_by_unit(channel_graph, column_bindings, column_norms)


def _score_by_taylor_expansion(channel_graph: ChannelGraph, losses: LossFunction) -> Scores:
    """The squared first-order change in the loss if no layer read the unit (Molchanov et al., 2019)."""
    model = channel_graph.model
    # A shared weight's gradient already sums over its uses, so it counts once.
    binding_by_weight = {binding.tensor: binding for binding in _select_bindings(channel_graph, "column")}
    weights = [model.get_tensor(node) for node in binding_by_weight]
    scores = np.zeros(channel_graph.unit_count)
    for taylor_terms in iterate_taylor_terms(model, weights, losses):
        loss_changes = np.zeros(channel_graph.unit_count)
        for binding, term in zip(binding_by_weight.values(), taylor_terms, strict=True):
            channel_sums = _flatten_by_channel(term, binding).sum(1)
            np.add.at(loss_changes, channel_graph.get_units(binding.ids), channel_sums.cpu().numpy())
        scores += loss_changes**2
    return scores


def _select_bindings(channel_graph: ChannelGraph, role: TensorRole) -> list[Binding]:
    return [binding for binding in channel_graph.tracker.bindings if binding.role == role]


def _flatten_by_channel(tensor: Tensor, binding: Binding) -> Tensor:
    return tensor.detach().movedim(binding.axis, 0).reshape(len(binding.ids), -1)


def _get_channel_rows(model: Model, binding: Binding) -> Tensor:
    """Return the bound tensor in float32, with one row for each channel."""
    return _flatten_by_channel(model.get_tensor(binding.tensor), binding).float()


def _estimate_standard_deviation(model: Model, scale_binding: Binding) -> Tensor:
    """Return each channel's standard deviation after a normalization and its activation, for normal inputs."""
    norm_node = scale_binding.user
    probabilities = (torch.arange(_QUANTILE_COUNT, device=model.device) + 0.5) / _QUANTILE_COUNT
    scale = model.get_tensor(scale_binding.tensor).detach().float()
    values = scale[:, None] * torch.special.ndtri(probabilities)
    bias_node = get_arguments(norm_node)["bias"]
    if bias_node and bias_node.op == "get_attr":
        values = values + model.get_tensor(bias_node).detach()[:, None]
    consumer_node = next(iter(norm_node.users))
    if get_operator_name(consumer_node) in ACTIVATIONS:
        values = consumer_node.target(values, *consumer_node.args[1:], **consumer_node.kwargs)  # type: ignore[operator]
    return values.std(1)


def _get_effective_weight(model: Model, column_binding: Binding) -> Tensor:
    """Return a layer's weight times the scale of the BatchNorm after it, which makes the weight's own arbitrary."""
    weight = model.get_tensor(column_binding.tensor)
    consumer_node = next(iter(column_binding.user.users))
    if get_operator_name(consumer_node) != "batch_norm" or get_layer_kind(column_binding.user) != "convolution":
        return weight
    has_stored_operands = all(operand.op == "get_attr" for operand in consumer_node.all_input_nodes[1:])
    if not (has_stored_operands and get_arguments(consumer_node)["running_var"]):
        return weight
    scale, _ = get_batch_norm_affine(model, consumer_node)
    return weight * reshape_for_broadcast(scale, 0, weight.dim())


def _average_by_unit(channel_graph: ChannelGraph, bindings: Sequence[Binding], values: Iterable[Tensor]) -> Scores:
    """Return each unit's mean over `bindings`, or NaN if it is in none. Each binding's values are scaled to mean 1."""
    sums = np.zeros(channel_graph.unit_count)
    counts = np.zeros(channel_graph.unit_count)
    for binding, channel_values in zip(bindings, values, strict=True):
        units = channel_graph.get_units(binding.ids)
        relative_values = channel_values / channel_values.mean().clamp_min(1e-30)
        np.add.at(sums, units, relative_values.cpu().numpy())
        np.add.at(counts, units, 1)
    return sums / np.where(counts, counts, np.nan)


def iterate_taylor_terms(model: Model, weights: list[Tensor], losses: LossFunction) -> Iterator[list[Tensor]]:
    """Yield each of `weights` times its gradient, for each loss that `losses` gives for `model`."""
    frozen_weights = [weight for weight in weights if not weight.requires_grad]
    batch_count = 0
    try:
        for weight in frozen_weights:
            weight.requires_grad_(True)
        with torch.enable_grad():
            for loss in losses(model):
                gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                batch_count += 1
                yield [weight.detach() * gradient for weight, gradient in zip(weights, gradients, strict=True)]
    finally:
        for weight in frozen_weights:
            weight.requires_grad_(False)
    if not batch_count:
        raise QpipeError("importance=taylor needs data: pass `batches`.")


def compute_probe_loss(outputs: Iterable[Tensor]) -> Tensor:
    """Return a random projection of `outputs`, to differentiate when there are no labels.

    The expected square of its change is the squared relative change of the outputs (Hutchinson, 1989).
    """
    differentiable_outputs = [output for output in outputs if output.requires_grad]
    # Seeding from the values is repeatable, and still gives each batch its own projection.
    seed = hash(differentiable_outputs[0].sum().item()) % 2**63
    generator = torch.Generator().manual_seed(seed)
    projections = []
    for output in differentiable_outputs:
        direction = torch.randn(output.shape, generator=generator).to(output) / output.detach().norm()
        projections.append((output * direction).sum())
    return torch.stack(projections).sum()
