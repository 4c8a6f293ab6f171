"""Lets `model=PATH` and `data=PATH` stand for the source or the format that reads PATH.

Hydra only selects options by name, so each path becomes an option of its group. That option holds the path alone. It is
resolved when the configuration is parsed, by which time the plug-ins have registered their sources.
"""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from qpipe._utils.errors import ConfigError
from qpipe.data.formats import find_formats
from qpipe.pipeline.compose import list_options
from qpipe.sources.registry import SOURCES

_PATH_KEY = "_path_"
_PLAIN_NAME = re.compile(r"[\w-]*")
_MAX_NAME_LENGTH = 40  # of a path in its option's name, which a sweep shows for each trial


def replace_path_arguments(arguments: Sequence[str]) -> list[str]:
    """Return `arguments` with each path in `model=` or `data=` replaced by an option that Hydra can select.

    Raises:
        ConfigError: If a value can only be a path, and does not exist.
    """
    has_own_groups = any(argument.startswith(("-c", "--config", "hydra.searchpath")) for argument in arguments)
    replaced_arguments = []
    for argument in arguments:
        group, _, text = argument.partition("=")
        if group in ("model", "data"):
            values = _split_sweep(text)
            options = [_store_path_option(group, value) if _is_path(group, value) else value for value in values]
            for value, option in zip(values, options, strict=True):
                is_missing_path = option == value and not _PLAIN_NAME.fullmatch(value) and "(" not in text
                if is_missing_path and not has_own_groups and not _is_option_file(group, value):
                    raise ConfigError(f"{group}: there is no file or directory '{value}'.")
            if options != values:
                argument = f"{group}={','.join(options)}"
        replaced_arguments.append(argument)
    return replaced_arguments


def resolve_model_path(section: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `model` section with the settings of the one source that reads its path, if it holds a path."""
    values = dict(section)
    if _PATH_KEY not in values:
        return values
    path = Path(values.pop(_PATH_KEY))
    settings_by_source = _find_sources(path)
    if values.get("loader") in settings_by_source:
        settings_by_source = {values["loader"]: settings_by_source[values["loader"]]}
    if not settings_by_source:
        raise ConfigError(
            f"model: no source recognizes '{path}'. For weights, name the model too: model=NAME model.weights={path}, "
            f"where NAME is one of {', '.join(list_options()['model'])}."
        )
    if len(settings_by_source) > 1:
        raise ConfigError(f"model: {' and '.join(settings_by_source)} all read '{path}'. Add model.loader=NAME.")
    ((name, settings),) = settings_by_source.items()
    return {"loader": name, **settings, **values}


def resolve_data_path(section: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `data` section with its `root` and the one `format` that fits, if it holds a path."""
    values = dict(section)
    if _PATH_KEY not in values:
        return values
    path = Path(values.pop(_PATH_KEY))
    if "root" in values:
        raise ConfigError(f"data.root: data={path} already gives the path. Remove one of them.")
    formats = [values["format"]] if "format" in values else find_formats(path)
    if not formats:
        raise ConfigError(f"data: '{path}' is neither a data.yaml nor a directory that holds images.")
    if len(formats) > 1:
        raise ConfigError(
            f"data: '{path}' fits the formats {' and '.join(formats)}. Choose one, as in data.format={formats[0]}"
        )
    return {"format": formats[0], "root": str(path), **values}


def _find_sources(path: Path) -> dict[str, dict[str, Any]]:
    settings_by_source = {name: source.recognize_path(path) for name, source in SOURCES.get_plugins().items()}
    return {name: settings for name, settings in settings_by_source.items() if settings is not None}


def _split_sweep(text: str) -> list[str]:
    """Return the values in `a,b` or `choice(a,b)`, without quotes. An existing path may itself hold commas."""
    whole_value = text.strip("'\"")
    if os.path.exists(os.path.expanduser(whole_value)):  # noqa: PTH110, PTH111  (Path raises for an unknown user)
        return [whole_value]
    choice = re.fullmatch(r"choice\((.*)\)", text)
    return [value.strip().strip("'\"") for value in (choice[1] if choice else text).split(",")]


def _is_option_file(group: str, value: str) -> bool:
    return value.removesuffix(".yaml") in list_options()[group]


def _is_path(group: str, value: str) -> bool:
    """An option's name wins over a directory of that name, which `./NAME` selects."""
    if value in list_options()[group] or not os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111
        return False
    if group == "model" and _PLAIN_NAME.fullmatch(value):  # it may name a plug-in, and that plug-in's package
        return bool(_find_sources(Path(value)))
    return True


def _store_path_option(group: str, value: str) -> str:
    """Store an option that holds the path `value`, and return its name. The dot sets it apart from any other name."""
    readable_name = re.sub(r"[^A-Za-z0-9]+", "_", value)[-_MAX_NAME_LENGTH:].strip("_")
    name = f"{readable_name}.path{hashlib.sha256(os.fsencode(value)).hexdigest()[:6]}"
    escaped_path = str(Path(value).expanduser()).replace("${", r"\${")
    ConfigStore.instance().store(name, {_PATH_KEY: escaped_path}, group=group, replace=True)
    return name
