"""Registers hardware plug-ins, and holds the one that is in use."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from qpipe._utils.errors import ConfigError, QpipeError
from qpipe._utils.registry import Registry
from qpipe.hardware.hardware import DEFAULT_HARDWARE, Hardware, HardwareSettings

HARDWARE = Registry[type[Hardware]]("hardware", "qpipe.hardware")
register_hardware = HARDWARE.register

_current_hardware = ContextVar[Hardware | None]("current_hardware", default=None)


def parse_hardware_settings(values: Mapping[str, Any]) -> HardwareSettings:
    """Validate `values`, which holds a plug-in's `name` and that plug-in's own settings, or raise ConfigError."""
    name = str(values.get("name", DEFAULT_HARDWARE))
    try:
        hardware_class = HARDWARE.get_plugin(name)
    except QpipeError as error:
        raise ConfigError(f"hardware.name: {error}") from None
    return hardware_class.settings_type.parse({**values, "name": name}, "hardware")


@contextmanager
def use_hardware(settings: HardwareSettings) -> Iterator[Hardware]:
    """Within the block, run and time every ONNX file on the hardware that `settings` describes."""
    hardware = HARDWARE.get_plugin(settings.name)(settings)
    with closing(hardware), _current_hardware.set(hardware):
        yield hardware


def get_hardware() -> Hardware:
    """Return the hardware of the innermost `use_hardware` block, or else this machine."""
    return _current_hardware.get() or _get_default_hardware()


@cache
def _get_default_hardware() -> Hardware:
    return HARDWARE.get_plugin(DEFAULT_HARDWARE)(HardwareSettings())
