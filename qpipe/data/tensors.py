"""Batches from the user's own function. They are written to disk, so that they can be hashed, shuffled and reread."""

import hashlib
import inspect
import json
import shutil
from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from qpipe._utils.errors import QpipeError
from qpipe._utils.user_code import call_target
from qpipe.data.dataset import Dataset, Sample
from qpipe.data.settings import DataSettings
from qpipe.data.splits import resolve_splits
from qpipe.ir import structure

_SUFFIX = ".safetensors"
# An iterable without a length may be endless. Higher limits admit longer generators, and refuse endless ones later.
_MAX_UNSIZED_BATCH_COUNT = 10_000
_MAX_UNSIZED_BYTE_COUNT = 2 * 10**9
_MAX_FREE_DISK_FRACTION = 0.5


def store_batches(settings: DataSettings, directory: Path, seed: int) -> Dataset:
    """Call `data._target_`, and return its batches as samples, possibly without a validation split.

    Args:
        settings: The `data` section.
        directory: Receives one file for each batch.
        seed: Seeds torch before the call.
    """
    torch.manual_seed(seed)
    source = call_target("data", settings.target, settings.arguments)
    if not isinstance(source, Mapping):
        source = {"train": source}
    batches_by_split = {str(name): batches for name, batches in source.items() if batches is not None}
    if not batches_by_split:
        raise QpipeError(f"{settings.describe_source()} returned no batches.")
    splits = resolve_splits(batches_by_split, settings)

    samples_by_role: dict[str, list[Sample]] = {"train": [], "val": []}
    notes = []
    for role, split in splits._asdict().items():
        if split is not None:
            samples_by_role[role], is_truncated = _store_split(
                batches_by_split[split], split, directory / role, settings
            )
            if is_truncated:
                notes.append(f"'{split}' cut at data.max_batches={settings.max_batches}")
    notes += [f"'{name}' not used" for name in batches_by_split if name not in splits]
    return Dataset((), samples_by_role["train"], samples_by_role["val"], tuple(notes))


def is_stored(dataset: Dataset) -> bool:
    """Return whether the samples of `dataset` are stored batches, not images."""
    return dataset.train[0].path.suffix == _SUFFIX


def read_batch(sample: Sample) -> Any:
    """Return the batch that `sample` stores, nested as the user's function gave it."""
    with safe_open(sample.path, "pt") as file:
        tensors = [file.get_tensor(str(index)) for index in range(len(file.keys()))]
        return structure.unflatten_structure(json.loads(file.metadata()["nesting"]), tensors)


def find_repeated_batches(dataset: Dataset) -> dict[Sample, Sample]:
    """Return each validation batch whose rows mostly occur in earlier batches of either split, with one of those.

    Rows are compared, since a shuffling loader puts the same examples into different batches.
    """
    batches_by_row: dict[bytes, Sample] = {}
    for sample in dataset.train:
        batches_by_row.update(dict.fromkeys(_hash_rows(sample), sample))
    originals = {}
    for sample in dataset.val:
        row_hashes = _hash_rows(sample)
        earlier_batches = [batches_by_row[row_hash] for row_hash in row_hashes if row_hash in batches_by_row]
        if 2 * len(earlier_batches) > len(row_hashes):
            originals[sample] = earlier_batches[0]
            continue
        for row_hash in row_hashes:
            batches_by_row.setdefault(row_hash, sample)
    return originals


def get_example_arguments(dataset: Dataset, module: nn.Module) -> Any:
    """Return the first batch of `dataset` as arguments for `module`, without the labels that a loader appends."""
    batch = read_batch(dataset.train[0])
    parameters = inspect.signature(module.forward).parameters
    parameter_kinds = {parameter.kind for parameter in parameters.values()}
    if isinstance(batch, Mapping):
        accepts_any_keyword = inspect.Parameter.VAR_KEYWORD in parameter_kinds
        arguments = {name: value for name, value in batch.items() if accepts_any_keyword or name in parameters}
        return arguments or (batch,)
    if isinstance(batch, tuple | list):
        accepts_any_count = inspect.Parameter.VAR_POSITIONAL in parameter_kinds
        return tuple(batch if accepts_any_count else batch[: len(parameters)])
    return (batch,)


def _store_split(batches: Any, split: str, path_prefix: Path, settings: DataSettings) -> tuple[list[Sample], bool]:
    """Return the stored samples, and whether `data.max_batches` left batches unread."""
    source = f"The split '{split}' of {settings.describe_source()}"
    if isinstance(batches, Tensor | str | Mapping) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise QpipeError(f"{source} is a {type(batches).__name__}. It must be an iterable of batches, such as a list.")
    declared_count = 0
    if isinstance(batches, Sized):
        with suppress(TypeError):  # a DataLoader of an iterable dataset
            declared_count = len(batches)
    expected_count = min(declared_count, settings.max_batches or declared_count)
    max_byte_count = _MAX_FREE_DISK_FRACTION * shutil.disk_usage(path_prefix.parent).free

    samples: list[Sample] = []
    byte_count = 0
    for index, batch in enumerate(batches):
        if index == settings.max_batches:
            return samples, True
        is_unbounded = settings.max_batches is None and index >= declared_count
        if is_unbounded and (index >= _MAX_UNSIZED_BATCH_COUNT or byte_count > _MAX_UNSIZED_BYTE_COUNT):
            raise QpipeError(
                f"{source} has not ended after {index:,} batches ({byte_count / 1e6:,.0f} MB), and may be endless. "
                "Set data.max_batches to the number of batches to read."
            )
        path = Path(f"{path_prefix}_{index}{_SUFFIX}")
        _write_batch(batch, path)
        samples.append(Sample(path))
        byte_count += path.stat().st_size
        expected_byte_count = byte_count * max(1, expected_count / len(samples))
        if expected_byte_count > max_byte_count:
            raise QpipeError(
                f"{source} needs {expected_byte_count / 1e9:,.1f} GB or more in cache_dir, which is over half of the "
                "free disk space. Set data.max_batches to read fewer batches."
            )
    if not samples:
        raise QpipeError(f"{source} has no batches.")
    return samples, False


def _write_batch(batch: Any, path: Path) -> None:
    named_tensors: list[tuple[str, Tensor]] = []
    nesting = json.dumps(structure.describe_structure(batch, named_tensors, "batch"))
    tensors = [tensor.detach().to("cpu", copy=True).contiguous() for _, tensor in named_tensors]
    save_file({str(index): tensor for index, tensor in enumerate(tensors)}, path, {"nesting": nesting})


def _hash_rows(sample: Sample) -> list[bytes]:
    """Return a hash of each example of a batch, over the tensors that share the largest tensor's first dimension."""
    with safe_open(sample.path, "pt") as file:
        tensors = [torch.atleast_1d(file.get_tensor(str(index))) for index in range(len(file.keys()))]
    tensors = [tensor for tensor in tensors if tensor.numel()]
    if not tensors:
        return []
    row_count = len(max(tensors, key=Tensor.numel))
    hashes = [hashlib.sha256() for _ in range(row_count)]
    for tensor in tensors:
        if len(tensor) == row_count:
            rows = tensor.flatten().view(torch.uint8).reshape(row_count, -1).numpy()
            for row_hash, row in zip(hashes, rows, strict=True):
                row_hash.update(row.tobytes())
    return [row_hash.digest() for row_hash in hashes]
