"""A classifier that needs no training, and data for it."""

import numpy as np
import torch
from PIL import Image
from torch import nn

CLASSES = ["blue", "green", "red", "white"]
COLOURS = torch.tensor([[0.0, 0, 1], [0, 1, 0], [1, 0, 0], [1, 1, 1]])


class ColourClassifier(nn.Module):
    """Predicts the nearest of COLOURS. `order` permutes the classes, and `bias` is added to the first logit."""

    def __init__(self, order=(0, 1, 2, 3), bias=0.0):
        super().__init__()
        self.head = nn.Linear(3, len(COLOURS))
        weight = 2 * COLOURS[list(order)] - 1
        self.head.weight.data = weight
        self.head.bias.data = torch.tensor([bias, 0, 0, 0])

    def forward(self, images):
        return self.head(images.mean((2, 3)))


def create_examples(count, seed=0):
    """Return normalized images [count, 3, 8, 8] and their classes."""
    labels = torch.arange(count) % len(COLOURS)
    noise = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return (2 * COLOURS[labels] - 1)[..., None, None] + 0.3 * noise, labels


def create_batches(count, batch_size):
    """Return two splits of `count` unlabelled examples each."""
    return {name: create_examples(count, seed)[0].split(batch_size) for seed, name in enumerate(["train", "val"])}


def write_images(directory, val_count=40, val_classes=CLASSES):
    random = np.random.default_rng(0)
    for split, count, names in (("train", 16, CLASSES), ("val", val_count, val_classes)):
        for index in range(count):
            name = names[index % len(names)]
            pixels = 155 * COLOURS[CLASSES.index(name)].numpy() + random.integers(0, 100, (16, 16, 3))
            path = directory / split / name / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(path)
