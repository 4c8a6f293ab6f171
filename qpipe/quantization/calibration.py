"""Streams batches through the float model, and turns their statistics into activation ranges."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from qpipe._utils.errors import QpipeError
from qpipe.ir.layers import get_channel_axis, is_stored_layer
from qpipe.ir.model import Model
from qpipe.ir.operators import get_first_input, get_module_name
from qpipe.ir.quantizers import GridKind
from qpipe.quantization.observers import Histogram, Moments
from qpipe.quantization.placement import Placement, QuantizationPoint
from qpipe.quantization.range_search import RangeSearch
from qpipe.quantization.settings import Precision, QuantizeSettings
from qpipe.targets.target import Target

# A value shares a concatenation's range if its scale grows by at most this factor: one bit of precision for a copy
# without requantization.
_MAX_SHARED_SCALE_GROWTH = 2.0


@dataclass(eq=False)
class ActivationRange:
    """One learnable range, and the points that share it."""

    points: list[QuantizationPoint]
    bits: int
    kind: GridKind
    ceiling: float | None
    low: float
    high: float


class ActivationStatistics:
    """The activations of a float model on the calibration data, in constant memory.

    Attributes:
        histograms: Of the values to quantize, by node name.
        moments: Of each layer's output channels, by node name.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self.histograms: dict[str, Histogram] = {}
        self.moments: dict[str, Moments] = {}

    @torch.no_grad()
    def observe_batches(
        self, batches: Iterable[Sequence[Tensor]], nodes: Iterable[fx.Node], record_moments: bool = False
    ) -> None:
        """Add the values of `nodes` to their histograms, and with `record_moments` the layers' outputs to theirs."""
        histograms = {node.name: self.histograms.setdefault(node.name, Histogram()) for node in nodes}

        def observe_value(node: fx.Node, value: Any) -> None:
            if node.name in histograms:
                histograms[node.name].add(value)
                if not histograms[node.name].is_finite:
                    raise_non_finite_activation(node)
            if record_moments and is_stored_layer(node):
                moments = self.moments.setdefault(node.name, Moments())
                moments.add(value, get_channel_axis(node, value.dim()))

        for inputs in batches:
            self._model.run(inputs, observe_value)


def raise_non_finite_activation(node: fx.Node) -> NoReturn:
    """Raise the QpipeError for NaN or infinity in the value of `node`."""
    raise QpipeError(
        f"The float model computes NaN or infinity at '{get_module_name(node)}' on the calibration data. "
        "Check the model's weights, and that the data is scaled as in training."
    )


def choose_ranges(
    placement: Placement,
    histograms: Mapping[str, Histogram],
    precisions: Mapping[fx.Node, Precision],
    settings: QuantizeSettings,
    target: Target,
) -> list[ActivationRange]:
    """Return ranges that together cover every point of `placement` once."""
    consumer_precisions: dict[QuantizationPoint, list[Precision]] = {point: [] for point in placement.points.values()}
    for layer in placement.integer_layers:
        point = placement.get_source_point(get_first_input(layer))
        consumer_precisions[point].append(precisions[layer])

    ranges = {
        point: _choose_range(point, histograms[point.node.name], point_precisions or [settings], settings, target)
        for point, point_precisions in consumer_precisions.items()
    }
    for node, sources in placement.concatenations.items():
        source_ranges = dict.fromkeys(ranges[placement.get_source_point(source)] for source in sources)
        _share_range(placement.points[node], list(source_ranges), ranges, force=not target.quantized_outputs)
    return list(dict.fromkeys(ranges.values()))


def _choose_range(
    point: QuantizationPoint,
    histogram: Histogram,
    precisions: Sequence[Precision],
    settings: QuantizeSettings,
    target: Target,
) -> ActivationRange:
    bits = max(precision.activation_bits for precision in precisions)
    kind: GridKind
    if point.clamp:
        kind = "unsigned"
    elif target.signed:
        kind = "symmetric"
    elif any(precision.symmetric for precision in precisions):
        kind = "symmetric" if histogram.low < 0 else "unsigned"
    else:
        kind = "asymmetric"
    search = RangeSearch(settings.method, settings.percentile, bits, kind, point.next_activation)
    low, high = search.choose_range(histogram)
    ceiling = point.clamp.ceiling if point.clamp else None
    return ActivationRange([point], bits, kind, ceiling, low, high)


def _share_range(
    concatenation: QuantizationPoint,
    source_ranges: list[ActivationRange],
    ranges: dict[QuantizationPoint, ActivationRange],
    force: bool,
) -> None:
    """Give a concatenation and its inputs one range in `ranges`, so that it copies bytes instead of converting them."""
    bits = ranges[concatenation].bits
    kind = source_ranges[0].kind
    ceiling = source_ranges[0].ceiling
    if any((source.bits, source.kind, source.ceiling) != (bits, kind, ceiling) for source in source_ranges):
        return
    low = min(source.low for source in source_ranges)
    high = max(source.high for source in source_ranges)
    narrowest_span = min(source.high - source.low for source in source_ranges)
    if force or high - low <= _MAX_SHARED_SCALE_GROWTH * narrowest_span:
        points = [concatenation, *(point for source in source_ranges for point in source.points)]
        shared_range = ActivationRange(points, bits, kind, ceiling, low, high)
        ranges.update(dict.fromkeys(points, shared_range))
