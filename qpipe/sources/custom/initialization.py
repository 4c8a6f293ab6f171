"""Finds which parameters the user's code initializes at random, and which it loads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from qpipe.ir.model import Model


class _ShiftedRandomStream(TorchFunctionMode):
    """Draws a number before each torch call, so that random weights differ even if the user's code sets a seed."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        torch.rand(1)
        return function(*args, **(kwargs or {}))


def find_random_parameters(module: nn.Module, build_module: Callable[[], nn.Module]) -> set[str]:
    """Return the names of the parameters of `module` that come out differently when it is built again."""
    with torch.random.fork_rng(devices=[]), _ShiftedRandomStream():
        other_module = build_module()
    other_parameters = dict(other_module.named_parameters())
    return {
        name
        for name, parameter in module.named_parameters(remove_duplicate=False)
        if name in other_parameters and not torch.equal(parameter, other_parameters[name])
    }


def record_initialization(model: Model, random_names: set[str], trained: bool | None) -> None:
    """Set whether `model` is trained, and which layers are new beside pretrained ones.

    Args:
        model: The captured model. It lacks the parameters that no output depends on, so those do not count.
        random_names: The parameters that were initialized at random.
        trained: The user's setting, which wins unless it is None.
    """
    weights = {name: parameter for name, parameter in model.named_parameters() if parameter.dim() > 1}
    random_layers = [name.rpartition(".")[0] for name in weights if name in random_names]
    # A layer that starts from a constant, as a zero-initialized residual does, is no sign of pretraining.
    has_loaded_weights = any(
        name not in random_names and weight.min() < weight.max() for name, weight in weights.items()
    )
    if trained is None:
        trained = not random_layers
    new_layers = tuple(random_layers) if has_loaded_weights and not trained else ()
    model.history = model.history.replace(trained=trained, new_layers=new_layers)
