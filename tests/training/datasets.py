"""Tiny datasets whose classes differ only by orientation, brightness or size."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from qpipe.data.dataset import Dataset, Sample
from qpipe.data.labels import BoxLabel, ClassLabel

SIDE = 32
_ARROW = np.array([[-1, -0.9], [1, 0], [-1, 0.9]])
_SQUARE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
_BAR = _SQUARE * (1, 0.25)

# Each class is an outline, a radius in pixels and a brightness. Its name says nothing about it.
MIRRORED = [(_ARROW, 9, 220), (_ARROW * (-1, 1), 9, 220)]
MIRRORED_AMONG_OTHERS = [*MIRRORED, (_SQUARE, 9, 220), (_BAR, 9, 220), (_BAR[:, ::-1], 9, 220)]
BRIGHTNESS = [(_SQUARE, 9, 150), (_SQUARE, 9, 180)]
SIZE = [(_SQUARE, 5, 220), (_SQUARE, 7, 220)]
INVARIANT = [(_BAR, 9, 220), (_BAR[:, ::-1], 9, 220)]


def create_dataset(directory: Path, class_specs, train_count=96, val_count=48, with_boxes=False) -> Dataset:
    """Write images of one shape each, labelled with its class, or with its class and box."""
    random = np.random.default_rng(0)
    samples = []
    for index in range(train_count + val_count):
        class_index = index % len(class_specs)
        outline, radius, brightness = class_specs[class_index]
        points = SIDE / 2 + random.uniform(-4, 4, 2) + radius * outline
        image = Image.fromarray(random.integers(20, 60, (SIDE, SIDE, 3), np.uint8))
        ImageDraw.Draw(image).polygon(points.flatten().tolist(), (brightness,) * 3)
        path = directory / f"{index}.png"
        image.save(path)
        label = ClassLabel(class_index)
        if with_boxes:
            boxes = np.concatenate([points.min(0), points.max(0)], dtype=np.float32)[None] / SIDE
            label = BoxLabel(np.array([class_index]), boxes, np.zeros(1, bool), np.zeros(1, bool))
        samples.append(Sample(path, label))
    class_names = tuple(f"class_{index}" for index in range(len(class_specs)))
    return Dataset(class_names, samples[:train_count], samples[train_count:])
