"""Finds the settings that read the environment, whose values may be secrets."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from qpipe._utils.secrets import register_environment_variable

type KeyPath = tuple[Any, ...]


@contextmanager
def record_environment_reads() -> Iterator[list[str]]:
    """Within the block, register each variable that `${oc.env:...}` reads for redaction, and list its name."""
    names: list[str] = []

    def read_variable(name: str, *default: Any) -> Any:
        register_environment_variable(name)
        names.append(name)
        return oc.env(name, *default)

    OmegaConf.register_resolver("oc.env", read_variable, replace=True, annotation_validation="off")
    try:
        yield names
    finally:
        OmegaConf.register_resolver("oc.env", oc.env, replace=True, annotation_validation="off")


def find_environment_interpolations(config: DictConfig) -> dict[KeyPath, str]:
    """Return the unresolved text of each setting that reads the environment, directly or through another setting."""
    interpolations = {}
    with record_environment_reads() as names:
        for key_path, parent, text in _iterate_interpolations(config, OmegaConf.to_container(config), ()):
            names.clear()
            try:
                value = parent[key_path[-1]]
                if OmegaConf.is_config(value):
                    OmegaConf.to_container(value, resolve=True)
            except OmegaConfBaseException:  # `to_plain` reports it
                continue
            if names:
                interpolations[key_path] = text
    return interpolations


def _iterate_interpolations(
    config: DictConfig | ListConfig, raw_values: Any, prefix: KeyPath
) -> Iterator[tuple[KeyPath, Any, str]]:
    for key, raw_value in raw_values.items() if isinstance(raw_values, dict) else enumerate(raw_values):
        if isinstance(raw_value, dict | list | tuple):
            yield from _iterate_interpolations(config[key], raw_value, (*prefix, key))
        elif isinstance(raw_value, str) and "${" in raw_value:
            yield (*prefix, key), config, raw_value
