"""Writes small datasets into the working directory, and reads them back."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from qpipe.data.reading import read_dataset
from qpipe.data.settings import DataSettings
from qpipe.stages.data import open_data

IMAGE_SIZE = (100, 50)
BOX = [0.1, 0.2, 0.5, 0.6]  # from (10, 10) to (50, 30) in an image of IMAGE_SIZE


def create_parent(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def write_text(path, text, encoding="utf-8"):
    create_parent(path).write_bytes(text.encode(encoding))


def write_images(*paths, size=IMAGE_SIZE, **save_options):
    """Write a smooth random image that differs for each path."""
    for path in paths:
        random = np.random.default_rng(zlib.crc32(str(path).encode()))
        image = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8)).resize(size)
        image.save(create_parent(path), **save_options)


def write_class_images(*directories, count=2):
    write_images(*(f"{directory}/{index}.png" for directory in directories for index in range(count)), size=(16, 16))


def read_data(data_format, root=".", **settings):
    return read_dataset(DataSettings(format=data_format, root=root, **settings))


def open_dataset(data_format, root=".", inspection=None, **settings):
    settings = DataSettings(format=data_format, root=root, **settings)
    with open_data(settings, None, Path(".cache"), 0, inspection) as data:
        return data


def list_paths(samples, root="."):
    return [sample.path.relative_to(Path(root).absolute()).as_posix() for sample in samples]


def list_top_directories(samples):
    return sorted({path.partition("/")[0] for path in list_paths(samples)})


def assert_boxes(sample, expected_boxes):
    np.testing.assert_allclose(sample.label.boxes, expected_boxes, atol=1e-6)
