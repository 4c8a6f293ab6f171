"""The damage of each layer when it alone is quantized, in time that is linear in the model's depth.

Measuring a layer takes one forward pass, so only a fixed number are measured. They are chosen by a first-order estimate
for all layers at once. A layer's rounding errors `e` change the predictions by about `J e`, and for a vector `v` of
random signs, the mean of `(v . J e)^2` is `|J e|^2` (Hutchinson, "A Stochastic Estimator of the Trace of the Influence
Matrix for Laplacian Smoothing Splines", 1989). One backward pass gives `v . J e` for every layer.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from qpipe._utils.progress import track_progress
from qpipe.ir import quantizers
from qpipe.ir.model import Model
from qpipe.ir.operators import aten, get_arguments, get_first_input, get_module_name, get_operator_name
from qpipe.quantization.damage import DamageMeter

_ROUNDING_FUNCTIONS = (quantizers.fake_quantize, quantizers.round_weight, quantizers.round_bias)
# Each probe costs a backward pass. Eight leave a standard error of 25%, and a sensitive layer stands out by far more.
_PROBE_COUNT = 8
# Each measured layer costs a forward pass. A model with no more layers than this needs no estimate.
_MEASURED_LAYER_COUNT = 12


def compute_sensitivities(model: Model, meter: DamageMeter) -> dict[str, float]:
    """Return each layer's damage when only its input, weights and output are quantized, from the largest down.

    Args:
        model: A quantized model without corrections, so that it equals the float one but for its rounding.
        meter: Measures the damage against that float model.
    """
    quantizers_by_layer = _group_quantizers_by_layer(model)
    estimates = {}
    if len(quantizers_by_layer) > _MEASURED_LAYER_COUNT:
        estimates = _estimate_sensitivities(model, meter, quantizers_by_layer)
    largest_estimates = sorted(estimates, key=estimates.__getitem__, reverse=True)[:_MEASURED_LAYER_COUNT]
    measured_layers = [*largest_estimates, *(layer for layer in quantizers_by_layer if layer not in estimates)]

    sensitivities = dict(estimates)
    for layer in track_progress(measured_layers, "sensitivity", len(measured_layers)):
        sensitivities[layer] = meter.measure_damage(_copy_with_quantizers(model, quantizers_by_layer[layer]))
    return dict(sorted(sensitivities.items(), key=lambda item: item[1], reverse=True))


def _group_quantizers_by_layer(model: Model) -> dict[str, set[str]]:
    """Return the names of the rounding nodes around each layer, by module name. Neighbouring layers share some."""
    quantizers_by_layer: dict[str, set[str]] = {}
    for layer in model.graph.nodes:
        if "integer" not in layer.meta:
            continue
        arguments = get_arguments(layer)
        neighbours = [*_find_input_quantizers(layer), arguments["weight"], arguments["bias"], *layer.users]
        names = quantizers_by_layer.setdefault(get_module_name(layer), set())
        names.update(node.name for node in neighbours if node.target in _ROUNDING_FUNCTIONS)
    return quantizers_by_layer


def _find_input_quantizers(layer: fx.Node) -> list[fx.Node]:
    """Return the quantizers that put the layer's input on its grid, before any moves and concatenations."""
    visited: set[fx.Node] = set()
    pending = [get_first_input(layer)] if layer.meta["integer"] else []
    while pending:
        node = pending.pop()
        if node not in visited:
            visited.add(node)
            if node.target is not quantizers.fake_quantize and get_operator_name(node) != "sym_size":
                pending += node.all_input_nodes
    return [node for node in visited if node.target is quantizers.fake_quantize]


def _copy_with_quantizers(model: Model, enabled_names: Collection[str]) -> Model:
    """Return a copy that shares the model's tensors, and rounds only in the nodes called `enabled_names`."""
    partial_model = model.copy(share_tensors=True)
    for node in partial_model.graph.nodes:
        if node.target in _ROUNDING_FUNCTIONS and node.name not in enabled_names:
            quantizers.disable_quantizer(node)
    partial_model.remove_dead_code()
    return partial_model


@torch.enable_grad()
def _estimate_sensitivities(
    model: Model, meter: DamageMeter, quantizers_by_layer: Mapping[str, set[str]]
) -> dict[str, float]:
    """Return the first-order damage of each layer that has a finite gradient."""
    gated_model, gates = _copy_with_gates(model)
    predictions = meter.compute_predictions(gated_model)
    generator = torch.Generator().manual_seed(0)
    squared_sums = dict.fromkeys(quantizers_by_layer, 0.0)
    for _ in range(_PROBE_COUNT):
        # The normalization makes the estimate a mean over each tensor's elements, as the damage is.
        terms = [
            (prediction * _draw_signs(prediction, generator)).sum() / math.sqrt(prediction.numel())
            for prediction in predictions
        ]
        projection = torch.stack(terms).sum()
        try:
            gradients = torch.autograd.grad(projection, list(gates.values()), retain_graph=True, allow_unused=True)
        except RuntimeError:  # an operator has no derivative, or the activations do not fit in the device's memory
            return {}
        changes = {
            name: math.nan if gradient is None else float(gradient)
            for name, gradient in zip(gates, gradients, strict=True)
        }
        for layer, names in quantizers_by_layer.items():
            squared_sums[layer] += math.fsum(changes[name] for name in names) ** 2
    signal_power = float(meter.signal_power)
    return {
        layer: math.sqrt(squared_sum / _PROBE_COUNT / signal_power)
        for layer, squared_sum in squared_sums.items()
        if math.isfinite(squared_sum)
    }


def _copy_with_gates(model: Model) -> tuple[Model, dict[str, Tensor]]:
    """Return a copy in which each rounding node adds its error times a gate of zero, and the gates by node name."""
    gated_model = model.copy(share_tensors=True)
    # Only the gates need gradients, so autograd saves no activation for the parameters.
    for name, parameter in model.named_parameters():
        gated_model.set_tensor(name, parameter.detach())
    gates: dict[str, Tensor] = {}
    for node in gated_model.graph.nodes:
        if node.target in _ROUNDING_FUNCTIONS:
            gates[node.name] = torch.zeros((), device=model.device, requires_grad=True)
            node.target = _create_gated_rounding(node.target, gates[node.name])
        elif node.target is aten.detach.default:  # it stops gradients, but not errors
            node.target = aten.alias.default
    return gated_model, gates


def _create_gated_rounding(round_values: Callable[..., Tensor], gate: Tensor) -> Callable[..., Tensor]:
    def add_gated_error(x: Tensor, *options: Any) -> Tensor:
        exact = x
        if round_values is quantizers.fake_quantize:
            _grid, floor, ceiling = options
            if floor is not None:
                exact = x.clamp(floor, ceiling)
        with torch.no_grad():
            error = round_values(x, *options) - exact
        return exact + gate * error

    return add_gated_error


def _draw_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    bits = torch.randint(0, 2, like.shape, generator=generator, dtype=torch.int8)
    return (2 * bits - 1).to(like)
