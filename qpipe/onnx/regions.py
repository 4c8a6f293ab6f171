"""Finds, by timing, the regions of a quantized model that run faster in float."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

from torch import fx

from qpipe._utils.cpus import get_timing_thread_count
from qpipe.hardware.machine import get_cached_measurement
from qpipe.hardware.runtimes import Arrays, Session, convert_to_arrays
from qpipe.hardware.timing import measure_latencies
from qpipe.ir import quantizers
from qpipe.ir.model import Model
from qpipe.ir.operators import get_arguments
from qpipe.ir.shapes import hash_architecture, trace_shapes
from qpipe.onnx.markers import ACTIVATION_QUANTIZERS

# More regions locate slow layers more precisely, but each one costs a timing.
_REGION_COUNT = 5
# Writing one output element takes about as long as this many multiplications.
_OUTPUT_ELEMENT_COST = 100
# A change must save both this fraction and this time. A smaller saving may be noise.
_MIN_SAVED_FRACTION = 0.03
_MIN_SAVED_MS = 0.1
# Above this speedup of all integers over all float, no region is likely to gain, so none is tried.
_CONCLUSIVE_SPEEDUP = 1.4
# Longer timings are less noisy, but slow every first export of an architecture.
_SCREENING_SECONDS = 0.15
_COMPARISON_SECONDS = 0.3
# A wrong choice is written into the file, so a change must win this many comparisons in a row.
_COMPARISON_COUNT = 2

OpenVariant = Callable[[Set[str]], Session]


@dataclass(frozen=True)
class _Variant:
    float_region_indices: frozenset[int]
    float_names: set[str]
    session: Session


def select_float_nodes(model: Model, open_variant: OpenVariant) -> set[str]:
    """Return the names of the layers and quantizers that are to compute in float.

    The result is cached for the architecture and the hardware, so that exporting again gives the same file.

    Args:
        model: The quantized model.
        open_variant: Opens the file in which the nodes with the given names compute in float.
    """
    cache_key = ["float regions", get_timing_thread_count(), hash_architecture(model)]
    runtime = str(model.history.target)
    return set(get_cached_measurement(runtime, cache_key, lambda: sorted(_search_regions(model, open_variant))))


def simulate_float_nodes(model: Model, float_names: Set[str]) -> Model:
    """Return a copy of `model` that simulates the file in which the nodes in `float_names` compute in float."""
    model = model.copy(share_tensors=True)
    if not float_names:
        return model
    for node in model.graph.nodes:
        if node.target in ACTIVATION_QUANTIZERS and node.name in float_names:
            quantizers.disable_quantizer(node)
        elif node.target is quantizers.mark_on_grid:
            # Its input may come from a float region, and then is no longer rounded.
            node.target = quantizers.fake_quantize
            node.args = (*node.args, None, None)
    return model


def _search_regions(model: Model, open_variant: OpenVariant) -> set[str]:
    """Start from the faster of all integers and all float, then try each region in the other precision."""
    regions = _split_into_regions(model)
    inputs = [convert_to_arrays(model.create_sample_inputs(1))] * 2

    def create_variant(float_region_indices: frozenset[int]) -> _Variant | None:
        """Return None if the runtime refuses the variant, which then is no candidate."""
        float_nodes = {node for index in float_region_indices for node in regions[index]}
        float_names = _get_float_names(model, float_nodes)
        session = open_variant(float_names)
        try:
            session.run(inputs[0])
        except Exception:  # runtimes share no exception class
            return None
        return _Variant(float_region_indices, float_names, session)

    best = create_variant(frozenset())
    all_float = create_variant(frozenset(range(len(regions))))
    if best is None:
        return set()  # the check of the finished file reports the runtime's error
    if all_float is not None:
        sessions = [best.session, all_float.session]
        integer_ms, float_ms = measure_latencies(sessions, inputs, _SCREENING_SECONDS, rounds=1)
        if float_ms > _CONCLUSIVE_SPEEDUP * integer_ms:
            return set()
        if _is_faster(all_float.session, best.session, inputs):
            best = all_float
    if len(regions) == 1:
        return best.float_names
    for index in range(len(regions)):
        candidate = create_variant(best.float_region_indices ^ {index})
        if candidate is not None and _is_faster(candidate.session, best.session, inputs):
            best = candidate
    return best.float_names


def _is_faster(candidate: Session, baseline: Session, inputs: Sequence[Arrays]) -> bool:
    for _ in range(_COMPARISON_COUNT):
        candidate_ms, baseline_ms = measure_latencies([candidate, baseline], inputs, _COMPARISON_SECONDS)
        if baseline_ms - candidate_ms < max(_MIN_SAVED_FRACTION * baseline_ms, _MIN_SAVED_MS):
            return False
    return True


def _split_into_regions(model: Model) -> list[list[fx.Node]]:
    """Return sequences of consecutive nodes whose integer layers have about equal costs."""
    shapes = trace_shapes(model, batch_size=1)
    costs = {}
    for node in model.graph.nodes:
        if node.meta.get("integer"):
            filter_size = shapes[get_arguments(node)["weight"]][1:].numel()
            costs[node] = shapes[node].numel() * (filter_size + _OUTPUT_ELEMENT_COST)

    region_cost = sum(costs.values()) / _REGION_COUNT
    cumulative_cost = 0
    regions: list[list[fx.Node]] = [[]]
    for node in model.graph.nodes:
        if node in costs and cumulative_cost >= region_cost * len(regions):
            regions.append([])
        regions[-1].append(node)
        cumulative_cost += costs.get(node, 0)
    return regions


def _get_float_names(model: Model, float_nodes: set[fx.Node]) -> set[str]:
    """Return the names of the layers in `float_nodes`, and of the quantizers whose neighbours are all in it."""
    names = {node.name for node in float_nodes if "integer" in node.meta}
    for node in model.graph.nodes:
        if node.target in ACTIVATION_QUANTIZERS:
            source = node.all_input_nodes[0]
            has_float_input = source in float_nodes or source.op == "placeholder"
            if has_float_input and float_nodes.issuperset(node.users):
                names.add(node.name)
    return names
