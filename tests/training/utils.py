"""Functions that the training tests share."""

import torch

import qpipe
from qpipe.training.api import train_model


def create_untrained_model(module, classes, side, role="logits"):
    model = qpipe.capture(module, (torch.randn(2, 3, side, side),))
    model = qpipe.describe(model, preprocessing={"crop_fraction": 1.0}, outputs=[role], classes=classes)
    model.history = model.history.replace(trained=False)
    return model


def train_briefly(model, dataset, **arguments):
    """Train on 32 images of all classes, with fixed augmentation, so that no probe runs."""
    augmentation = {"flip": 0.5, "scale": 0.4, "hsv": (0.015, 0.4, 0.3)}
    defaults = {"epochs": 2, "batch_size": 8, "ema": False, "precision": "fp32", "augment": augmentation}
    samples = dataset.train[:: len(dataset.train) // 32][:32]
    return train_model(model, samples, **(defaults | arguments))


def find_changed_tensors(first_model, second_model):
    second_tensors = dict(second_model.named_tensors())
    return {name for name, tensor in first_model.named_tensors() if not torch.equal(tensor, second_tensors[name])}
