"""Registers sources, and finds the one that a `model` section names."""

from collections.abc import Mapping
from typing import Any

from qpipe._utils.errors import ConfigError, QpipeError
from qpipe._utils.registry import Registry
from qpipe.sources.source import Source

# A source is a settings class, in which `name` may be a field.
SOURCES = Registry[type[Source]]("source", "qpipe.sources", sets_name=False)
register_source = SOURCES.register


def parse_model_settings(values: Mapping[str, Any]) -> Source:
    """Validate the `model` section as the source that its `loader` names."""
    try:
        source_class = SOURCES.get_plugin(str(values.get("loader")))
    except QpipeError as error:
        raise ConfigError(f"model.loader: {error}") from None
    return source_class.parse(values, "model")
