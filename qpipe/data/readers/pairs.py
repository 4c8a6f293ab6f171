"""Pairs of an input image and the image that a model is to make of it."""

from pathlib import Path

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Dataset, Sample
from qpipe.data.inspection import Inspector
from qpipe.data.labels import ImageLabel
from qpipe.data.readers.pairing import FilePair, PairLayout, find_file_pairs
from qpipe.data.settings import DataSettings

LAYOUT = PairLayout(
    input_names=frozenset(
        {
            *("input", "inputs", "source", "src", "a", "x", "lr", "lrbicubic", "lq", "low", "lowres", "noisy"),
            *("noise", "blur", "blurry", "blurred", "degraded", "hazy", "rain", "rainy"),
        }
    ),
    target_names=frozenset(
        {
            *("target", "targets", "output", "outputs", "b", "y", "hr", "hq", "high", "highres", "clean", "sharp"),
            *("clear", "norain", "gt", "groundtruth", "reference"),
        }
    ),
    target_noun="target image",
    example="SPLIT/input/ and SPLIT/target/, or directories named lr and hr, low and high, noisy and clean, or A and B",
)


def read_pair_dataset(root: Path, settings: DataSettings, inspector: Inspector) -> Dataset:
    """Return the image pairs under `root`. Every target must be larger than its input by the same integer factor."""
    train_pairs, val_pairs = find_file_pairs(root, settings, LAYOUT)
    pairs = train_pairs + val_pairs
    inspector.inspect_files(path for pair in pairs for path in pair)
    pairs_by_factor = {_compute_scale_factor(pair, inspector): pair for pair in pairs}
    if len(pairs_by_factor) > 1:
        examples = ", ".join(f"{factor} for '{pair.target_path}'" for factor, pair in pairs_by_factor.items())
        raise QpipeError(f"All targets must be larger than their inputs by the same factor, but it is {examples}.")
    samples = [Sample(pair.input_path, ImageLabel(pair.target_path)) for pair in pairs]
    return Dataset((), samples[: len(train_pairs)], samples[len(train_pairs) :])


def _compute_scale_factor(pair: FilePair, inspector: Inspector) -> int:
    width, height = inspector.get_size(pair.input_path)
    target_width, target_height = inspector.get_size(pair.target_path)
    factor = target_width // width
    if (target_width, target_height) != (factor * width, factor * height):
        raise QpipeError(
            f"The target '{pair.target_path}' has {target_width} x {target_height} pixels, which is not an integer "
            f"multiple of the {width} x {height} of its input '{pair.input_path}'."
        )
    return factor
