"""A float model with its calibration statistics, from which quantized models are built without the data."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, fx

from qpipe._utils.errors import QpipeError
from qpipe.ir.equivalence import assert_equivalent, create_output_measure
from qpipe.ir.layers import is_stored_layer, to_channels_last
from qpipe.ir.model import Model
from qpipe.ir.names import select_nodes
from qpipe.ir.operators import LAYERS, get_module_name
from qpipe.ir.shapes import trace_shapes
from qpipe.passes.graph_pass import verify_each_pass
from qpipe.quantization.calibration import ActivationStatistics, choose_ranges, raise_non_finite_activation
from qpipe.quantization.calibration_loader import CalibrationLoader
from qpipe.quantization.correction import correct_layers
from qpipe.quantization.equalization import equalize_channels
from qpipe.quantization.insertion import insert_quantizers
from qpipe.quantization.placement import Placement, place_quantizers
from qpipe.quantization.preparation import prepare_model
from qpipe.quantization.settings import Precision, QuantizeSettings
from qpipe.targets.target import Target


class CalibratedModel:
    """Prepares and calibrates a model once. Every model that `build_model` returns has its node names.

    Attributes:
        float_model: The prepared model, which is proven equivalent to the source.
    """

    def __init__(self, source: Model, loader: CalibrationLoader, settings: QuantizeSettings, target: Target) -> None:
        """Read all of `loader`. `source` must be in eval mode, and is left unchanged."""
        self._loader = loader
        self._settings = settings
        self._target = target
        self.float_model = self._create_float_model(source)
        assert_equivalent(
            lambda inputs: source.run(inputs, _check_layer_output),
            self.float_model.run,
            loader.held_chunks[:1],
            failure="Preparation for quantization changed the model's outputs",
            measure=create_output_measure(source.signature),
            diagnose=lambda inputs: self._find_faulty_pass(source, inputs),
        )

        nodes = self._place_quantizers(self.float_model).points
        self._statistics = ActivationStatistics(self.float_model)
        # Corrections compare moments on the same samples before and after quantization.
        self._statistics.observe_batches(loader.joinable, nodes, record_moments=settings.correction != "none")
        self._statistics.observe_batches(loader.iterate_remaining(), nodes)

    def build_model(self, float_layer_names: Collection[str] = (), apply_corrections: bool = True) -> Model:
        """Return a new quantized model, in which the modules `float_layer_names` stay in float."""
        model = self.float_model.copy()
        names = set(float_layer_names)
        float_layers = [layer for layer in _list_layers(model) if get_module_name(layer) in names]
        placement = self._place_quantizers(model, float_layers)
        precisions = resolve_precisions(model, self._settings, self._target)

        # A float layer moves quantizers to other values, which only the held samples can still show.
        histograms = self._statistics.histograms
        unobserved_nodes = [node for node in placement.points if node.name not in histograms]
        if unobserved_nodes:
            self._statistics.observe_batches(self._loader.held_chunks, unobserved_nodes)

        ranges = choose_ranges(placement, histograms, precisions, self._settings, self._target)
        insert_quantizers(model, placement, ranges, precisions, self._target)
        for layer in float_layers:
            layer.meta["float_because"] = "quantizing it costs too much accuracy"
        model.remove_dead_code()
        if apply_corrections:
            correct_layers(model, self._loader.concatenate_chunks(), self._statistics.moments, self._settings)

        # Folding has renamed the masked tensors, so their zeros are kept as a sparsity pattern instead.
        is_sparse = model.history.sparse or bool(model.history.masks)
        model.history = model.history.replace(target=self._target.name, masks={}, sparse=is_sparse)
        return model

    def _create_float_model(self, source: Model) -> Model:
        model = source.copy()
        prepare_model(model, self._target)
        to_channels_last(model)
        resolve_precisions(model, self._settings, self._target)  # refuses a bad setting before the data is read
        placement = self._place_quantizers(model)
        if not placement.integer_layers and not placement.float_layers:
            raise QpipeError("There is no convolution or linear layer left to quantize.")
        if self._settings.equalize and self._settings.per_channel:
            may_insert_gain = not self._target.quantized_outputs
            equalize_channels(model, set(placement.integer_layers), self._loader.held_chunks, may_insert_gain)
        return model

    def _find_faulty_pass(self, source: Model, inputs: Sequence[Tensor]) -> str:
        try:
            with verify_each_pass(inputs):
                self._create_float_model(source)
        except QpipeError as error:
            return str(error)
        return "No single pass exceeds the limit: the model amplifies float32 rounding errors."

    def _place_quantizers(self, model: Model, float_layers: Collection[fx.Node] = ()) -> Placement:
        excluded_layers = select_nodes(_list_layers(model), self._settings.exclude, "exclude")
        excluded_layers.update(float_layers)
        float_shapes = trace_shapes(model, batch_size=1, floats_only=True)
        return place_quantizers(model, self._target, float_shapes, excluded_layers)


def resolve_precisions(model: Model, settings: QuantizeSettings, target: Target) -> dict[fx.Node, Precision]:
    """Return each layer's precision, with `settings.layers` applied. One that `target` lacks is an error."""
    precisions: dict[fx.Node, Precision] = dict.fromkeys(_list_layers(model), settings)
    for pattern, override in settings.layers.items():
        changes = override.model_dump(exclude_unset=True)
        for layer in select_nodes(precisions, [pattern], "layers"):
            precisions[layer] = precisions[layer].model_copy(update=changes)
    for precision in precisions.values():
        if not {precision.weight_bits, precision.activation_bits} <= target.bits:
            raise QpipeError(f"weight_bits and activation_bits must be in {sorted(target.bits)} for {target.name}.")
    return precisions


def _list_layers(model: Model) -> list[fx.Node]:
    return [node for node in model.graph.nodes if is_stored_layer(node)]


def _check_layer_output(node: fx.Node, value: Any) -> None:
    if node.target in LAYERS and not value.isfinite().all():
        raise_non_finite_activation(node)
