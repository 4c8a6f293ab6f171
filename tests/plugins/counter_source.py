"""A source: a small network that counts."""

import torch
from torch import nn

import qpipe


@qpipe.register_source("counter")
class CounterSource(qpipe.Source):
    width: int = 16

    def load_model(self, dataset, image_size):
        features = [nn.Conv2d(3, self.width, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        module = nn.Sequential(*features, nn.Linear(self.width, 1))
        model = qpipe.capture(module, torch.randn(2, 3, 32, 32))
        model = qpipe.describe(model, outputs=["count"], preprocessing={})
        model.history = model.history.replace(trained=False)
        return model
