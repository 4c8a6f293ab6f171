"""Imports ultralytics without its side effects, and reads a checkpoint with it."""

import inspect
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from PIL import Image
from torch import nn

from qpipe._utils.errors import QpipeError

# ultralytics reads these when it is imported. They turn off its connectivity check, analytics and installations.
_IMPORT_ENVIRONMENT = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}


@dataclass(frozen=True)
class Checkpoint:
    """The content of a `.pt` file."""

    network: Any  # the float32 module, in eval mode
    task: str  # as ultralytics names it
    train_arguments: dict[str, Any]  # ultralytics' defaults, overridden by those that the file records
    entries: Mapping[str, Any]  # the file's own dictionary

    @property
    def head(self) -> Any:
        return self.network.model[-1]


@cache
def import_ultralytics() -> ModuleType:
    """Import ultralytics offline, and undo its changes to the environment, `Image.open` and `torch.save`."""
    environment = dict(os.environ)
    open_image = Image.open
    save_object = torch.save
    os.environ.update(_IMPORT_ENVIRONMENT)
    try:
        import_module("ultralytics.nn.tasks")
        return import_module("ultralytics")
    except ImportError as error:
        raise QpipeError(
            f"ultralytics cannot be imported ({error}). Reinstall it: pip install -U ultralytics"
        ) from error
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        Image.open = open_image
        torch.save = save_object


def read_checkpoint(path: Path, trusted: bool) -> Checkpoint:
    """Return the checkpoint at `path`. Unless it is `trusted`, it may only hold classes of ultralytics and torch."""
    ultralytics = import_ultralytics()
    entries = _unpickle_file(path, trusted)
    candidates = [entries.get("ema"), entries.get("model")] if isinstance(entries, Mapping) else []
    network: Any = next((candidate for candidate in candidates if isinstance(candidate, nn.Module)), None)
    if not isinstance(network, ultralytics.nn.tasks.BaseModel):
        raise QpipeError(f"model.weights: '{path}' holds no ultralytics model. For other modules, use model=custom.")

    train_arguments = dict(ultralytics.cfg.get_cfg())
    train_arguments.update(getattr(network, "args", None) or {})
    train_arguments.update(entries.get("train_args") or {})
    return Checkpoint(network.float().eval(), ultralytics.nn.tasks.guess_model_task(network), train_arguments, entries)


def _unpickle_file(path: Path, trusted: bool) -> Any:
    ultralytics = import_ultralytics()
    load_file = ultralytics.nn.tasks.torch_safe_load
    if "safe_only" not in inspect.signature(load_file).parameters:
        raise QpipeError(
            f"ultralytics {ultralytics.__version__} has no restricted unpickler. Upgrade it: pip install -U ultralytics"
        )
    try:
        # ultralytics would take a bare name, such as yolo11n.pt, for an asset that it may download.
        entries, _ = load_file(path.absolute(), safe_only=not trusted)
    except Exception as error:
        if not trusted and isinstance(error.__cause__ or error, pickle.UnpicklingError):
            raise QpipeError(
                f"model.weights: '{path}' holds objects other than those of ultralytics and torch, so it could run "
                "code. Set model.trusted=true if you trust it."
            ) from None
        raise QpipeError(f"model.weights: cannot read '{path}' ({type(error).__name__}: {error}).") from error
    return entries
