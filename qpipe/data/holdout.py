"""Gives a dataset a validation split that is independent of its training split."""

import hashlib
import math
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Dataset, Sample
from qpipe.data.settings import DataSettings

_DEFAULT_VAL_FRACTION = 0.2


def hold_out_samples(
    dataset: Dataset, settings: DataSettings, duplicate_groups: Sequence[Sequence[int]] = ()
) -> Dataset:
    """Return `dataset` with `data.val_fraction` of each stratum, rounded up, moved to its validation split.

    The samples whose relative paths have the lowest hashes are moved. Adding or removing one sample therefore moves at
    most one other, and the dataset's location has no effect.

    Args:
        dataset: A dataset without a validation split.
        settings: The `data` section.
        duplicate_groups: Groups of indices into `dataset.train`. Each counts as one sample, and is moved as a whole.
    """
    fraction = settings.val_fraction or _DEFAULT_VAL_FRACTION
    samples = dataset.train
    root = settings.root_directory
    hashes = [_hash_relative_path(sample.path, root) for sample in samples]
    grouped_indices = {index for group in duplicate_groups for index in group}
    single_groups = [[index] for index in range(len(samples)) if index not in grouped_indices]

    groups_by_stratum = defaultdict(list)
    for group in (*duplicate_groups, *single_groups):
        label = samples[group[0]].label
        groups_by_stratum[label.get_stratum() if label else 0].append(group)
    val_indices: set[int] = set()
    for groups in groups_by_stratum.values():
        groups.sort(key=lambda group: hashes[group[0]])
        val_count = math.ceil(round(fraction * len(groups), 9))  # 0.2 * 15 is slightly above 3
        for group in groups[: min(val_count, len(groups) - 1)]:
            val_indices.update(group)
    train = [sample for index, sample in enumerate(samples) if index not in val_indices]
    return replace(dataset, train=train, val=[samples[index] for index in sorted(val_indices)])


def exclude_copies(dataset: Dataset, originals: dict[Sample, Sample], settings: DataSettings) -> Dataset:
    """Return `dataset` without the validation samples that are copies, since they give no evidence.

    Args:
        dataset: A dataset with a validation split.
        originals: For each validation sample that is a copy, the training or validation sample that it repeats.
        settings: The `data` section.

    Raises:
        QpipeError: If most validation samples are copies of training samples.
    """
    training_samples = set(dataset.train)
    leaked_samples = [copy for copy, original in originals.items() if original in training_samples]
    if 2 * len(leaked_samples) > len(dataset.val):
        copy = leaked_samples[0]
        example = f": '{copy.path}' repeats '{originals[copy].path}', for example" if settings.root else ""
        raise QpipeError(
            f"{len(leaked_samples):,} of the {len(dataset.val):,} validation {settings.sample_noun} of "
            f"{settings.describe_source()} are copies of training {settings.sample_noun}{example}. They cannot show "
            "that a model generalizes. Give other validation data, or set both data.train and data.val_fraction to "
            "hold out a part of the training split."
        )
    return replace(dataset, val=[sample for sample in dataset.val if sample not in originals])


def _hash_relative_path(path: Path, root: Path | None) -> bytes:
    path = Path(os.path.normpath(path))
    name = path.relative_to(root).as_posix() if root and path.is_relative_to(root) else path.name
    return hashlib.sha256(os.fsencode(unicodedata.normalize("NFC", name))).digest()
