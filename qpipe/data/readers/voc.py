"""Pascal VOC: one XML file for each image, with split lists or split directories."""

import codecs
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Dataset, Sample, create_box_sample, normalize_class_name
from qpipe.data.files import FileIndex, find_files, find_images, format_names, read_bytes
from qpipe.data.inspection import Inspector
from qpipe.data.readers.boxes import get_reference_size, normalize_box
from qpipe.data.settings import DataSettings
from qpipe.data.splits import ROOT_SPLIT, find_split_lists, group_by_split, resolve_splits, select_listed_images

_MAX_FILE_MEGABYTES = 10
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_ENCODING_DECLARATION = re.compile(rb"<\?xml[^>]*encoding\s*=\s*[\"']([\w.-]+)")
# Windows tools declare the standard encoding, and write its superset. A declaration that could be matched as ASCII
# is not in UTF-16.
_ACTUAL_ENCODINGS = {"gb2312": "gb18030", "gbk": "gb18030", "shift_jis": "cp932", "euc_kr": "cp949", "utf-16": "utf-8"}


class _Object(NamedTuple):
    name: str
    box: list[float]  # x1, y1, x2, y2 of the pixels' outer edges, counted from 0
    is_difficult: bool


class _ImageEntry(NamedTuple):
    path: Path
    annotation_path: Path | None = None
    declared_size: tuple[str | None, str | None] = (None, None)
    objects: Sequence[_Object] = ()


def read_voc_dataset(root: Path, settings: DataSettings, inspector: Inspector) -> Dataset:
    """Return the VOC dataset under `root`. Classes are ordered by name, and an image without XML is background."""
    annotation_paths = find_files(root, {".xml"})
    image_paths = find_images(root)
    # VOC keeps its segmentation masks beside JPEGImages, under the same names.
    image_paths = [path for path in image_paths if "JPEGImages" in path.relative_to(root).parts] or image_paths
    if not annotation_paths or not image_paths:
        raise QpipeError(f"data.root: '{root}' must hold images and their VOC annotations (*.xml).")
    images_by_split = group_by_split(image_paths, root, settings)
    annotations_by_split = group_by_split(annotation_paths, root, settings)
    split_lists = find_split_lists(root, "Main", images_by_split, settings)

    def read_split(split: str) -> list[_ImageEntry]:
        if split_lists:
            entries = _read_entries(select_listed_images(split_lists[split], image_paths), annotation_paths)
        else:
            split_annotation_paths = annotations_by_split.get(split) or annotations_by_split.get(ROOT_SPLIT, [])
            entries = _read_entries(images_by_split[split], split_annotation_paths)
        if entries and not any(entry.annotation_path for entry in entries):
            raise QpipeError(
                f"No image of the split '{split}', such as '{entries[0].path}', has an XML file of its name."
            )
        return entries

    train_entries, val_entries = resolve_splits(split_lists or images_by_split, settings).read_each(read_split)
    entries = train_entries + val_entries
    inspector.inspect_files(entry.path for entry in entries)
    classes = sorted({annotated_object.name for entry in entries for annotated_object in entry.objects})
    class_indices = {name: index for index, name in enumerate(classes)}
    samples = [_create_sample(entry, class_indices, inspector) for entry in entries]
    return Dataset(tuple(classes), samples[: len(train_entries)], samples[len(train_entries) :])


def _read_entries(image_paths: Sequence[Path], annotation_paths: Sequence[Path]) -> list[_ImageEntry]:
    """Return each image with the annotation of the same stem."""
    annotation_index = FileIndex(annotation_paths, lambda path: path.stem)
    images_by_annotation: dict[Path, Path] = {}
    entries = []
    for image_path in image_paths:
        candidates = annotation_index.find_paths(image_path.stem, image_path.parent.name)
        if len(candidates) > 1:
            raise QpipeError(f"The annotation of '{image_path}' may be any of {format_names(candidates)}.")
        if not candidates:
            entries.append(_ImageEntry(image_path))
            continue
        other_path = images_by_annotation.setdefault(candidates[0], image_path)
        if other_path != image_path:
            raise QpipeError(f"'{other_path}' and '{image_path}' share a name, so their annotations are ambiguous.")
        entries.append(_read_annotation(image_path, candidates[0]))
    return entries


def _read_annotation(image_path: Path, annotation_path: Path) -> _ImageEntry:
    document = _parse_xml(annotation_path)
    objects = [_parse_object(element, annotation_path) for element in document.iterfind("{*}object")]
    declared_size = (document.findtext("{*}size/{*}width"), document.findtext("{*}size/{*}height"))
    return _ImageEntry(image_path, annotation_path, declared_size, objects)


def _parse_xml(path: Path) -> ElementTree.Element:
    content = read_bytes(path, _MAX_FILE_MEGABYTES).lstrip()
    declaration = _ENCODING_DECLARATION.match(content)
    try:
        if content.startswith(codecs.BOM_UTF8):
            return ElementTree.fromstring(content.decode("utf-8-sig").lstrip())
        if declaration is None:
            return ElementTree.fromstring(content)
        encoding = codecs.lookup(declaration[1].decode()).name  # expat itself decodes no multi-byte encoding but UTF
        return ElementTree.fromstring(content.decode(_ACTUAL_ENCODINGS.get(encoding, encoding)))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise QpipeError(f"'{path}' is not valid XML: {error}") from None


def _parse_object(element: ElementTree.Element, path: Path) -> _Object:
    name = normalize_class_name(element.findtext("{*}name"))
    if not name:
        raise QpipeError(f"'{path}' has an <object> without a <name>.")
    corners = [element.findtext(f"{{*}}bndbox/{{*}}{tag}") or "" for tag in _CORNER_TAGS]
    try:
        x1, y1, x2, y2 = map(float, corners)
        if not all(map(math.isfinite, (x1, y1, x2, y2))):
            raise ValueError
    except ValueError:
        raise QpipeError(f"'{path}': xmin, ymin, xmax and ymax of '{name}' must be numbers: {corners}.") from None
    # VOC counts pixels from 1, and a box includes both its first and its last pixel.
    box = [min(x1, x2) - 1, min(y1, y2) - 1, max(x1, x2), max(y1, y2)]
    is_difficult = (element.findtext("{*}difficult") or "").strip().lower() in ("1", "true")
    return _Object(name, box, is_difficult)


def _create_sample(entry: _ImageEntry, class_indices: Mapping[str, int], inspector: Inspector) -> Sample:
    annotation_path = entry.annotation_path or entry.path
    boxes = [annotated_object.box for annotated_object in entry.objects]
    image_size = inspector.get_size(entry.path)
    size = get_reference_size(
        boxes, image_size, entry.declared_size, entry.path, annotation_path, is_declared_size_reliable=False
    )
    objects = [
        (class_indices[name], normalize_box(box, size), is_difficult) for name, box, is_difficult in entry.objects
    ]
    return create_box_sample(entry.path, objects, annotation_path)
