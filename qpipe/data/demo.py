"""Seeded images of shapes, written to disk in each ordinary format."""

import colorsys
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

CLASSES = ("circle", "square", "triangle")
_VERTEX_COUNTS = (48, 4, 3)
_SIDE = 160
_JPEG_QUALITY = 90
_VISIBLE = 2  # the visibility of a keypoint that is labelled and not occluded
_GRAIN_STD = 8
_NOISE_STD = 25  # of the inputs of the pairs, on a scale of 255


@dataclass(frozen=True)
class _Shape:
    class_index: int
    vertices: NDArray[np.float64]


def write_box_dataset(directory: Path, seed: int = 0, train: int = 384, val: int = 192) -> None:
    """Write `train` and `val` images of up to four shapes, with YOLO text labels."""
    _write_yolo_dataset(directory, seed, train, val, _get_box_values)


def write_polygon_dataset(directory: Path, seed: int = 0, train: int = 384, val: int = 192) -> None:
    """Write the same images as `write_box_dataset`, with each shape's polygon."""
    _write_yolo_dataset(directory, seed, train, val, lambda shape: shape.vertices.flatten() / _SIDE)


def write_keypoint_dataset(directory: Path, seed: int = 0, train: int = 384, val: int = 192) -> None:
    """Write the same images as `write_box_dataset`, with each shape's centre, leftmost and rightmost point."""
    _write_yolo_dataset(directory, seed, train, val, _get_keypoint_values, "kpt_shape: [3, 3]\nflip_idx: [0, 2, 1]\n")


def write_class_dataset(directory: Path, seed: int = 0, train: int = 384, val: int = 192) -> None:
    """Write `train` and `val` images of one shape, in a directory for each class."""
    random = np.random.default_rng(seed)
    for split, index in _enumerate_splits(train, val):
        image = _draw_background(random)
        class_index = index % len(CLASSES)
        _draw_shape(image, class_index, (_SIDE / 8, _SIDE / 8), _SIDE * 3 / 4, random)
        image.save(_prepare_path(directory / split / CLASSES[class_index] / f"{index:04}.jpg"), quality=_JPEG_QUALITY)


def write_mask_dataset(directory: Path, seed: int = 0, train: int = 192, val: int = 64) -> None:
    """Write `train` and `val` images of up to four shapes, with index masks in which 0 is the background."""
    random = np.random.default_rng(seed)
    for split, index in _enumerate_splits(train, val):
        image, shapes = _draw_scene(random)
        mask = Image.new("L", image.size)
        for shape in shapes:
            ImageDraw.Draw(mask).polygon(shape.vertices.flatten().tolist(), shape.class_index + 1)
        mask.save(_prepare_path(directory / "masks" / split / f"{index:04}.png"))
        image.save(_prepare_path(directory / "images" / split / f"{index:04}.jpg"), quality=_JPEG_QUALITY)
    (directory / "classes.txt").write_text("\n".join(["background", *CLASSES]) + "\n")


def write_pair_dataset(directory: Path, seed: int = 0, train: int = 192, val: int = 64) -> None:
    """Write `train` and `val` pairs of a noisy image and a clean one."""
    random = np.random.default_rng(seed)
    for split, index in _enumerate_splits(train, val):
        target = _draw_scene(random)[0].filter(ImageFilter.SMOOTH_MORE)
        target.save(_prepare_path(directory / split / "target" / f"{index:04}.png"), compress_level=1)
        noisy_image = _add_noise(target, _NOISE_STD, random)
        noisy_image.save(_prepare_path(directory / split / "input" / f"{index:04}.png"), compress_level=1)


def _write_yolo_dataset(
    directory: Path,
    seed: int,
    train_count: int,
    val_count: int,
    get_values: Callable[[_Shape], NDArray[np.float64]],
    extra_yaml: str = "",
) -> None:
    """Write scenes whose label rows are a class index and the result of `get_values`."""
    random = np.random.default_rng(seed)
    for split, index in _enumerate_splits(train_count, val_count):
        image, shapes = _draw_scene(random)
        rows = [f"{shape.class_index} " + " ".join(f"{value:.5f}" for value in get_values(shape)) for shape in shapes]
        _prepare_path(directory / "labels" / split / f"{index:04}.txt").write_text("\n".join(rows))
        image.save(_prepare_path(directory / "images" / split / f"{index:04}.jpg"), quality=_JPEG_QUALITY)
    names = ", ".join(CLASSES)
    (directory / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: [{names}]\n{extra_yaml}")


def _enumerate_splits(train_count: int, val_count: int) -> Iterator[tuple[str, int]]:
    yield from (("train", index) for index in range(train_count))
    yield from (("val", index) for index in range(val_count))


def _prepare_path(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _draw_scene(random: np.random.Generator) -> tuple[Image.Image, list[_Shape]]:
    """Draw at most one shape in each quadrant, so that none hides another."""
    image = _draw_background(random)
    shapes = []
    for quadrant in random.permutation(4)[: random.integers(1, 5)]:
        corner = (quadrant % 2 * _SIDE / 2, quadrant // 2 * _SIDE / 2)
        shapes.append(_draw_shape(image, int(random.integers(len(CLASSES))), corner, _SIDE / 2, random))
    return image, shapes


def _draw_background(random: np.random.Generator) -> Image.Image:
    blotches = Image.fromarray(random.integers(20, 130, (6, 6, 3), np.uint8)).resize((_SIDE, _SIDE))
    return _add_noise(blotches, _GRAIN_STD, random)


def _add_noise(image: Image.Image, standard_deviation: float, random: np.random.Generator) -> Image.Image:
    noise = random.normal(0, standard_deviation, (_SIDE, _SIDE, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


def _draw_shape(
    image: Image.Image, class_index: int, corner: tuple[float, float], side: float, random: np.random.Generator
) -> _Shape:
    """Draw one shape within the square of `side` pixels at `corner`."""
    radius = side * random.uniform(0.22, 0.48)
    centre = np.add(corner, random.uniform(radius, side - radius, 2))
    vertex_count = _VERTEX_COUNTS[class_index]
    angles = random.uniform(0, 2 * math.pi) + np.arange(vertex_count) * 2 * math.pi / vertex_count
    vertices = centre + radius * np.stack([np.cos(angles), np.sin(angles)], 1)
    colour = colorsys.hsv_to_rgb(random.random(), random.uniform(0.3, 1), random.uniform(0.75, 1))
    ImageDraw.Draw(image).polygon(vertices.flatten().tolist(), tuple(round(255 * value) for value in colour))
    return _Shape(class_index, vertices)


def _get_box_values(shape: _Shape) -> NDArray[np.float64]:
    low = shape.vertices.min(0) / _SIDE
    high = shape.vertices.max(0) / _SIDE
    return np.concatenate([(low + high) / 2, high - low])


def _get_keypoint_values(shape: _Shape) -> NDArray[np.float64]:
    x_values = shape.vertices[:, 0]
    points = np.stack([shape.vertices.mean(0), shape.vertices[x_values.argmin()], shape.vertices[x_values.argmax()]])
    keypoints = np.column_stack([points / _SIDE, np.full(len(points), _VISIBLE)])
    return np.concatenate([_get_box_values(shape), keypoints.flatten()])
