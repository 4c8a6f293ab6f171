"""Inserts the quantizer nodes into the graph."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from qpipe.ir import quantizers
from qpipe.ir.layers import get_bias, get_group_count, get_layer_kind, to_filter_layout
from qpipe.ir.model import Model
from qpipe.ir.operators import (
    get_arguments,
    get_first_input,
    get_module_name,
    insert_after,
    insert_before,
    set_arguments,
)
from qpipe.quantization.calibration import ActivationRange
from qpipe.quantization.placement import Placement
from qpipe.quantization.settings import Precision
from qpipe.targets.target import Target

_MAX_BIAS_CODE = 2**29  # leaves the int32 accumulator room for the products, and the bias room to grow in training
_MAX_UNPAIRED_WEIGHT_CODE = 64  # two of these never saturate, however a kernel pairs them
_MIN_WEIGHT_SCALE = 1e-12  # for a filter of zeros
_CLIPPING_FRACTIONS = torch.linspace(0.4, 1, 13).tolist()  # of a 4-bit filter's largest weight


class _Grid(NamedTuple):
    node: fx.Node
    scale: float  # as calibrated


@torch.no_grad()
def insert_quantizers(
    model: Model,
    placement: Placement,
    ranges: Sequence[ActivationRange],
    precisions: Mapping[fx.Node, Precision],
    target: Target,
) -> None:
    """Edit the float `model` in place to simulate integer arithmetic wherever `placement` says."""
    grids: dict[fx.Node, _Grid] = {}
    for activation_range in ranges:
        grid = _insert_grid(model, activation_range)
        for point in activation_range.points:
            grids[point.node] = grid

    for layer in placement.integer_layers:
        input_point = placement.get_source_point(get_first_input(layer))
        _quantize_weights(model, layer, precisions[layer], target, grids[input_point.node])
    for layer in placement.float_layers:
        _quantize_weights(model, layer, precisions[layer], target, None)

    # A runtime that needs no quantized outputs propagates a grid through moves and concatenations by itself.
    if target.quantized_outputs:
        for node, source in placement.grid_sources.items():
            users = list(node.users)
            marker = insert_after(node, quantizers.mark_on_grid, node, grids[source].node)
            for user in users:
                user.replace_input_with(node, marker)
    for node, point in placement.points.items():
        if not target.quantized_outputs and _is_concatenation_on_one_grid(node, placement, grids):
            continue
        floor, ceiling = point.clamp or (None, None)
        quantizer = insert_after(node, quantizers.fake_quantize, node, grids[node].node, floor, ceiling)
        for consumer in point.consumers:
            consumer.replace_input_with(node, quantizer)
    for node, point in placement.points.items():
        if point.clamp:
            model.bypass_node(node)


def _insert_grid(model: Model, activation_range: ActivationRange) -> _Grid:
    encoded_range = quantizers.encode_range(activation_range.low, activation_range.high, activation_range.kind)
    learned_range = nn.Parameter(encoded_range.to(model.device))
    range_node = model.add_tensor(f"ranges.{activation_range.points[0].node.name}", learned_range)
    options = (activation_range.bits, activation_range.kind, activation_range.ceiling)
    grid_node = insert_after(range_node, quantizers.compute_activation_grid, range_node, *options)
    scale, _, _ = quantizers.compute_activation_grid(learned_range, *options)
    return _Grid(grid_node, float(scale))


def _is_concatenation_on_one_grid(node: fx.Node, placement: Placement, grids: Mapping[fx.Node, _Grid]) -> bool:
    if node not in placement.concatenations:
        return False
    source_points = map(placement.get_source_point, placement.concatenations[node])
    return all(grids[point.node] is grids[node] for point in source_points)


def _quantize_weights(
    model: Model, layer: fx.Node, precision: Precision, target: Target, input_grid: _Grid | None
) -> None:
    """Make `layer` read rounded weights. Without an `input_grid`, it still computes in float."""
    # Each call of a shared layer gets its own copies, since their corrections and scales differ.
    model.set_operand(layer, "bias", get_bias(model, layer).clone())
    model.set_operand(layer, "weight", model.get_operand(layer, "weight").clone())
    weight = model.get_operand(layer, "weight")

    may_saturate = input_grid is not None and target.saturating_pairs
    max_code, pair_axis = _choose_code_limits(layer, weight, precision, may_saturate)
    min_scale = _compute_min_scale(model, layer, precision, input_grid)
    if precision.weight_bits == 4:
        clipping_scale = _search_clipping_scale(weight, min_scale, max_code)
        weight.clamp_(-max_code * clipping_scale, max_code * clipping_scale)
    # Stored, so that the scale does not shrink when training or rounding shrinks a filter's largest weight.
    calibrated_scale = quantizers.compute_weight_scale(weight, min_scale, max_code, pair_axis)
    stored_scale = model.add_tensor(f"{get_module_name(layer)}.weight_step", calibrated_scale)

    arguments = get_arguments(layer)
    weight_node = arguments["weight"]
    scale = insert_before(layer, quantizers.compute_weight_scale, weight_node, stored_scale, max_code, pair_axis)
    set_arguments(layer, weight=insert_before(layer, quantizers.round_weight, weight_node, scale))
    if input_grid is not None and target.integer_bias:
        rounded_bias = insert_before(layer, quantizers.round_bias, arguments["bias"], scale, input_grid.node)
        set_arguments(layer, bias=rounded_bias)
    layer.meta["integer"] = input_grid is not None


def _choose_code_limits(
    layer: fx.Node, weight: Tensor, precision: Precision, may_saturate: bool
) -> tuple[int, int | None]:
    """Return the `max_code` and `pair_axis` of `compute_weight_scale`."""
    max_code = 2 ** (precision.weight_bits - 1) - 1
    filter_count, inputs_per_filter = to_filter_layout(layer, weight).shape[:2]
    group_count = get_group_count(layer)
    is_depthwise = group_count > 1 and inputs_per_filter == 1 and filter_count == group_count
    if not may_saturate or precision.weight_bits != 8 or is_depthwise:
        return max_code, None
    # Kernels read four input channels at a time. Otherwise it is unknown which weights form a pair.
    if inputs_per_filter % 4 == 0 and get_layer_kind(layer) != "transposed":
        return max_code, 1
    return _MAX_UNPAIRED_WEIGHT_CODE, None


def _compute_min_scale(model: Model, layer: fx.Node, precision: Precision, input_grid: _Grid | None) -> Tensor:
    """Return the smallest weight scales at which the bias fits its int32 code, shaped to broadcast over the weight."""
    weight = model.get_operand(layer, "weight")
    shape = [1] * weight.dim()
    if precision.per_channel:
        output_axis = 1 if get_layer_kind(layer) == "transposed" else 0
        shape[output_axis] = weight.shape[output_axis]
    min_scale = weight.new_full(shape, _MIN_WEIGHT_SCALE)
    if input_grid is None:
        return min_scale
    bias_scale = model.get_operand(layer, "bias").abs() / (input_grid.scale * _MAX_BIAS_CODE)
    return min_scale.maximum(bias_scale.reshape(shape) if precision.per_channel else bias_scale.max())


def _search_clipping_scale(weight: Tensor, min_scale: Tensor, max_code: int) -> Tensor:
    """Return each filter's scale of least squared error. With few codes, that clips its largest weights."""
    unclipped_scale = quantizers.compute_weight_scale(weight, min_scale, max_code, None)
    candidates = torch.stack([(unclipped_scale * fraction).maximum(min_scale) for fraction in _CLIPPING_FRACTIONS])
    errors = []
    for scale in candidates:
        rounded = (weight / scale).round().clamp(-max_code, max_code) * scale
        errors.append((rounded - weight).square().sum_to_size(scale.shape))
    best_indices = torch.stack(errors).argmin(0, keepdim=True)
    return candidates.gather(0, best_indices)[0]
