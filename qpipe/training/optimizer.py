"""Optimizers by parameter group, with warm-up and cosine decay, adapted to folded weights and learnable ranges."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qpipe._utils.errors import QpipeError, format_suggestion
from qpipe.ir.model import Model
from qpipe.ir.names import matches_pattern
from qpipe.ir.operators import get_first_input
from qpipe.ir.quantizers import compute_activation_grid, round_weight
from qpipe.training.muon import Muon, is_suited_to_muon
from qpipe.training.schedule import Schedule, convert_hyperparameters
from qpipe.training.settings import OptimizerName, ParameterGroup, TrainSettings

_FINAL_LR_FACTOR = 0.01  # where the cosine ends; at 0 the last steps would change nothing
_RANGE_LR = 5e-4  # ranges are learned as logarithms, so this is a relative change whatever the model
_PRETRAINED_LR_FACTOR = 0.1  # beside new layers, whose first gradients would destroy the features at the full rate
_TYPICAL_WEIGHT_RMS = 0.05  # a folded filter of this size takes the optimizer's whole step
_ADAM_BETA2 = 0.999


class _Hyperparameters(NamedTuple):
    optimizer: OptimizerName
    lr: float
    weight_decay: float
    momentum: float


class GroupedOptimizer:
    """One torch optimizer for each set of parameters that share their hyperparameters.

    Parameters whose group has `lr=0` are frozen in `model`.

    Attributes:
        range_parameters: The learnable activation ranges of a quantized model.
    """

    def __init__(self, model: Model, schedule: Schedule, settings: TrainSettings, step_count: int) -> None:
        self._schedule = schedule
        self._settings = settings
        self._step_count = step_count
        self._names: dict[Tensor, str] = {
            parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        self.range_parameters = _find_first_operands(model, compute_activation_grid)

        parameter_sets = self._partition_parameters(model)
        if not parameter_sets:
            raise QpipeError("There is nothing to train: every parameter is frozen, or in a group with lr=0.")
        self._optimizers = [_create_optimizer(parameters, key) for key, parameters in parameter_sets.items()]
        self._peak_learning_rates = [key.lr for key in parameter_sets]

        # Folding BatchNorm leaves filters of very different sizes, and adaptive optimizers move all alike. So each
        # step of a quantized weight is rescaled, by interpolating back towards the weight before the step.
        adaptive_parameters: set[Tensor] = set()
        for key, parameters in parameter_sets.items():
            if key.optimizer != "sgd":
                adaptive_parameters.update(parameters)
        quantized_weights = _find_first_operands(model, round_weight)
        self._folded_weights = [weight for weight in quantized_weights if weight in adaptive_parameters]
        self._revert_fractions = [1 - _compute_step_scales(weight) for weight in self._folded_weights]
        self._previous_weights = [torch.empty_like(weight) for weight in self._folded_weights]

    def get_learning_rate(self, step: int) -> float:
        """Return the rate at `step` of the parameters that no group changes."""
        return self._schedule.lr * _compute_lr_factor(step, self._step_count, self._settings.warmup)

    @torch.no_grad()
    def update_parameters(self, step: int) -> Tensor:
        """Take optimizer step number `step` unless a gradient is not finite, and return the gradients' norm."""
        gradients = [parameter.grad for parameter in self._names if parameter.grad is not None]
        gradient_norm = torch.nn.utils.get_total_norm(gradients)
        # The fused kernels divide and skip on the device, as they do for a gradient scaler.
        clip_divisor = (gradient_norm / (self._settings.clip_norm or math.inf)).clamp_min(1)
        is_non_finite = (~gradient_norm.isfinite()).float()
        lr_factor = _compute_lr_factor(step, self._step_count, self._settings.warmup)

        for previous_weight, weight in zip(self._previous_weights, self._folded_weights, strict=True):
            previous_weight.copy_(weight)
        for optimizer, peak_learning_rate in zip(self._optimizers, self._peak_learning_rates, strict=True):
            optimizer.param_groups[0]["lr"] = peak_learning_rate * lr_factor
            vars(optimizer).update(grad_scale=clip_divisor, found_inf=is_non_finite)
            optimizer.step()
            optimizer.zero_grad()
        reversions = zip(self._folded_weights, self._previous_weights, self._revert_fractions, strict=True)
        for weight, previous_weight, revert_fraction in reversions:
            weight.lerp_(previous_weight, revert_fraction)
        return gradient_norm

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{self._names[parameter]}/{field}": value
            for optimizer in self._optimizers
            for parameter, state in optimizer.state.items()
            for field, value in state.items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        owners = {
            self._names[parameter]: (optimizer, parameter)
            for optimizer in self._optimizers
            for parameter in optimizer.param_groups[0]["params"]
        }
        for key, value in state.items():
            name, _, field = key.rpartition("/")
            optimizer, parameter = owners[name]
            if field == "step":
                optimizer.state[parameter][field] = value.to(parameter.device)
            else:  # the fused kernels need the parameter's own memory layout
                optimizer.state[parameter][field] = torch.empty_like(parameter).copy_(value)

    def _partition_parameters(self, model: Model) -> dict[_Hyperparameters, list[Tensor]]:
        groups = map_parameters_to_groups(model, self._settings.groups)
        new_layer_prefixes = tuple(f"{name}." for name in model.history.new_layers)
        range_parameters = set(self.range_parameters)
        parameter_sets: dict[_Hyperparameters, list[Tensor]] = defaultdict(list)
        for parameter, name in self._names.items():
            group = groups.get(name, ParameterGroup())
            is_range = parameter in range_parameters
            optimizer_name = group.optimizer or ("adamw" if is_range else self._schedule.optimizer)
            if optimizer_name == "muon" and not is_suited_to_muon(parameter):
                optimizer_name = "adamw"
            learning_rate, weight_decay = convert_hyperparameters(self._schedule, optimizer_name)
            if is_range:
                learning_rate = _RANGE_LR
            elif new_layer_prefixes and not name.startswith(new_layer_prefixes):
                learning_rate *= _PRETRAINED_LR_FACTOR

            key = _Hyperparameters(optimizer_name, learning_rate, weight_decay, self._settings.momentum)
            key = key._replace(**group.model_dump(include={"lr", "weight_decay", "momentum"}, exclude_none=True))
            if not _is_layer_weight(name, parameter):
                key = key._replace(weight_decay=0.0)
            if key.lr:
                parameter_sets[key].append(parameter)
            else:
                parameter.requires_grad_(False)
        return parameter_sets


def map_parameters_to_groups(model: Model, groups: Mapping[str, ParameterGroup]) -> dict[str, ParameterGroup]:
    """Return the last group that matches each parameter's name. Raises QpipeError for a pattern that matches none."""
    parameter_names = [name for name, _ in model.named_parameters()]
    group_by_name: dict[str, ParameterGroup] = {}
    for group_name, group in groups.items():
        for pattern in group.layers or [group_name]:
            matched_names = [name for name in parameter_names if matches_pattern(name, pattern)]
            if not matched_names:
                module_names = {name.rpartition(".")[0] or name for name in parameter_names}
                suggestion = format_suggestion(pattern, module_names)
                raise QpipeError(f"groups.{group_name}: '{pattern}' matches no parameter. {suggestion}")
            group_by_name |= dict.fromkeys(matched_names, group)
    return group_by_name


def _is_layer_weight(name: str, parameter: Tensor) -> bool:
    """Return False for biases, norms and ranges, including a vector that is stored as [1, C, 1, 1]."""
    is_matrix = sum(size > 1 for size in parameter.shape) > 1
    return is_matrix or (parameter.dim() > 1 and name.endswith("weight"))


def _create_optimizer(parameters: list[Tensor], hyperparameters: _Hyperparameters) -> torch.optim.Optimizer:
    name, lr, weight_decay, momentum = hyperparameters
    if name == "adamw":
        return torch.optim.AdamW(parameters, lr, (momentum, _ADAM_BETA2), weight_decay=weight_decay, fused=True)
    if name == "muon":
        return Muon(parameters, lr, momentum, weight_decay)
    optimizer = torch.optim.SGD(parameters, lr, momentum, weight_decay=weight_decay, nesterov=momentum > 0, fused=True)
    if momentum:
        for parameter in parameters:  # a skipped first step would leave the buffers uninitialized
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _compute_lr_factor(step: int, step_count: int, warmup_fraction: float) -> float:
    """Return the factor of a linear warm-up followed by cosine decay (Loshchilov and Hutter, 2017)."""
    warmup_step_count = math.ceil(warmup_fraction * step_count)
    if step < warmup_step_count:
        return (step + 1) / warmup_step_count
    decay_progress = (step - warmup_step_count) / max(1, step_count - warmup_step_count)
    cosine = (1 + math.cos(math.pi * decay_progress)) / 2
    return _FINAL_LR_FACTOR + (1 - _FINAL_LR_FACTOR) * cosine


def _find_first_operands(model: Model, operator: Any) -> list[Tensor]:
    nodes = model.graph.find_nodes(op="call_function", target=operator)
    return [model.get_tensor(get_first_input(node)) for node in nodes]


@torch.no_grad()
def _compute_step_scales(weight: Tensor) -> Tensor:
    """Return a factor for each filter's step, in proportion to the filter's size."""
    filter_axes = list(range(1, weight.dim()))
    return weight.square().mean(filter_axes, keepdim=True).sqrt() / _TYPICAL_WEIGHT_RMS
