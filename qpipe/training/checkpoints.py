"""A training run's state between two epochs, in one file: a SHA-256 digest, then safetensors."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from qpipe._utils.errors import QpipeError
from qpipe._utils.progress import console
from qpipe.ir.model import Model
from qpipe.training.process_group import ProcessGroup

CHECKPOINT_NAME = "qpipe_training.checkpoint"
_METADATA_KEY = "metadata"
_DIGEST_SIZE = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, dict[str, Tensor]]  # by component, then by name
    metadata: dict[str, Any]  # JSON data


class CheckpointStore:
    """Writes and reads the checkpoint of one run. Only rank 0 touches the file, and without `directory` none does.

    Args:
        directory: Where the file is.
        models: The models that the run starts from.
        configuration: The rest of what identifies the run. A checkpoint of any other run is not resumed.
        process_group: The ranks that resume together.
    """

    def __init__(
        self, directory: Path | None, models: Iterable[Model], configuration: Any, process_group: ProcessGroup
    ) -> None:
        self._process_group = process_group
        self._path: Path | None = None
        self._run_fingerprint = b""
        if directory is not None and process_group.rank == 0:
            directory.mkdir(parents=True, exist_ok=True)
            self._path = directory / CHECKPOINT_NAME
            self._run_fingerprint = _compute_run_fingerprint(models, configuration)

    @property
    def is_writable(self) -> bool:
        return self._path is not None

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Replace the file atomically."""
        assert self._path is not None
        flat_tensors = {
            f"{component}/{name}": tensor.detach().cpu().contiguous()
            for component, tensors in checkpoint.tensors.items()
            for name, tensor in tensors.items()
        }
        try:
            encoded_metadata = json.dumps(checkpoint.metadata).encode()
        except TypeError as error:
            raise QpipeError(f"callbacks: state_dict() must return data that JSON can hold ({error}).") from None
        flat_tensors[_METADATA_KEY] = torch.frombuffer(bytearray(encoded_metadata), dtype=torch.uint8)
        content = save(flat_tensors)
        staging_path = self._path.with_name(f".{CHECKPOINT_NAME}")
        with staging_path.open("wb") as file:
            file.write(self._compute_digest(content))
            file.write(content)
        staging_path.replace(self._path)

    def read_checkpoint(self) -> Checkpoint | None:
        """Return rank 0's checkpoint on every rank, or None if it is missing, corrupt or of another run."""
        content = self._process_group.broadcast_bytes(self._read_verified_content())
        if not content:
            return None
        flat_tensors = load(content)
        metadata = json.loads(flat_tensors.pop(_METADATA_KEY).numpy().tobytes())
        tensors: dict[str, dict[str, Tensor]] = {}
        for key, tensor in flat_tensors.items():
            component, _, name = key.partition("/")
            tensors.setdefault(component, {})[name] = tensor
        return Checkpoint(tensors, metadata)

    def delete_checkpoint(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)

    def _read_verified_content(self) -> bytes:
        if self._path is None or not self._path.exists():
            return b""
        with self._path.open("rb") as file:
            stored_digest = file.read(_DIGEST_SIZE)
            content = file.read()
        if stored_digest != self._compute_digest(content):
            console.print("  the checkpoint is corrupt, or is of another model or other settings: training starts over")
            return b""
        return content

    def _compute_digest(self, content: bytes) -> bytes:
        digest = hashlib.sha256(self._run_fingerprint)
        digest.update(content)
        return digest.digest()


def _compute_run_fingerprint(models: Iterable[Model], configuration: Any) -> bytes:
    digest = hashlib.sha256(json.dumps(configuration, default=_get_qualified_name).encode())
    for model in models:
        digest.update(model.history.model_dump_json().encode())
        for name, tensor in model.named_tensors():
            digest.update(name.encode())
            digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.digest()


def _get_qualified_name(value: Any) -> str:
    """Name a loss or callback that was passed as an object. Its `repr` holds an address, which differs by process."""
    return getattr(value, "__qualname__", type(value).__qualname__)
