"""Reads weights as people save them, without unpickling unless they are trusted."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from qpipe._utils.errors import QpipeError

_WRAPPER_KEYS = ("ema", "ema_net", "state_dict", "model_state_dict", "model", "net")


def read_torch_file(path: Path, trusted: bool, advice: str = "") -> Any:
    """Return the tensors and plain containers in `path`, or any Python object if it is `trusted`."""
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=not trusted)
    except pickle.UnpicklingError:
        raise QpipeError(f"'{path}' is damaged or holds more than tensors, so it could run code.{advice}") from None
    except Exception as error:
        raise QpipeError(f"Cannot read '{path}' ({type(error).__name__}: {error}).") from error


def read_checkpoint(path: Path, trusted: bool) -> nn.Module | Mapping[str, Tensor]:
    """Return the module or state dict in a checkpoint, which a training script may have wrapped with other state."""
    content = read_torch_file(path, trusted, " Set model.trusted=true if you trust it.")
    while isinstance(content, Mapping):
        key = next((key for key in _WRAPPER_KEYS if isinstance(content.get(key), Mapping | nn.Module)), None)
        if key is None:
            return content
        content = content[key]
    if not isinstance(content, nn.Module):
        raise QpipeError(f"model.weights: '{path}' holds neither a state dict nor a module.")
    return content.float()


def load_weights(module: nn.Module, checkpoint: nn.Module | Mapping[str, Tensor]) -> None:
    """Load `checkpoint` into `module`, without the prefixes of wrappers. Raises QpipeError if it does not fit."""
    state = dict(checkpoint.state_dict() if isinstance(checkpoint, nn.Module) else checkpoint)
    expected_names = module.state_dict().keys()
    while expected_names.isdisjoint(state) and (prefix := _find_shared_prefix(state)):
        state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise QpipeError(f"model.weights does not fit the model: {' '.join(str(error).split())[:600]}") from None


def _find_shared_prefix(state: Mapping[str, Tensor]) -> str | None:
    """Return the name of a wrapper, such as DataParallel's `module.`, if every key starts with it."""
    prefix = str(next(iter(state), "")).partition(".")[0] + "."
    return prefix if state and all(str(name).startswith(prefix) for name in state) else None
