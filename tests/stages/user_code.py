"""Models and data as a user would bring them."""

import torch
from torch import nn

from tests.helpers import create_block


class Detector(nn.Module):
    """One output that mixes pixels and probabilities, and no loss."""

    names = {0: "circle", 1: "square", 2: "triangle"}

    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            create_block(3, width, 3, 4), create_block(width, width, 3, 2), nn.Conv2d(width, 7, 1)
        )

    def forward(self, images):
        logits = self.body(images)
        rows = logits.flatten(2).sigmoid()
        return torch.cat([rows[:, :4] * 32, rows[:, 4:]], 1), logits


class Fusion(nn.Module):
    """Two keyword inputs, and a dict as output."""

    def __init__(self):
        super().__init__()
        self.image_encoder = create_block(3, 8)
        self.feature_encoder = nn.Linear(5, 8)

    def forward(self, image, features):
        return {"score": self.image_encoder(image).mean((2, 3)) * self.feature_encoder(features)}


def batches(count):
    """Yield dicts with an entry that the model does not take."""
    for _ in range(count):
        yield {"image": torch.randn(4, 3, 8, 8), "features": torch.randn(4, 5), "id": torch.arange(4)}
