"""The whole configuration, typed and checked before any work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from qpipe._utils.errors import ConfigError, QpipeError, format_suggestion
from qpipe._utils.secrets import MASK, has_masked_credential, is_credential_setting, register_setting
from qpipe.cli.path_options import resolve_data_path, resolve_model_path
from qpipe.data.settings import DataSettings
from qpipe.hardware.hardware import HardwareSettings
from qpipe.hardware.registry import HARDWARE, parse_hardware_settings
from qpipe.pipeline import dag
from qpipe.pipeline.compose import BROKEN_RECIPE_KEY, list_options, resolve_config
from qpipe.pipeline.goal import find_unread_goals
from qpipe.pipeline.recipes import Recipe, find_recipe_files, read_recipe_chain
from qpipe.pipeline.registry import load_plugins
from qpipe.pipeline.saved_config import dump_settings, iterate_strings
from qpipe.pipeline.settings import SECTION_NAMES, RunSettings
from qpipe.report import objective
from qpipe.sources.registry import SOURCES, parse_model_settings
from qpipe.sources.source import Source
from qpipe.stages import kinds
from qpipe.stages.model import create_source_node
from qpipe.targets.target import get_target


@dataclass(frozen=True)
class Config:
    """A valid configuration."""

    run: RunSettings
    model: Source
    data: DataSettings
    hardware: HardwareSettings
    nodes: list[dag.Node]  # the source first

    @property
    def cache_directory(self) -> Path:
        return self.run.cache_dir.expanduser().absolute()

    def dump_values(self) -> dict[str, Any]:
        """Return the settings as plain data that `parse` turns into an equal run. The nodes hold the goal's values."""
        stages = {
            node.name: {"uses": node.stage.name, **dump_settings(node.settings, node.stage.function)}
            for node in self.nodes[1:]
        }
        return {
            "model": dump_settings(self.model),
            "data": dump_settings(self.data),
            "hardware": dump_settings(self.hardware),
            "stages": stages,
            **self.run.model_dump(mode="json", exclude={"goal"}),
        }


def load_config(composed_config: DictConfig, recipe: str, overrides: Sequence[str]) -> Config:
    """Parse a composed configuration, and also refuse the settings that would have no effect.

    Args:
        composed_config: Hydra's configuration, with its interpolations unresolved.
        recipe: The name of the selected recipe.
        overrides: The command line's overrides.

    Raises:
        ConfigError: With every problem that it finds.
    """
    values = resolve_config(composed_config)
    recipes = read_recipe_chain(recipe)
    problems = find_unread_goals(composed_config, recipes or [], overrides)
    if recipes:
        problems += _find_unmatched_removals(_get_section(values, "stages"), recipes, overrides)
    config = _collect_problems(problems, lambda: parse_config({"recipe_name": recipe, **values}))
    if problems or config is None:
        raise ConfigError(*problems)
    return config


def parse_config(values: Mapping[str, Any]) -> Config:
    """Validate the resolved `values`, or raise one ConfigError with every problem."""
    if BROKEN_RECIPE_KEY in values:
        raise ConfigError(values[BROKEN_RECIPE_KEY])
    problems = _check_strings(values)
    for key, value in values.items():
        if key not in (*SECTION_NAMES, *RunSettings.model_fields):
            problems.append(f"{key}: unknown key. {format_suggestion(key, RunSettings.list_keys())}")
        elif key in SECTION_NAMES and not isinstance(value, dict):
            problems.append(f"{key}: must be a mapping of settings, not {value!r}.")
    # First, since a plug-in may register the source, the task, the target and the hardware.
    problems += import_plugins(values.get("plugins"))

    run_values = {key: value for key, value in values.items() if key in RunSettings.model_fields}
    run = _collect_problems(problems, lambda: RunSettings.parse(run_values))
    if isinstance(values.get("target"), str):
        _collect_problems(problems, lambda: get_target(values["target"]), "target")
    model = _collect_problems(problems, lambda: _parse_model(_get_section(values, "model")), "model")
    data = _collect_problems(problems, lambda: _parse_data(_get_section(values, "data")), "data")
    hardware = _collect_problems(problems, lambda: _parse_hardware(_get_section(values, "hardware")), "hardware")
    entries = _get_section(values, "stages")
    shared_defaults = {"profile": True} if run and run.profile else {}
    nodes = _collect_problems(problems, lambda: dag.build_nodes(entries, kinds.FLOAT, shared_defaults), "stages")
    if nodes == []:
        problems.append(f"stages: there are none. Add +recipe=NAME, one of: {', '.join(sorted(find_recipe_files()))}.")
    if run and nodes:
        problems += _check_objective(run.objective, nodes)
    if model and data and data.format == "custom" and not model.accepts_custom_data:
        problems.append(f"data=custom: the source '{model.loader}' does not accept custom batches. Use model=custom.")
    if problems or not (run and model and data and hardware and nodes):
        raise ConfigError(*problems)
    if any(node.stage.name in ("export", "rewrite") and dict(node.settings)["size"] for node in nodes):
        model = model.model_copy(update={"dynamic_size": True})
    return Config(run, model, data, hardware, [create_source_node(model), *nodes])


def import_plugins(plugins: Any) -> list[str]:
    """Import the built-in stages and the modules in the list `plugins`, and return the problems."""
    problems: list[str] = []
    module_names = [name for name in plugins if isinstance(name, str)] if isinstance(plugins, list) else []
    _collect_problems(problems, lambda: load_plugins(module_names))
    return problems


def _collect_problems[Value](problems: list[str], action: Callable[[], Value], key: str = "") -> Value | None:
    """Return the result of `action`, or add its error to `problems`, under `key` if it names no setting itself."""
    try:
        return action()
    except ConfigError as error:
        problems.extend(error.problems)
    except QpipeError as error:
        problems.append(f"{key}: {error}" if key else str(error))
    return None


def _get_section(values: Mapping[str, Any], name: str) -> dict[str, Any]:
    section = values.get(name)
    return section if isinstance(section, dict) else {}


def _parse_data(section: Mapping[str, Any]) -> DataSettings:
    return DataSettings.parse(resolve_data_path(section), "data")


def _parse_model(section: Mapping[str, Any]) -> Source:
    values = resolve_model_path(section)
    _check_plugin_name("model", values, "loader", list(SOURCES.get_plugins()))
    return parse_model_settings(values)


def _parse_hardware(values: Mapping[str, Any]) -> HardwareSettings:
    _check_plugin_name("hardware", values, "name", list(HARDWARE.get_plugins()))
    return parse_hardware_settings(values)


def _check_plugin_name(group: str, values: Mapping[str, Any], key: str, plugin_names: list[str]) -> None:
    """Refuse `group=NAME` with a suggestion among both the group's files and its plug-ins."""
    option_names = {*list_options()[group], *plugin_names}
    name = values.get(key)
    if isinstance(name, str) and name not in option_names:
        raise ConfigError(f"{group}: there is no '{name}'. {format_suggestion(name, option_names)}")


def _check_strings(values: Mapping[str, Any]) -> list[str]:
    """Register the credentials among the settings for redaction, and refuse those that redaction has removed."""
    problems = []
    for key_path, text in iterate_strings(values):
        name = str(key_path[-1])
        register_setting(name, text)
        if has_masked_credential(text) or (text == MASK and is_credential_setting(name)):
            full_key = ".".join(map(str, key_path))
            problems.append(f"{full_key}: its password or token was saved as {MASK}. Set {full_key} again.")
    return problems


def _check_objective(objective_setting: Any, nodes: Sequence[dag.Node]) -> list[str]:
    problems = []
    node_names = [node.name for node in nodes]
    for name in objective.list_objective_names(objective_setting):
        node_name = name.partition(".")[0]
        if name in objective.ALIASES:
            if not any(node.stage.name == "validate" for node in nodes):
                problems.append(f"objective: '{name}' needs a `validate` node.")
        elif node_name not in node_names:
            suggestion = format_suggestion(node_name, [*objective.ALIASES, *node_names])
            problems.append(
                f"objective: must be accuracy, latency, size or node.metric, and there is no node '{node_name}'. "
                f"{suggestion}"
            )
    return problems


def _find_unmatched_removals(
    entries: Mapping[str, Any], recipes: Sequence[Recipe], overrides: Sequence[str]
) -> list[str]:
    """Return a problem for each node that is set to null although no recipe or earlier override defines it."""
    defined_names: set[str] = set()
    for recipe in recipes:
        defined_names.update(str(name) for name, entry in recipe.get_section("stages").items() if entry is not None)
    for override in overrides:
        key_parts = override.partition("=")[0].lstrip("+").split(".")
        if key_parts[0] == "stages" and len(key_parts) > 2:
            defined_names.add(key_parts[1])
    return [
        f"stages.{name}: null removes a node, but the recipe has none of that name. "
        f"{format_suggestion(name, defined_names)} To add a node with its default settings, write {{}}."
        for name, entry in entries.items()
        if entry is None and name not in defined_names
    ]
