"""Writes a float model as a checkpoint that ultralytics loads without qpipe."""

from pathlib import Path

import torch

from qpipe._utils.errors import QpipeError
from qpipe.ir.model import Model
from qpipe.sources.source import ModuleRestorer
from qpipe.sources.ultralytics import UltralyticsSource
from qpipe.sources.ultralytics.adapter import NetworkAdapter, adapt_network, remove_adapter
from qpipe.sources.ultralytics.checkpoint import import_ultralytics, read_checkpoint

# The other entries, such as the optimizer's state and the scores, describe the weights that were replaced.
_KEPT_ENTRIES = ("date", "license", "docs")


def write_checkpoint(source: UltralyticsSource, model: Model, path: Path, restore_module: ModuleRestorer) -> None:
    """Write the checkpoint of `source` to `path`, with the widths, weights, classes and size of `model`."""
    checkpoint = read_checkpoint(source.weights, source.trusted)
    adapter = restore_module(model, adapt_network(checkpoint, source.end2end, pin_attention=True))
    assert isinstance(adapter, NetworkAdapter)
    network = remove_adapter(adapter)
    for name, module in network.named_modules():
        if type(module).__module__.partition(".")[0] == "qpipe":
            raise QpipeError(f"The layer '{name}' is a {type(module).__name__}, which only loads with qpipe.")

    assert model.signature.preprocessing is not None
    train_arguments = {**checkpoint.train_arguments, "task": checkpoint.task}
    train_arguments["imgsz"] = max(model.signature.preprocessing.size)
    network.args = train_arguments
    network.names = dict(enumerate(model.signature.classes or ()))
    network.criterion = None
    vars(network).pop("pt_path", None)
    entries = {key: checkpoint.entries[key] for key in _KEPT_ENTRIES if key in checkpoint.entries}
    entries.update(version=import_ultralytics().__version__, epoch=-1, model=network, train_args=train_arguments)
    torch.save(entries, path)
    read_checkpoint(path, source.trusted)  # raises if the restricted unpickler would refuse it
