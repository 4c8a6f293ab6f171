"""Finds images that are copies of one another, also after re-encoding or resizing, in O(n log n) time.

Candidates are neighbours in several sorted orders of random-hyperplane hashes of the thumbnails (Charikar 2002,
"Similarity estimation techniques from rounding algorithms"). Each candidate pair is then compared pixel by pixel.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qpipe.data.images import open_image, read_upright_size

_THUMBNAIL_SIDE = 16
_MIN_DECODED_SIDE = 128  # JPEG's reduced decoding pads to whole pixels, which would shift a smaller image
_HASH_BIT_COUNT = 64
_SORT_ORDER_COUNT = 12  # more orders miss fewer copies, and take longer
_NEIGHBOUR_COUNT = 3  # in each order
_CHUNK_SIZE = 16_384  # thumbnails that are held as floats at once
_MAX_THUMBNAIL_DISTANCE = 4.0  # RMS in grey levels; a higher value costs more pixel comparisons
_MAX_MISMATCH_COUNT = 2  # for each image; bounds the cost for a fixed camera, whose thumbnails are all alike

# A higher resolution tells apart images that differ in a smaller object, but shows more compression noise.
_MAX_COMPARISON_SIDE = 128
_MIN_REDUCTION_FACTOR = 4
# In grey levels. Higher values admit stronger compression, and also consecutive frames of a video.
_MAX_PEAK_DIFFERENCE = 20
_MAX_RMS_DIFFERENCE = 3.0
_MAX_CHROMA_RMS_DIFFERENCE = 6.0
_MAX_RELATIVE_DIFFERENCE = 0.15  # of the standard deviation: two flat or noisy images are close without being copies


def compute_thumbnail(path: Path) -> bytes:
    """Decode the whole image `path`, and return its grey thumbnail."""
    image = open_image(path, min_side=_MIN_DECODED_SIDE).convert("L")
    return image.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR).tobytes()


def group_equal_keys(keys: Sequence[Hashable]) -> list[list[int]]:
    """Return the indices of each distinct value of `keys`, in order of first occurrence."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    return list(indices_by_key.values())


def find_duplicate_groups(
    paths: Sequence[Path], digests: Sequence[str], thumbnails: Sequence[bytes]
) -> list[list[int]]:
    """Return each group of two or more indices into `paths` whose files show the same image.

    Args:
        paths: The image files.
        digests: The hash of each file's content.
        thumbnails: The result of `compute_thumbnail` for each file.
    """
    groups = {group[0]: group for group in group_equal_keys(digests)}
    distinct_indices = list(groups)
    representatives = {index: index for index in distinct_indices}
    pixels = np.frombuffer(b"".join(thumbnails[index] for index in distinct_indices), np.uint8)
    mismatch_counts = Counter[int]()
    for first_row, second_row in _find_candidate_pairs(pixels.reshape(len(groups), -1)):
        # Representatives are compared, so that the frames of a slow video do not chain into one group.
        first, second = sorted(representatives[distinct_indices[row]] for row in (first_row, second_row))
        if first == second or max(mismatch_counts[first], mismatch_counts[second]) >= _MAX_MISMATCH_COUNT:
            continue
        if not _is_same_image(paths[first], paths[second]):
            mismatch_counts.update((first, second))
            continue
        if len(groups[first]) < len(groups[second]):
            first, second = second, first
        representatives.update(dict.fromkeys(groups[second], first))
        groups[first] += groups.pop(second)
    return sorted(sorted(group) for group in groups.values() if len(group) > 1)


def _find_candidate_pairs(thumbnails: NDArray[np.uint8]) -> list[tuple[int, int]]:
    """Return pairs of row indices whose thumbnails are close, the closest first."""
    random = np.random.default_rng(0)
    mean_thumbnail = thumbnails.mean(0, dtype=np.float32)
    distances: dict[tuple[int, int], float] = {}
    for _ in range(_SORT_ORDER_COUNT):
        hyperplanes = random.standard_normal((thumbnails.shape[1], _HASH_BIT_COUNT), np.float32)
        chunks = np.split(thumbnails, range(_CHUNK_SIZE, len(thumbnails), _CHUNK_SIZE))
        hashes = np.concatenate([np.packbits((chunk - mean_thumbnail) @ hyperplanes > 0, axis=1) for chunk in chunks])
        order = np.argsort(hashes.view(">u8").ravel(), kind="stable")
        for offset in range(1, _NEIGHBOUR_COUNT + 1):
            pairs = np.sort(np.stack([order[:-offset], order[offset:]], axis=1), axis=1)
            for chunk in np.split(pairs, range(_CHUNK_SIZE, len(pairs), _CHUNK_SIZE)):
                differences = thumbnails[chunk[:, 0]].astype(np.float32) - thumbnails[chunk[:, 1]]
                rms_differences = np.sqrt(np.square(differences).mean(1))
                is_close = rms_differences <= _MAX_THUMBNAIL_DISTANCE
                distances.update(zip(map(tuple, chunk[is_close].tolist()), rms_differences[is_close], strict=True))
    return sorted(distances, key=lambda pair: (distances[pair], pair))


def _is_same_image(first_path: Path, second_path: Path) -> bool:
    min_side = min(*read_upright_size(first_path), *read_upright_size(second_path))
    side = min(max(min_side // _MIN_REDUCTION_FACTOR, _THUMBNAIL_SIDE), _MAX_COMPARISON_SIDE)
    images = [_read_reduced_image(path, side) for path in (first_path, second_path)]
    if images[0].tobytes() == images[1].tobytes():
        return True
    first, second = (np.asarray(image.convert("YCbCr"), np.float32) for image in images)
    differences = np.abs(first - second)
    luma_rms, *chroma_rms = np.sqrt(np.square(differences).mean((0, 1)))
    return bool(
        differences[..., 0].max() <= _MAX_PEAK_DIFFERENCE
        and luma_rms < min(_MAX_RMS_DIFFERENCE, _MAX_RELATIVE_DIFFERENCE * first[..., 0].std())
        and max(chroma_rms) <= _MAX_CHROMA_RMS_DIFFERENCE
    )


def _read_reduced_image(path: Path, side: int) -> Image.Image:
    image = open_image(path, min_side=2 * _MIN_REDUCTION_FACTOR * side)
    return image.resize((side, side), Image.Resampling.BILINEAR)
