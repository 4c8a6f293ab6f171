"""The latency of a pruned model's int8 file: sessions to measure it, and a per-layer model to predict it."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import nnls

from qpipe._utils.progress import track_progress
from qpipe.hardware.machine import get_cached_measurement
from qpipe.hardware.runtimes import Arrays, Session, convert_to_arrays, open_session
from qpipe.ir.model import Model
from qpipe.ir.operators import LAYERS, get_module_name
from qpipe.ir.shapes import hash_architecture
from qpipe.ir.structure import to_keyword_arguments
from qpipe.onnx import files
from qpipe.onnx.export import prepare_for_export
from qpipe.onnx.lowering import lower_skeleton
from qpipe.onnx.profiles import group_kernels_by_layer
from qpipe.onnx.settings import ExportSettings
from qpipe.onnx.skeleton import create_skeletons
from qpipe.pruning.blocks import ResidualBlock, map_units_to_groups, remove_blocks
from qpipe.pruning.groups import ChannelGraph
from qpipe.pruning.selection import Ranking, select_top_units
from qpipe.pruning.speedup import remove_units
from qpipe.pruning.tracker import IntArray
from qpipe.quantization.quantize import quantize
from qpipe.targets.simplify import simplify_model
from qpipe.targets.target import Target

FloatArray = NDArray[np.float64]

# Each probe draws every group's kept fraction from its range. A further probe costs one export and one profile.
_PROBE_FRACTION_RANGES = ((1, 1), (0.5, 1), (0.1, 1), (0.1, 1), (0.1, 0.6), (0.1, 0.6), (0.05, 0.3), (0, 0))
# Latency does not depend on accuracy, so every step that only improves accuracy is off.
_FASTEST_QUANTIZATION: dict[str, Any] = {
    "method": "minmax",
    "correction": "none",
    "rounding": "nearest",
    "equalize": False,
    "max_damage": None,
}
_NOISE_FLOOR_MS = 1e-3  # limits the weight of a near-zero timing in the fit


class BenchmarkSession(NamedTuple):
    """An exported model that is open in its runtime, with one sample to run."""

    model: Model
    session: Session
    inputs: Arrays


class SessionFactory:
    """Exports models to `output_directory` for timing only: they are neither calibrated nor verified."""

    def __init__(self, target: Target, output_directory: Path) -> None:
        self.target = target
        self._output_directory = output_directory
        self._file_count = 0

    @torch.no_grad()
    def open_model(self, source: Model) -> BenchmarkSession:
        """Export `source` as it is, and open the file."""
        settings = ExportSettings()
        model = prepare_for_export(source, settings)
        if not model.history.target:
            simplify_model(model, self.target)
        self._file_count += 1
        path = self._output_directory / f"{self._file_count}.onnx"
        files.write_model(lower_skeleton(create_skeletons(model, settings, self.target)[0]), model.signature, path)
        session = open_session(self.target.runtime, path)
        return BenchmarkSession(model, session, convert_to_arrays(model.create_sample_inputs(1)))

    @torch.no_grad()
    def open_pruned_model(
        self,
        channel_graph: ChannelGraph,
        rankings: Sequence[Ranking],
        counts: Sequence[int],
        removed_blocks: Sequence[ResidualBlock] = (),
    ) -> BenchmarkSession:
        """Open the int8 file of a copy that keeps `counts` units of `rankings`, and lacks `removed_blocks`."""
        model = channel_graph.model.copy()
        # A block must still run until it is removed.
        nonzero_counts = [count or ranking.step for count, ranking in zip(counts, rankings, strict=True)]
        remove_units(ChannelGraph(model), select_top_units(channel_graph, rankings, nonzero_counts))
        remove_blocks(model, removed_blocks)
        model.history = model.history.replace(masks={})
        batch = to_keyword_arguments(model.signature, model.create_sample_inputs(1))
        return self.open_model(quantize(model, [batch], self.target.name, **_FASTEST_QUANTIZATION))


class LatencyModel:
    """Predicts each layer's latency as `a + b * inputs + c * outputs + d * inputs * outputs`.

    The coefficients are fitted to the runtime's profiles of the whole file at several widths, so they include the
    layer's activations and copies.
    """

    def __init__(
        self,
        channel_graph: ChannelGraph,
        rankings: Sequence[Ranking],
        blocks: Sequence[ResidualBlock],
        session_factory: SessionFactory,
    ) -> None:
        self._full_counts = np.array([ranking.unit_count for ranking in rankings])
        fractions_by_layer = _compute_unit_fractions(channel_graph, rankings)
        layer_names = list(fractions_by_layer)
        # One more row stands for all kernels that belong to no layer, and does not depend on any width.
        self._unit_fractions = np.stack([*fractions_by_layer.values(), np.zeros((2, len(rankings)))])
        self._blocks = [(block.group_indices, np.isin([*layer_names, ""], block.layer_names)) for block in blocks]

        probe_counts = _draw_probe_counts(rankings)

        def profile_probes() -> list[list[float]]:
            return [
                _profile_layers(session_factory.open_pruned_model(channel_graph, rankings, counts), layer_names)
                for counts in track_progress(probe_counts, "timing", len(probe_counts))
            ]

        cache_key = ["layer costs", hash_architecture(channel_graph.model), layer_names, probe_counts]
        latencies = np.array(get_cached_measurement(session_factory.target.runtime, cache_key, profile_probes))
        self._coefficients = _fit_coefficients(self._compute_features(np.array(probe_counts)), latencies)

    def predict_latencies(self, counts: IntArray) -> FloatArray:
        """Return milliseconds for each row of `counts`, which holds the number of units that each group keeps."""
        layer_latencies = (self._compute_features(counts) * self._coefficients).sum(2)
        for group_indices, is_block_layer in self._blocks:
            is_removed = ~counts[:, group_indices].any(1)
            layer_latencies[np.ix_(is_removed, is_block_layer)] = 0
        return np.asarray(layer_latencies.sum(1))

    def _compute_features(self, counts: IntArray) -> FloatArray:
        """Return the four terms of the formula, as [rows of `counts`, layers, 4]."""
        removed_fractions = np.einsum("lag,ng->anl", self._unit_fractions, self._full_counts - counts)
        outputs, inputs = 1 - removed_fractions
        return np.stack([np.ones_like(outputs), outputs, inputs, outputs * inputs], 2)


def _compute_unit_fractions(channel_graph: ChannelGraph, rankings: Sequence[Ranking]) -> dict[str, FloatArray]:
    """Return, by layer, the fraction of each of its weight's first two axes that one unit of each group takes."""
    group_count = len(rankings)
    full_counts = np.array([ranking.unit_count for ranking in rankings])
    group_index_by_unit = map_units_to_groups(channel_graph, rankings)
    fractions: dict[str, FloatArray] = defaultdict(lambda: np.zeros((2, group_count)))
    for binding in channel_graph.tracker.bindings:
        if binding.user.target in LAYERS and binding.role in ("filter", "column") and binding.axis < 2:
            group_indices = group_index_by_unit[channel_graph.get_units(binding.ids)]
            channel_counts = np.bincount(group_indices, minlength=group_count + 1)[:group_count]
            fractions[get_module_name(binding.user)][binding.axis] = channel_counts / full_counts / len(binding.ids)
    return fractions


def _draw_probe_counts(rankings: Sequence[Ranking]) -> list[list[int]]:
    generator = np.random.default_rng(0)
    return [
        [ranking.align_count(generator.uniform(*fraction_range) * ranking.unit_count) for ranking in rankings]
        for fraction_range in _PROBE_FRACTION_RANGES
    ]


def _profile_layers(benchmark: BenchmarkSession, layer_names: Sequence[str]) -> list[float]:
    """Return the milliseconds of each of `layer_names`, followed by those of all other kernels together."""
    kernels = benchmark.session.profile(benchmark.inputs)
    latency_by_layer = dict.fromkeys(layer_names, 0.0)
    for layer, layer_kernels in group_kernels_by_layer(benchmark.model, kernels).items():
        if get_module_name(layer) in latency_by_layer:
            latency_by_layer[get_module_name(layer)] += sum(kernel.milliseconds for kernel in layer_kernels)
    remaining_latency = sum(kernel.milliseconds for kernel in kernels) - sum(latency_by_layer.values())
    return [*latency_by_layer.values(), max(0, remaining_latency)]


def _fit_coefficients(features: FloatArray, latencies: FloatArray) -> FloatArray:
    """Fit each layer by non-negative least squares, weighted for a variance that grows with the latency."""
    coefficients = []
    for layer_index, layer_latencies in enumerate(latencies.T):
        weights = 1 / np.sqrt(layer_latencies + _NOISE_FLOOR_MS)
        solution, _ = nnls(features[:, layer_index] * weights[:, None], layer_latencies * weights)
        coefficients.append(solution)
    return np.array(coefficients)
