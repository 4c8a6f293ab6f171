"""`quantize`: a float model becomes one that simulates the target's integer arithmetic."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from qpipe._utils.errors import QpipeError
from qpipe.ir.layers import is_stored_layer
from qpipe.ir.model import Model, require_float
from qpipe.ir.names import select_nodes
from qpipe.passes.constant_folding import fold_constants
from qpipe.quantization.calibrated_model import CalibratedModel, resolve_precisions
from qpipe.quantization.calibration_loader import CalibrationLoader
from qpipe.quantization.damage import DamageMeter
from qpipe.quantization.mixed_precision import find_fewest_float_layers
from qpipe.quantization.sensitivity import compute_sensitivities
from qpipe.quantization.settings import QuantizeSettings
from qpipe.targets.target import DEFAULT_TARGET, get_target

_DAMAGE_CHUNK_COUNT = 2  # more would measure the damage with less noise, and slow every step of a repair
# A repair aims at this fraction of `max_damage`, which trades a few more float layers for a margin on other data.
_REPAIR_FRACTION = 0.6

Score = Callable[[Model], float]


class _Limit(NamedTuple):
    """The condition under which no further layer has to stay in float."""

    measure_drop: Score
    max_drop: float


def quantize(
    model: nn.Module,
    batches: Iterable[Any],
    target: str = DEFAULT_TARGET,
    *,
    score: Score | None = None,
    **settings: Any,
) -> Model:
    """Quantize a captured model after training.

    Args:
        model: A float model, which is left unchanged.
        batches: The calibration data, read once. Each batch is a tensor, a tuple or a dict of arguments.
        target: The runtime to place the quantizers for.
        score: A function of a model, where higher is better, in which `max_drop` is measured. Without it, `max_drop`
            limits the relative error of the raw predictions.
        **settings: The fields of QuantizeSettings.

    Returns:
        A trainable model in eval mode. Its `report` holds `damage`, and `sensitivity` and `kept_in_float` if they
        were computed.
    """
    # The copy is in eval mode, so that calibration cannot update the caller's BatchNorm statistics.
    source = require_float(model, "quantize").copy(share_tensors=True)
    parsed_settings = QuantizeSettings.parse(settings)
    target_spec = get_target(target)
    # Sensitivity and QAT need autograd, which tensors from a caller's inference mode do not support.
    with torch.inference_mode(False), torch.no_grad():
        loader = CalibrationLoader(source, batches)
        calibrated = CalibratedModel(source, loader, parsed_settings, target_spec)
        meter = DamageMeter(calibrated.float_model, loader.held_chunks[:_DAMAGE_CHUNK_COUNT])
        quantized = calibrated.build_model()
        report: dict[str, Any] = {"damage": _measure_finite_damage(meter, quantized)}

        limit = _choose_limit(parsed_settings, source, score, meter, report["damage"])
        if limit or parsed_settings.sensitivity:
            uncorrected = calibrated.build_model(apply_corrections=False)
            sensitivity_meter = DamageMeter(calibrated.float_model, loader.held_chunks[:1])
            report["sensitivity"] = compute_sensitivities(uncorrected, sensitivity_meter)
        if limit:
            report["kept_in_float"] = []
            if not limit.measure_drop(quantized) <= limit.max_drop:
                ranked_layers = list(report["sensitivity"])
                quantized, float_layers = find_fewest_float_layers(ranked_layers, calibrated.build_model, *limit)
                report["kept_in_float"] = float_layers
                report["damage"] = _measure_finite_damage(meter, quantized)
    quantized.report = report
    return quantized


def check_settings(model: Model, settings: QuantizeSettings, target: str) -> None:
    """Raise QpipeError if `settings` name a layer that `model` lacks, or a precision that `target` lacks."""
    model = model.copy()
    fold_constants(model)  # a layer with computed weights becomes one that can be named
    resolve_precisions(model, settings, get_target(target))
    select_nodes(filter(is_stored_layer, model.graph.nodes), settings.exclude, "exclude")


def _choose_limit(
    settings: QuantizeSettings, source: Model, score: Score | None, meter: DamageMeter, damage: float
) -> _Limit | None:
    if settings.max_drop is not None and score is not None:
        float_score = score(source)
        if not math.isfinite(float_score):
            raise QpipeError(f"max_drop cannot be measured, since the float model's score is {float_score}.")
        return _Limit(lambda candidate: float_score - score(candidate), settings.max_drop)
    if settings.max_drop is not None:
        return _Limit(meter.measure_damage, settings.max_drop)
    if settings.max_damage is not None and damage > settings.max_damage:
        return _Limit(meter.measure_damage, _REPAIR_FRACTION * settings.max_damage)
    return None


def _measure_finite_damage(meter: DamageMeter, model: Model) -> float:
    damage = meter.measure_damage(model)
    if not math.isfinite(damage):
        raise QpipeError(
            "The model's predictions reach NaN or infinity on the calibration data, or their squares overflow float32. "
            "Check the model's weights, and that the data is scaled as in training."
        )
    return damage
