"""Builds the user's own YOLOX, whose configurations take their settings as attributes and not as arguments."""

from typing import Any

from torch import nn


def build_model(config: Any, **settings: Any) -> nn.Module:
    """Return the model of the YOLOX `config`, with `settings` replacing its attributes."""
    unknown_names = [name for name in settings if not hasattr(config, name)]
    if unknown_names:
        raise TypeError(f"A YOLOX configuration has no {', '.join(unknown_names)}")
    vars(config).update(settings)
    return config.get_model()
