"""`restore_module`: carry a graph model's widths and weights back into a copy of the module it was captured from."""

import warnings

import torch
from torch import nn

from qpipe._utils.errors import QpipeError
from qpipe.ir.equivalence import assert_equivalent, create_output_measure
from qpipe.ir.model import Model, require_float, require_model, unwrap_parallel_module
from qpipe.pruning.replay.attributes import solve_attributes
from qpipe.pruning.replay.calls import (
    copy_in_eval_mode,
    find_training_error,
    is_equivalent,
    run_model,
    run_module,
    trace_module_shapes,
)
from qpipe.pruning.replay.edits import replay_edits
from qpipe.pruning.replay.errors import ForwardMismatchError, explain_mismatch
from qpipe.pruning.replay.tensors import list_unused_parameters, load_tensors
from qpipe.pruning.replay.widening import WRAPPER_PREFIX, capture_widened_model
from qpipe.pruning.replay.widths import update_layer_widths, update_width_attributes
from qpipe.pruning.speedup import speedup


def restore_module(model: nn.Module, module: nn.Module) -> nn.Module:
    """Return a copy of your own module that has the widths and weights of a pruned, rewritten or trained model.

    The copy has the class of `module` and ordinary PyTorch layers, so hooks, pickling and your own training code work
    on it. Its outputs are verified against those of `model`. Where `forward` splits channels into equal parts that
    pruning left unequal, the copy keeps a few more channels than `model`, which have no effect until it is trained.

    Args:
        model: A float model that descends from `capture(module, ...)`. Channels that are only masked are removed.
        module: The module that was captured. It is not modified. A DataParallel or DistributedDataParallel wrapper is
            dropped.

    Returns:
        The copy, on the device and in the mode of `module`.

    Raises:
        QpipeError: If a `forward` hard-codes a width that was pruned, or cannot express another edit. The message
            names the module and the setting that avoids the edit.
    """
    source = unwrap_parallel_module(module)
    if not isinstance(source, nn.Module) or isinstance(source, Model):
        raise QpipeError(
            f"qpipe.restore_module takes the model and then the module that was captured, not {type(source).__name__}."
        )
    # New layers and train mode draw random numbers, which must not change the caller's sequence.
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        graph_model = _prepare_model(model, source)
        wide_module = copy_in_eval_mode(source)
        replay_edits(graph_model, wide_module)
        try:
            restored = _restore_widths(graph_model, wide_module)
        except ForwardMismatchError as mismatch:
            raise QpipeError(explain_mismatch(mismatch, graph_model, source)) from mismatch.error
        assert_equivalent(
            lambda inputs: run_model(graph_model, inputs),
            lambda inputs: run_module(restored, graph_model.signature, inputs),
            [graph_model.create_sample_inputs()],
            failure=f"The restored {type(source).__name__} does not compute what the model does",
            measure=create_output_measure(graph_model.signature),
        )

    training_by_name = {name: submodule.training for name, submodule in source.named_modules(remove_duplicate=False)}
    for name, submodule in restored.named_modules():
        submodule.training = training_by_name.get(name, source.training)
    return restored


def _prepare_model(model: nn.Module, source: nn.Module) -> Model:
    """Return an eval-mode copy of `model` without masked channels, on the device of `source`."""
    if require_model(model, "restore_module").history.target:
        raise QpipeError(
            "qpipe.restore_module takes a float model, and this one is quantized. Pass the model that `quantize` read."
        )
    float_model = require_float(model, "restore_module")
    graph_model = speedup(float_model) if float_model.history.masks else float_model.copy()
    return graph_model.to(next((parameter.device for parameter in source.parameters()), graph_model.device))


def _restore_widths(model: Model, wide_module: nn.Module) -> nn.Module:
    """Return a narrowed copy of `wide_module` that is equivalent to `model`, and that runs in train mode too."""
    try:
        restored = _narrow_module(model, wide_module)
        _check_training(model, wide_module, restored)
    except ForwardMismatchError:
        # The module may constrain widths in ways that the graph does not. Finding out takes a second capture.
        widened_module = _narrow_within_constraints(model, wide_module)
        if widened_module is None:
            raise
        restored = widened_module
        _check_training(model, wide_module, restored)
    return restored


def _narrow_within_constraints(model: Model, wide_module: nn.Module) -> nn.Module | None:
    """Like `_narrow_module`, but keep the channels that `forward` needs. Return None if that does not help."""
    widened = capture_widened_model(model, wide_module)
    if widened is None:
        return None
    widened_model, wrapper = widened
    try:
        restored = _narrow_module(widened_model, wrapper).get_submodule(WRAPPER_PREFIX)
    except ForwardMismatchError as mismatch:
        _, _, module_name = mismatch.module_name.partition(".")
        raise ForwardMismatchError(module_name, mismatch.error) from mismatch.error
    return restored if is_equivalent(model, restored, model.create_sample_inputs(1)) else None


@torch.no_grad()
def _narrow_module(model: Model, wide_module: nn.Module) -> nn.Module:
    """Return a copy of `wide_module` with the tensors of `model`, and with attributes that agree with them."""
    narrow_module = copy_in_eval_mode(wide_module)
    load_tensors(model, narrow_module)
    update_layer_widths(model, narrow_module)
    inputs = model.create_sample_inputs(1)
    try:
        wide_shapes = trace_module_shapes(copy_in_eval_mode(wide_module), model.signature, inputs)
    except ForwardMismatchError as mismatch:
        if model.history.removed_blocks or model.history.merged_stem:
            raise
        shapes = [list(tensor.shape) for tensor in inputs]
        raise QpipeError(
            f"The {type(wide_module).__name__} does not run on the model's inputs, of shape {shapes} "
            f"({mismatch.error}). Pass the module that the model was captured from."
        ) from mismatch.error
    with warnings.catch_warnings(action="ignore"):  # layers warn about attributes that are not updated yet
        solve_attributes(model, narrow_module, wide_module, wide_shapes, inputs)
        update_width_attributes(model, narrow_module, wide_module, wide_shapes, inputs)
    return narrow_module


def _check_training(model: Model, wide_module: nn.Module, restored: nn.Module) -> None:
    """Raise ForwardMismatchError if `restored` fails in train mode, unless `wide_module` does too."""
    mismatch = find_training_error(restored, model)
    if mismatch is None:
        return
    if find_training_error(wide_module, model) is None:
        raise mismatch
    # Train mode needs further arguments, such as targets, so the layers that only it calls cannot be found.
    unused_names = list_unused_parameters(model, restored)
    if unused_names and model.history.kept_channels:
        warnings.warn(
            f"{len(unused_names)} parameters that eval mode does not use, such as '{unused_names[0]}', keep their "
            "widths, because the module does not run in train mode on the model's inputs alone.",
            stacklevel=4,
        )
