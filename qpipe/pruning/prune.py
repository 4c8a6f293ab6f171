"""`prune`: choose the channels or weights to remove, and mask them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from qpipe._utils import torch_private
from qpipe._utils.errors import BudgetError, QpipeError
from qpipe.ir import structure
from qpipe.ir.model import Model, require_float
from qpipe.pruning.costs import record_layer_removal
from qpipe.pruning.folding import fold_computed_weights
from qpipe.pruning.importance import LossFunction, compute_probe_loss
from qpipe.pruning.refit import REFIT_IMAGE_COUNT, refit_weights
from qpipe.pruning.removal import mask_model, plan_latency_budget, select_prunable_layers
from qpipe.pruning.settings import MAX_SAMPLE_COUNT, PruneSettings
from qpipe.pruning.stem import find_stem, merge_stem
from qpipe.quantization.calibration_loader import CalibrationLoader
from qpipe.targets.target import DEFAULT_TARGET, get_target
from qpipe.tasks.registry import get_task, map_outputs_by_role

# Half of these images refit the candidates with and without a merged stem, and the other half compare them.
_COMPARISON_IMAGE_COUNT = 2 * REFIT_IMAGE_COUNT
# As much as any step holds in memory, about 115 MB. It bounds what is buffered from an iterator of large images.
_MAX_BUFFERED_ELEMENT_COUNT = _COMPARISON_IMAGE_COUNT * 3 * 224 * 224


def prune(
    model: nn.Module,
    ratio: float | None = None,
    *,
    target: str = DEFAULT_TARGET,
    batches: Iterable[Any] | None = None,
    loss: Callable[[Any, Any], Tensor] | None = None,
    **settings: Any,
) -> Model:
    """Mask the least important channels or weights. `speedup` then removes the masked channels.

    Args:
        model: A captured float model. It is not modified.
        ratio: The fraction to remove. It is 0.3 unless `settings` hold another budget.
        target: The runtime whose alignment applies, and on which a latency budget is measured.
        batches: Inputs for Taylor importance and for refitting. From a one-shot iterator, which may be endless, only
            the batches that hold the first 512 samples are read, or fewer if the samples are large.
        loss: Computes the loss for Taylor importance as `loss(outputs, batch)`. Without it, any change in the outputs
            counts.
        **settings: The other fields of `PruneSettings`.

    Returns:
        The masked copy. Its `report` gives the fractions that are kept, and why layers were kept whole.
    """
    parsed_settings = PruneSettings.parse({"ratio": ratio, **settings}).resolve_importance(batches is not None)
    if isinstance(batches, Tensor):
        batches = [batches]
    elif isinstance(batches, Iterator):
        batches = _buffer_batches(require_float(model, "prune"), batches)  # they are read more than once

    def iterate_losses(current_model: Model) -> Iterator[Tensor]:
        if batches is None:
            return
        for batch in batches:
            outputs = current_model.run(current_model.flatten_batch(batch))
            if loss is None:
                yield compute_probe_loss(outputs)
            else:
                yield loss(structure.unflatten_structure(current_model.signature.results, outputs), batch)

    return prune_with_settings(model, parsed_settings, target, iterate_losses, batches)


def prune_with_settings(
    source: nn.Module,
    settings: PruneSettings,
    target: str,
    losses: LossFunction,
    batches: Iterable[Any] | None = None,
    baseline: Model | None = None,
) -> Model:
    """Return a masked copy of a model, like `prune`.

    Args:
        source: A captured float model.
        settings: The parsed settings.
        target: The name of the target.
        losses: The losses for Taylor importance.
        batches: Inputs for refitting. They are iterated once.
        baseline: The model that `settings.speedup` counts from. By default `source`.
    """
    model = prepare_for_pruning(source, settings, target)
    original_model = require_float(source, "prune").copy(share_tensors=True)

    def apply_budget(candidate: Model, refit_batches: Iterable[Any] | None) -> Model:
        final_counts = None
        latency_report: dict[str, Any] = {}
        if settings.has_latency_budget:
            reference = baseline or original_model
            final_counts, latency_report = plan_latency_budget(candidate, settings, target, losses, reference)
        if settings.schedule == "one_shot":
            mask_model(candidate, settings, target, 1.0, losses, final_counts)
            if settings.refit and refit_batches is not None and not candidate.history.sparse:
                refit_weights(candidate, original_model, refit_batches)
        else:
            plan = {"target": target, "settings": settings.model_dump(), "widths": final_counts}
            candidate.history = candidate.history.replace(pending_pruning=plan)
        candidate.report.update(latency_report)
        return candidate

    if batches is None or not settings.may_merge_stem:
        return apply_budget(model, batches)
    merged_model = model.copy()
    stem = find_stem(merged_model, select_prunable_layers(merged_model, settings))
    if not stem:
        return apply_budget(model, batches)

    # Meet the budget with the stem and without it, and keep the candidate that is nearer to the original model.
    cached_inputs = CalibrationLoader(model, batches, _COMPARISON_IMAGE_COUNT).held_chunks
    cached_batches = [structure.to_keyword_arguments(model.signature, inputs) for inputs in cached_inputs]
    candidates = []
    with suppress(BudgetError):
        candidates.append(apply_budget(model, cached_batches))
        if model.report["macs_kept"] == 1:
            return model

    with record_layer_removal(merged_model):
        stem_layer_names = merge_stem(merged_model, stem, CalibrationLoader(model, cached_batches).concatenate_chunks())
    refit_weights(merged_model, original_model, cached_batches)
    try:
        candidates.append(apply_budget(merged_model, cached_batches))
    except BudgetError:
        if not candidates:
            raise
    merged_model.report["stem_merged"] = 1.0
    merged_model.report["layers_removed"] = stem_layer_names + merged_model.report.get("layers_removed", [])
    return _select_nearest_model(candidates, original_model, cached_inputs[len(cached_inputs) // 2 :])


def prepare_for_pruning(source: nn.Module, settings: PruneSettings, target: str) -> Model:
    """Return a copy of `source` whose weights are all stored. Raise QpipeError if `settings` do not fit it."""
    model = require_float(source, "prune").copy()
    if get_target(target).runtime != target and settings.has_latency_budget:
        raise QpipeError(f"latency_ms and speedup cannot be measured for target={target}. Use `macs`.")
    fold_computed_weights(model)
    select_prunable_layers(model, settings)
    return model


def _buffer_batches(model: Model, batches: Iterator[Any]) -> list[Any]:
    """Return copies of the first batches, up to the limits on samples and elements."""
    buffered_batches = []
    sample_count = 0
    element_count = 0
    for batch in batches:
        inputs = structure.flatten_batch(model.signature, batch)
        # An iterator may reuse its tensors for the next batch.
        buffered_batches.append(torch_private.tree_map_only(Tensor, Tensor.clone, batch))
        sample_count += len(inputs[0]) if model.signature.dynamic_batch and inputs[0].dim() else 1
        element_count += sum(tensor.numel() for tensor in inputs)
        if sample_count >= MAX_SAMPLE_COUNT or element_count >= _MAX_BUFFERED_ELEMENT_COUNT:
            break
    return buffered_batches


@torch.no_grad()
def _select_nearest_model(candidates: list[Model], original_model: Model, batches: Iterable[Sequence[Tensor]]) -> Model:
    """Return the candidate with the lowest distillation loss against `original_model`."""
    signature = original_model.signature
    task = get_task(signature)
    loss_by_candidate = dict.fromkeys(candidates, 0.0)
    for inputs in batches:
        teacher_outputs = map_outputs_by_role(signature, original_model.run(inputs))
        for candidate in candidates:
            student_outputs = map_outputs_by_role(signature, candidate.run(inputs))
            loss_by_candidate[candidate] += task.compute_distillation_loss(student_outputs, teacher_outputs).item()
    return min(candidates, key=loss_by_candidate.__getitem__)
