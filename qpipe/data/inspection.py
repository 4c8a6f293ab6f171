"""Decodes each file of a dataset once, to find corrupt files, copies and the values of masks."""

import base64
import hashlib
import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qpipe._utils.cpus import get_cpu_count
from qpipe._utils.errors import QpipeError
from qpipe.data import duplicates, images

_FILES_PER_TASK = 16  # one future for each file would take gigabytes for a million images


class _FileRecord(NamedTuple):
    width: int
    height: int
    thumbnail: str = ""  # base64; only for a decoded image
    histogram: Sequence[Sequence[int]] = ()  # only for a decoded mask: value, pixel count, palette colour or -1


class MaskValue(NamedTuple):
    """A value that occurs in a dataset's masks."""

    pixel_count: int
    first_mask_index: int


class Inspector:
    """Answers the questions about a dataset that need its pixels.

    Args:
        cache_path: The file that keeps the results between runs. Without it, images are not decoded: only their
            headers are read.
        findings: The `findings` of another inspector for the same dataset. With them, masks are not decoded either.

    Attributes:
        findings: The answers so far, as plain JSON data.
    """

    def __init__(self, cache_path: Path | None = None, findings: Mapping[str, Any] | None = None) -> None:
        self.findings = dict(findings or {})
        self._cache_path = cache_path
        self._decodes_masks = findings is None
        self._records: dict[Path, _FileRecord] = {}
        self._cached_entries = _read_cache(cache_path) if cache_path else {}
        self._used_entries: dict[str, Any] = {}

    def inspect_files(self, image_paths: Iterable[Path], mask_paths: Iterable[Path] = ()) -> None:
        """Read each of `image_paths` and `mask_paths`, and raise one QpipeError that names all that are unreadable."""
        is_mask_by_path = dict.fromkeys(image_paths, False) | dict.fromkeys(mask_paths, True)
        new_paths = [path for path in is_mask_by_path if path not in self._records]

        def inspect_batch(paths: Sequence[Path]) -> list[str]:
            errors = []
            for path in paths:
                try:
                    self._records[path] = self._get_record(path, is_mask_by_path[path])
                except QpipeError as error:
                    errors.append(str(error))
                except OSError as error:
                    errors.append(f"Cannot read the image '{path}': {error.strerror}")
            return errors

        with ThreadPoolExecutor(get_cpu_count()) as pool:
            error_batches = pool.map(inspect_batch, batched(new_paths, _FILES_PER_TASK, strict=False))
            errors = [error for batch in error_batches for error in batch]
        if errors:
            self.save_cache()
            raise QpipeError("\n  ".join([f"Repair or remove {len(errors):,} unreadable image file(s):", *errors]))

    def get_size(self, path: Path) -> tuple[int, int]:
        """Return the upright width and height of `path`, which `inspect_files` has read."""
        record = self._records[path]
        return record.width, record.height

    def count_mask_values(self, mask_paths: Sequence[Path]) -> dict[int, MaskValue]:
        """Return each value that occurs in `mask_paths`, which `inspect_files` has read, in ascending order."""
        if "mask_values" not in self.findings:
            self.findings["mask_values"] = self._merge_histograms(mask_paths)
        return {value: MaskValue(*statistics) for value, *statistics in self.findings["mask_values"]}

    def find_duplicate_groups(self, paths: Sequence[Path], digests: Sequence[str]) -> list[list[int]]:
        """Return the groups of indices into `paths` that show one image. `digests` holds each file's content hash."""
        if "duplicate_groups" not in self.findings:
            key = hashlib.sha256("".join(digests).encode()).hexdigest()
            groups = self._cached_entries.get(key)
            if groups is None:
                thumbnails = [base64.b64decode(self._records[path].thumbnail) for path in paths]
                groups = duplicates.find_duplicate_groups(paths, digests, thumbnails)
            self._used_entries[key] = groups
            self.findings["duplicate_groups"] = groups
        return list(self.findings["duplicate_groups"])

    def save_cache(self) -> None:
        """Replace the cache file with the results that this inspector used, if they differ."""
        if self._cache_path is None or self._used_entries.keys() == self._cached_entries.keys():
            return
        self._cache_path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=self._cache_path.parent, delete=False) as file:
            json.dump({"code": _compute_code_digest(), "entries": self._used_entries}, file)
        Path(file.name).replace(self._cache_path)

    def _get_record(self, path: Path, is_mask: bool) -> _FileRecord:
        if self._cache_path is None:
            return (
                _decode_mask(path) if is_mask and self._decodes_masks else _FileRecord(*images.read_upright_size(path))
            )
        status = path.stat()
        key = f"{is_mask} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {path}"
        if key in self._cached_entries:
            record = _FileRecord(*self._cached_entries[key])
        else:
            record = _decode_mask(path) if is_mask else _decode_image(path)
        self._used_entries[key] = record
        return record

    def _merge_histograms(self, mask_paths: Sequence[Path]) -> list[list[int]]:
        pixel_counts = Counter[int]()
        first_mask_indices: dict[int, int] = {}
        first_colours: dict[int, tuple[int, Path]] = {}
        for mask_index, path in enumerate(mask_paths):
            for value, pixel_count, colour in self._records[path].histogram:
                pixel_counts[value] += pixel_count
                first_mask_indices.setdefault(value, mask_index)
                if colour < 0:
                    continue
                first_colour, first_path = first_colours.setdefault(value, (colour, path))
                if colour != first_colour:
                    raise QpipeError(
                        f"The palette index {value} is #{first_colour:06x} in '{first_path}' and #{colour:06x} in "
                        f"'{path}', so it may not be one class. Save all masks with one palette."
                    )
        return [[value, pixel_counts[value], first_mask_indices[value]] for value in sorted(pixel_counts)]


def _decode_image(path: Path) -> _FileRecord:
    thumbnail = base64.b64encode(duplicates.compute_thumbnail(path)).decode()
    return _FileRecord(*images.read_upright_size(path), thumbnail=thumbnail)


def _decode_mask(path: Path) -> _FileRecord:
    values = images.read_mask_values(path)
    pixel_counts = np.bincount(values.ravel())
    colours = dict(enumerate(images.read_palette(path)))
    histogram = [
        [value, int(pixel_counts[value]), colours.get(value, -1)] for value in pixel_counts.nonzero()[0].tolist()
    ]
    height, width = values.shape
    return _FileRecord(width, height, histogram=histogram)


def _compute_code_digest() -> str:
    """Return a hash of the code whose results the cache holds."""
    source_paths = (__file__, duplicates.__file__, images.__file__)
    return hashlib.sha256(b"".join(Path(path).read_bytes() for path in source_paths)).hexdigest()


def _read_cache(cache_path: Path) -> dict[str, Any]:
    try:
        content = json.loads(cache_path.read_bytes())
        return dict(content["entries"]) if content["code"] == _compute_code_digest() else {}
    except OSError, ValueError, TypeError, KeyError:
        return {}
