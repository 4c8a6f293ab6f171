"""Reads a dataset in any supported format, and checks that it can be trained and scored on."""

from collections.abc import Sequence

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Dataset, Sample
from qpipe.data.holdout import hold_out_samples
from qpipe.data.inspection import Inspector
from qpipe.data.readers import coco, imagefolder, masks, pairs, voc, yolo
from qpipe.data.settings import DataSettings

_READERS = {
    "coco": coco.read_coco_dataset,
    "yolo": yolo.read_yolo_dataset,
    "voc": voc.read_voc_dataset,
    "imagefolder": imagefolder.read_class_dataset,
    "images": imagefolder.read_unlabelled_dataset,
    "masks": masks.read_mask_dataset,
    "pairs": pairs.read_pair_dataset,
}


def read_dataset(settings: DataSettings) -> Dataset:
    """Return the dataset that `settings` describes, with a validation split.

    Images are not decoded, so copies are not looked for. A run uses `qpipe.stages.data.open_data`, which does both.
    """
    return complete_dataset(read_splits(settings, Inspector()), settings)


def read_splits(settings: DataSettings, inspector: Inspector) -> Dataset:
    """Return the samples as they are stored under `settings.root`, so possibly without a validation split.

    Args:
        settings: The `data` section, with a format that is read from files.
        inspector: Reads the image files, for the formats that need their sizes or values.
    """
    root = settings.root
    assert root is not None
    if root.is_file() and settings.format != "yolo":
        raise QpipeError(f"data.root: '{root}' is a file; give the dataset's directory.")
    return _READERS[settings.format](root, settings, inspector)


def complete_dataset(
    dataset: Dataset, settings: DataSettings, duplicate_groups: Sequence[Sequence[int]] = ()
) -> Dataset:
    """Return `dataset` with a validation split, which is held out if it has none.

    Args:
        dataset: The samples as they are stored.
        settings: The `data` section.
        duplicate_groups: Groups of indices into the training samples that a holdout must not separate.
    """
    if not dataset.val:
        dataset = hold_out_samples(dataset, settings, duplicate_groups)
    require_scorable_samples(dataset.val, settings)
    return dataset


def require_scorable_samples(val_samples: Sequence[Sample], settings: DataSettings) -> None:
    """Raise a QpipeError unless a model can be scored on `val_samples`."""
    source = settings.describe_source()
    if not val_samples:
        raise QpipeError(f"{source} has too few distinct {settings.sample_noun} to hold out any for validation.")
    if all(sample.label and sample.label.is_empty() for sample in val_samples):
        raise QpipeError(f"{source} has no labels in its validation images, so nothing could be scored.")
