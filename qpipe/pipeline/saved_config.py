"""A run's `config.yaml`: its resolved settings, without secrets, in a form that runs the same run again."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel

from qpipe._utils.secrets import redact_credentials
from qpipe.pipeline.cache_keys import find_unset_sensitive_fields
from qpipe.pipeline.interpolations import KeyPath, record_environment_reads

CONFIG_FILE = "config.yaml"
_GOAL_REFERENCE = re.compile(r"\$\{\.*goal\.")
_EXPONENT_NUMBER = re.compile(r"[-+]?[\d_]+(\.[\d_]*)?[eE][-+]?\d+$")


class _ConfigDumper(yaml.SafeDumper):
    """Also quotes a string such as `1e3`, which OmegaConf reads as a number and PyYAML does not."""


_ConfigDumper.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_NUMBER, list("-+0123456789"))


def dump_settings(settings: BaseModel, function: Any = None) -> dict[str, Any]:
    """Return every setting of a section or a node, except the unset ones whose default would differ from being unset.

    Args:
        settings: The section's or the node's settings.
        function: The node's stage function.
    """
    omitted_names = find_unset_sensitive_fields(type(settings), function) - settings.model_fields_set
    values = settings.model_dump(mode="json", by_alias=True, exclude=omitted_names)
    # Nested settings are overlays, which inherit their unset fields.
    values.update(settings.model_dump(mode="json", by_alias=True, exclude_unset=True))
    for name, field in type(settings).model_fields.items():
        if name not in settings.model_fields_set and _holds_settings(getattr(settings, name)):
            values.pop(field.alias or name, None)
    return values


def format_config(values: Mapping[str, Any], interpolations: Mapping[KeyPath, str]) -> str:
    """Return the text of `config.yaml`.

    Args:
        values: The resolved settings.
        interpolations: The unresolved text of the settings that read the environment, which is written instead.
    """
    document = _prepare_value(values, (), interpolations)
    return yaml.dump(document, Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True)


def read_unresolved_config(run_directory: Path) -> dict[str, Any]:
    """Return a run's `config.yaml` as it is written."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return dict(yaml.load((run_directory / CONFIG_FILE).read_bytes(), loader))


def read_config(run_directory: Path) -> dict[str, Any]:
    """Return a run's settings. An interpolation stays as it is if its environment variable is no longer set."""
    values = read_unresolved_config(run_directory)
    interpolations = [(key_path, text) for key_path, text in iterate_strings(values) if "${" in text]
    if not interpolations:
        return values
    with contextlib.suppress(OmegaConfBaseException), record_environment_reads():
        config = OmegaConf.create(values)
        for key_path, _ in interpolations:
            with contextlib.suppress(OmegaConfBaseException):
                value = _get_parent(config, key_path)[key_path[-1]]
                if OmegaConf.is_config(value):
                    value = OmegaConf.to_container(value, resolve=True)
                _get_parent(values, key_path)[key_path[-1]] = value
    return values


def iterate_strings(value: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Yield each string in the plain data `value`, with the keys that lead to it."""
    if isinstance(value, str):
        yield key_path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from iterate_strings(item, (*key_path, key))


def _get_parent(container: Any, key_path: KeyPath) -> Any:
    for key in key_path[:-1]:
        container = container[key]
    return container


def _holds_settings(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    return any(map(_holds_settings, value)) if isinstance(value, list | tuple) else isinstance(value, BaseModel)


def _prepare_value(value: Any, key_path: KeyPath, interpolations: Mapping[KeyPath, str]) -> Any:
    # The file has no `goal` section to refer to, and a goal is a number.
    if key_path in interpolations and not _GOAL_REFERENCE.search(interpolations[key_path]):
        return redact_credentials(interpolations[key_path])
    if isinstance(value, Mapping):
        return {key: _prepare_value(item, (*key_path, key), interpolations) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_prepare_value(item, (*key_path, index), interpolations) for index, item in enumerate(value)]
    if isinstance(value, str):
        escaped_text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # so that OmegaConf reads it as text
        return redact_credentials(escaped_text)
    return value
