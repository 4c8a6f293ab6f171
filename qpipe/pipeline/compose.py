"""Makes recipes and plug-ins' names known to Hydra, and composes a configuration outside the command line."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from qpipe._utils.errors import ConfigError, QpipeError, format_suggestion
from qpipe._utils.secrets import register_url_credentials
from qpipe.pipeline.interpolations import record_environment_reads
from qpipe.pipeline.recipes import CONFIG_DIRECTORY, find_recipe_files, read_recipe
from qpipe.pipeline.settings import RunSettings

BROKEN_RECIPE_KEY = "broken_recipe"
DEFAULT_RECIPE_NAME = "qpipe"
# The groups whose options may be plug-ins without a YAML file, and the setting that names the plug-in.
PLUGIN_GROUPS = {"model": "loader", "hardware": "name"}
_GROUPS = ("model", "data", "hardware", "tracking")
_OPTION_NAME = re.compile(r"[A-Za-z_][\w-]*")


def list_options() -> dict[str, list[str]]:
    """Return the options of each group that have a file."""
    options = {"+recipe": sorted(find_recipe_files())}
    for group in _GROUPS:
        options[group] = sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))
    return options


def prepare_composition(arguments: Sequence[str], extra_recipes: Mapping[str, Path] | None = None) -> None:
    """Store the recipes, and the plug-ins that `arguments` or the recipes select, in Hydra's ConfigStore.

    Args:
        arguments: The command line, or only its overrides.
        extra_recipes: More recipe files, by name.

    Raises:
        ConfigError: If an argument selects an unknown option. Hydra's own message lists its whole search path.
    """
    recipe_paths = {**find_recipe_files(), **(extra_recipes or {})}
    options = list_options()
    options["+recipe"] = sorted(recipe_paths)
    for argument in arguments:
        register_url_credentials(argument)
    _check_options(arguments, options)

    store = ConfigStore.instance()
    # An override may add a key to these sections without a `+`. The typed settings refuse the unknown ones.
    sections = OmegaConf.create({name: {} for name in (*_GROUPS, "stages")})
    for section in sections.values():
        OmegaConf.set_struct(section, False)
    store.store("open_sections", sections, replace=True)

    selections = [argument.partition("=")[::2] for argument in arguments]
    store.repo.pop("recipe", None)  # those of an earlier working directory
    for name, path in recipe_paths.items():
        try:
            values = read_recipe(path).values
        except QpipeError as error:  # an error only for a run that selects this recipe
            values = {BROKEN_RECIPE_KEY: str(error).replace("${", "$ {")}
        # A group is named after its directory, so a search path would give `+recipes=`.
        store.store(f"{name}.yaml", OmegaConf.create(values), group="recipe", package="_global_")
        defaults = values.get("defaults")
        for entry in defaults if isinstance(defaults, list) else ():
            if isinstance(entry, dict):
                selections += [(str(key).rpartition("/")[2], str(value)) for key, value in entry.items() if value]

    # Plug-ins are imported after composition, which gives their modules. Parsing then refuses an unknown name.
    for group, value in selections:
        if group in PLUGIN_GROUPS:
            for name in set(_OPTION_NAME.findall(value)) - {*options[group], "null"}:
                store.store(name, {PLUGIN_GROUPS[group]: name}, group=group, replace=True)


def compose_config(overrides: Sequence[str]) -> tuple[DictConfig, Path, str]:
    """Return the configuration, its run directory and its recipe's name. A calling Hydra application keeps its state.

    Args:
        overrides: As on the command line, with `+recipe=NAME` among them.
    """
    prepare_composition(overrides)
    caller_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONFIG_DIRECTORY)):
            config = hydra.compose("config", list(overrides), return_hydra_config=True)
        run_directory = Path(config.hydra.run.dir).absolute()
        recipe = config.hydra.runtime.choices.get("recipe") or DEFAULT_RECIPE_NAME
    except (HydraException, OmegaConfBaseException) as error:
        raise convert_composition_error(error) from None
    finally:
        GlobalHydra.instance().hydra = caller_hydra
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]), run_directory, recipe


def convert_composition_error(error: Exception) -> ConfigError:
    """Return a short ConfigError for an error of Hydra's or OmegaConf's."""
    message = str(error).partition("\nConfig search path")[0].strip()
    unknown_key = re.match(r"Could not override '(.+)'\.\nTo append", message)
    # Hydra advises a plus sign, after which qpipe would refuse the key.
    if unknown_key and not unknown_key[1].startswith("hydra."):
        suggestion = format_suggestion(unknown_key[1], RunSettings.list_keys())
        return ConfigError(f"{unknown_key[1]}: unknown key. {suggestion}")
    cause = str(error.__cause__ or error.__context__ or "").partition("\n")[0]
    return ConfigError(message if cause in message else f"{message} {cause}".strip())


def resolve_config(config: DictConfig) -> dict[str, Any]:
    """Return `config` as resolved plain data. A value that is still `???` is left out, for its class to ask for."""
    try:
        with record_environment_reads():
            return dict(_remove_missing_values(OmegaConf.to_container(config, resolve=True)))
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def _remove_missing_values(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _remove_missing_values(item) for key, item in value.items() if item != "???"}


def _check_options(arguments: Sequence[str], options: Mapping[str, Sequence[str]]) -> None:
    if any(argument.startswith(("-c", "--config", "hydra.searchpath")) for argument in arguments):
        return  # the user has groups of their own
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key == "recipe":
            raise ConfigError(f"A recipe is added with a plus sign: +recipe={value}")
        is_checked = key in options and key not in PLUGIN_GROUPS and _OPTION_NAME.fullmatch(value)
        if is_checked and value not in (*options[key], "null"):
            raise ConfigError(f"{key}: there is no '{value}'. {format_suggestion(value, options[key])}")
