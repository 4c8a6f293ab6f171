"""Opens a run's dataset, and hashes its content for the cache."""

import inspect
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qpipe._utils.cpus import use_workers
from qpipe._utils.errors import QpipeError
from qpipe.data import demo
from qpipe.data.dataset import Dataset, Sample
from qpipe.data.duplicates import group_equal_keys
from qpipe.data.holdout import exclude_copies
from qpipe.data.inspection import Inspector
from qpipe.data.reading import complete_dataset, read_splits, require_scorable_samples
from qpipe.data.settings import DataSettings
from qpipe.pipeline.cache import open_entry
from qpipe.pipeline.fingerprints import compute_digest, get_cached_file_digests
from qpipe.pipeline.result import Result
from qpipe.tasks.registry import get_task_class


@dataclass(frozen=True)
class OpenedData:
    """A dataset that is ready for a run."""

    dataset: Dataset
    digest: str  # of the files' content, the labels and the splits
    counts: dict[str, Any]  # for the run's summary
    description: str  # the same for the console

    @property
    def inspection(self) -> Mapping[str, Any]:
        """What decoding the images showed, as plain JSON data. A stage has it as `context.dataset.inspection`."""
        return self.dataset.inspection


@contextmanager
def open_data(
    settings: DataSettings, task: str | None, cache: Path, seed: int, inspection: Mapping[str, Any] | None = None
) -> Iterator[OpenedData]:
    """Read and check a dataset, and exclude the validation samples that are copies.

    Args:
        settings: The `data` section.
        task: The task's name, which chooses the kind of demo data.
        cache: The cache directory.
        seed: Seeds torch before custom batches are drawn.
        inspection: `OpenedData.inspection` (or `context.dataset.inspection`) of another process that opened the same
            data, such as the first torchrun rank. With it no image is decoded, and the samples and the digest equal
            that process's. Files are still hashed, so different data gives a different digest or a QpipeError.
    """
    cache.mkdir(parents=True, exist_ok=True)
    memo_path = cache / "digests" / compute_digest([str(settings.root), settings.format, task])
    with ExitStack() as stack:
        stack.enter_context(use_workers(settings.workers))
        if settings.format == "custom":
            # An unfinished cache entry, so that trimming removes what a killed run leaves.
            batch_directory = stack.enter_context(open_entry(cache, uuid.uuid4().hex)).create_output_directory()
            dataset, originals, file_digests = _open_batches(settings, batch_directory, memo_path, seed)
        else:
            file_settings = _write_demo_dataset(task, cache) if settings.format == "demo" else settings
            dataset, originals, file_digests = _open_images(file_settings, memo_path, inspection)
        dataset = exclude_copies(dataset, originals, settings)
        require_scorable_samples(dataset.val, settings)
        facts, description = _summarize_dataset(dataset, len(originals), settings)
        yield OpenedData(dataset, _compute_dataset_digest(dataset, file_digests, settings), facts, description)


def _open_batches(
    settings: DataSettings, directory: Path, memo_path: Path, seed: int
) -> tuple[Dataset, dict[Sample, Sample], dict[Path, str]]:
    """Return custom data, the original of each validation batch that is a copy, and each file's digest."""
    from qpipe.data.tensors import find_repeated_batches, store_batches

    dataset = store_batches(settings, directory, seed)
    file_digests = _compute_file_digests(dataset, memo_path)
    duplicate_groups = group_equal_keys([file_digests[sample.path] for sample in dataset.train])
    dataset = complete_dataset(dataset, settings, duplicate_groups)
    return dataset, find_repeated_batches(dataset), file_digests


def _open_images(
    settings: DataSettings, memo_path: Path, inspection: Mapping[str, Any] | None
) -> tuple[Dataset, dict[Sample, Sample], dict[Path, str]]:
    """Return a dataset of images, the original of each validation image that is a copy, and each file's digest."""
    inspector = Inspector(memo_path.with_suffix(".images")) if inspection is None else Inspector(findings=inspection)
    dataset = read_splits(settings, inspector)
    samples = [*dataset.train, *dataset.val]
    if inspection is None:
        inspector.inspect_files(dataset.list_files())
    elif inspection["sample_count"] != len(samples):
        raise QpipeError(
            f"The data differs from the first rank's: {settings.describe_source()} has {len(samples):,} images, not "
            f"{inspection['sample_count']:,}. Every machine needs the same files."
        )
    file_digests = _compute_file_digests(dataset, memo_path)
    paths = [sample.path for sample in samples]
    duplicate_groups = inspector.find_duplicate_groups(paths, [file_digests[path] for path in paths])
    inspector.save_cache()

    dataset = complete_dataset(dataset, settings, duplicate_groups)
    dataset = replace(dataset, inspection={**inspector.findings, "sample_count": len(samples)})
    # Training samples come first in a group that has any, since a holdout does not divide a group.
    val_samples = set(dataset.val)
    originals = {
        samples[index]: samples[group[0]]
        for group in duplicate_groups
        for index in group[1:]
        if samples[index] in val_samples
    }
    return dataset, originals, file_digests


def _compute_file_digests(dataset: Dataset, memo_path: Path) -> dict[Path, str]:
    paths = dataset.list_files()
    return dict(zip(paths, get_cached_file_digests(paths, memo_path, lambda _: None), strict=True))


def _compute_dataset_digest(dataset: Dataset, file_digests: Mapping[Path, str], settings: DataSettings) -> str:
    label_type_name = dataset.label_type and dataset.label_type.__name__
    contents = [file_digests[path] for path in dataset.list_files()]
    fingerprints = [label.get_fingerprint() for label in _list_labels(dataset)]
    return compute_digest(
        [label_type_name, dataset.classes, len(dataset.train), contents, fingerprints, settings.image_size]
    )


def _summarize_dataset(dataset: Dataset, copy_count: int, settings: DataSettings) -> tuple[dict[str, Any], str]:
    """Return the dataset's counts for the run's summary, and the same as a line for the console."""
    counts: dict[str, Any] = {
        "demo": settings.format == "demo",
        "train": len(dataset.train),
        "val": len(dataset.val),
        "excluded_copies": copy_count,
    }
    phrases = [f"{len(dataset.train)} training and {len(dataset.val)} validation {settings.sample_noun}"]
    if dataset.classes:
        phrases.append(f"{len(dataset.classes)} classes")
    if dataset.label_type:
        label_counts, label_phrase = dataset.label_type.summarize_labels(_list_labels(dataset))
        counts |= label_counts
        phrases.append(label_phrase)
    if copy_count:
        phrases.append(f"{copy_count} copies left out of validation")
    if settings.max_batches:
        counts["max_batches"] = settings.max_batches
    return counts, f"{settings.format} data: {', '.join(filter(None, [*phrases, *dataset.notes]))}"


def _list_labels(dataset: Dataset) -> Sequence[Any]:
    return [sample.label for sample in (*dataset.train, *dataset.val) if sample.label]


def _write_demo_dataset(task_name: str | None, cache: Path) -> DataSettings:
    task = get_task_class(task_name)
    key = compute_digest([task_name, Path(demo.__file__), Path(inspect.getfile(task))])
    with open_entry(cache, f"demo-{key}") as entry:
        if stored := entry.read():
            result = stored[0]
        else:
            directory = entry.create_output_directory() / "demo"
            data_format = task.write_demo_dataset(directory)
            result = entry.publish("demo", Result(files={data_format: directory}), [])
    ((data_format, root),) = result.files.items()
    return DataSettings.parse({"format": data_format, "root": root})
