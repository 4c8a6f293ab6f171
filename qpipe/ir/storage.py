"""`save` and `load`: a directory with a versioned JSON node list and a safetensors file. Neither can run code."""

import json
import shutil
import tempfile
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from qpipe._utils.errors import QpipeError
from qpipe.ir.history import ModelHistory
from qpipe.ir.migrations import FORMAT_VERSION, migrate_document
from qpipe.ir.model import Model, require_model
from qpipe.ir.serialization import decode_graph, encode_graph
from qpipe.ir.signature import ModelSignature

_GRAPH_FILE_NAME = "graph.json"
_TENSORS_FILE_NAME = "tensors.safetensors"
_MALFORMED_FILE_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, SafetensorError)


def save(model: nn.Module, path: str | Path) -> None:
    """Write a captured model to a directory, which changes only once the new files are complete.

    Args:
        model: The model to save, on any device.
        path: The directory. A model saved there before is replaced, and any other content is an error.
    """
    model = require_model(model, "save")
    directory = Path(path).resolve()
    if not _is_replaceable(directory):
        raise QpipeError(f"'{path}' holds something other than a saved model. Choose a new or empty directory.")
    document = {
        "format_version": FORMAT_VERSION,
        "signature": model.signature.model_dump(),
        "history": model.history.model_dump(),
        "parameters": {name: parameter.requires_grad for name, parameter in model.named_parameters()},
        "nodes": encode_graph(model.graph),
    }
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in model.named_tensors()}

    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent, prefix=f".{directory.name}.") as temporary_directory:
        staging_directory = Path(temporary_directory, "new")
        staging_directory.mkdir()
        graph_file = staging_directory / _GRAPH_FILE_NAME
        tensors_file = staging_directory / _TENSORS_FILE_NAME
        graph_file.write_text(json.dumps(document), encoding="utf-8")
        save_file(tensors, tensors_file)
        shutil.copymode(graph_file, tensors_file)  # safetensors ignores the umask
        if directory.exists():
            directory.rename(Path(temporary_directory, "old"))
        staging_directory.rename(directory)


def load(path: str | Path) -> Model:
    """Read a model that `save` wrote, in this or an earlier format version.

    Args:
        path: The model's directory.

    Returns:
        The model, on the CPU and in eval mode.
    """
    directory = Path(path)
    try:
        document = json.loads((directory / _GRAPH_FILE_NAME).read_bytes())
        document = migrate_document(document, path)
        buffers = load_file(directory / _TENSORS_FILE_NAME)
        parameters = {
            name: nn.Parameter(buffers.pop(name), requires_grad)
            for name, requires_grad in document["parameters"].items()
        }
        tensors = {**parameters, **buffers}
        graph = decode_graph(document["nodes"], tensors)
        signature = ModelSignature.parse(document["signature"])
        history = ModelHistory.parse(document["history"])
        return Model(graph, tensors, signature, history)
    except _MALFORMED_FILE_ERRORS as error:
        raise QpipeError(f"'{path}' is not a readable qpipe model ({type(error).__name__}: {error}).") from error


def _is_replaceable(directory: Path) -> bool:
    if not directory.exists():
        return True
    if directory.is_file():
        return False
    return {file.name for file in directory.iterdir()} <= {_GRAPH_FILE_NAME, _TENSORS_FILE_NAME}
