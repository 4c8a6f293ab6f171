"""Reads a sweep's plan from Hydra's configuration, and completes that configuration before the first trial."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Transformer, ValueType
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, flag_override

from qpipe._utils.errors import ConfigError
from qpipe._utils.secrets import redact_secrets, register_setting
from qpipe.cli.config import import_plugins
from qpipe.cli.sweep_directory import FORMAT_VERSION, SweepRecord
from qpipe.pipeline import tracking
from qpipe.pipeline.compose import resolve_config
from qpipe.pipeline.interpolations import find_environment_interpolations, record_environment_reads
from qpipe.pipeline.recipes import read_recipe_chain
from qpipe.pipeline.registry import STAGES
from qpipe.pipeline.saved_config import iterate_strings
from qpipe.report import objective
from qpipe.tasks.registry import get_metrics

_DEFAULT_SUBDIRECTORY = "${hydra.job.num}"
_SUBDIRECTORY_RESOLVER = "qpipe_trial_directory"
_ENVIRONMENT_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")


def get_mode_overrides(arguments: Sequence[str]) -> list[str]:
    """Return the override to put before the command line `arguments` if their recipe sets `hydra.mode`.

    Hydra reads the mode only from the primary config and the command line, and refuses a recipe that changes it.
    """
    values = dict(argument.partition("=")[::2] for argument in arguments)
    if "hydra.mode" in values or "+recipe" not in values:
        return []
    for recipe in reversed(read_recipe_chain(values["+recipe"]) or []):
        if mode := recipe.get_section("hydra").get("mode"):
            return [f"hydra.mode={mode}"]
    return []


def prepare_sweep(config: DictConfig) -> SweepRecord:
    """Check the sweep's objective, configure its sweeper, and return its record.

    Args:
        config: The configuration that Hydra gives to `on_multirun_start`. It is modified.

    Raises:
        ConfigError: If a plug-in cannot be imported, or the objective is unusable.
    """
    register_secrets(config)
    # A plug-in's task declares the directions of its metrics.
    if problems := import_plugins(get_plugin_modules(config)):
        raise ConfigError(*problems)
    objective_names = objective.list_objective_names(config.get("objective"))
    _check_objectives(objective_names, config)
    overrides = _get_raw_value(config.hydra.overrides, "task")
    parsed_overrides = OverridesParser.create().parse_overrides(overrides)
    _register_swept_credentials(parsed_overrides)
    trial_count = _count_trials(config.hydra.sweeper, overrides)
    record = SweepRecord(
        format_version=FORMAT_VERSION,
        status="running",
        started=time.time(),
        overrides=[redact_secrets(override) for override in overrides],
        objective=objective_names,
        directions=_choose_directions(objective_names, config.hydra.sweeper),
        constant_keys=[override.key_or_group for override in parsed_overrides if not override.is_sweep_override()],
        trial_count=trial_count,
        max_job_count=_get_max_job_count(config.hydra, trial_count),
        metrics=get_metrics(),
    )
    with flag_override(config.hydra, "readonly", False):
        if _is_optuna(config.hydra.sweeper):
            _configure_optuna(config.hydra, record.directions)
        _hide_secrets_from_sweeper(config.hydra)
        _redact_subdirectories(config.hydra)
    return record


def get_plugin_modules(config: DictConfig) -> Any:
    """Return the `plugins` setting as plain data."""
    return resolve_config(OmegaConf.create({"plugins": config.get("plugins")}, parent=config))["plugins"]


def get_tracking_settings(config: DictConfig) -> tracking.TrackingSettings | None:
    """Return the `tracking` section, or None if it is invalid. Each trial then reports the problem itself."""
    try:
        return tracking.TrackingSettings.parse(resolve_config(config.tracking))
    except ConfigError, AttributeError:
        return None


def register_secrets(config: DictConfig) -> None:
    """Make `redact_secrets` in this process know the credentials in `config`, and the variables that it reads."""
    _register_credentials(config)
    find_environment_interpolations(config)


def get_trial_name(overrides: Sequence[str], constant_keys: Sequence[str]) -> str:
    """Return the `overrides` in which a trial differs from the others, without secrets."""
    parts = []
    for override in overrides:
        # Keys are compared, since Hydra spells a value anew for each trial.
        key = override.partition("=")[0].lstrip("+~")
        if key not in constant_keys:
            parts.append(redact_secrets(override).lstrip("+").removeprefix("stages."))
    return " ".join(parts)


def count_parallel_jobs(launcher: DictConfig, max_job_count: int | None) -> int:
    """Return how many trials run at once on this machine. Call this in the launcher's process for a trial."""
    if _get_class_name(launcher) != "RayLauncher":
        return max_job_count or 1

    import ray

    context = ray.get_runtime_context()
    node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    task_counts = [
        int(node["Resources"][name] / amount)
        for name, amount in context.get_assigned_resources().items()
        if amount and name in node["Resources"]
    ]
    return max(1, min([*task_counts, max_job_count] if max_job_count else task_counts, default=1))


def _check_objectives(objective_names: Sequence[str], config: DictConfig) -> None:
    """Refuse an objective that would tune on the validation images, or a search that has no objective."""
    if not objective_names and _is_optuna(config.hydra.sweeper):
        raise ConfigError("objective: a search needs one, such as objective=accuracy or objective=[accuracy,latency].")
    nodes = _get_raw_value(config, "stages")
    problems = []
    for name in objective_names:
        node_name, _, metric_name = str(name).partition(".")
        node = nodes.get(node_name) if isinstance(nodes, dict) else None
        stage = STAGES.get(str(node.get("uses", node_name))) if isinstance(node, dict) else None
        # Which images a user's stage measures on is unknown.
        if stage is None or not stage.function.__module__.startswith("qpipe."):
            continue
        is_replaced = stage.name == "validate" and objective.has_selection_score(metric_name)
        if objective.is_validation_score(metric_name) and not is_replaced:
            problems.append(
                f"objective: '{name}' is measured on the validation images, which give each trial's verdict, so a "
                "sweep must not tune on it. Use objective=accuracy, which is measured on training images."
            )
    if problems:
        raise ConfigError(*problems)


def _choose_directions(objective_names: Sequence[str], sweeper: DictConfig) -> list[str]:
    """Return the user's hydra.sweeper.direction, or else the direction of each objective's metric."""
    setting = sweeper.get("direction")
    # Optuna's own default is an enum member, whereas the user's value is a string or a list.
    if not isinstance(setting, str) and not OmegaConf.is_list(setting):
        return [objective.get_direction(str(name)) for name in objective_names]
    directions = [getattr(direction, "name", direction) for direction in objective.list_objective_names(setting)]
    if len(directions) != len(objective_names):
        raise ConfigError(
            f"hydra.sweeper.direction: it has {len(directions)} values, but `objective` has {len(objective_names)}."
        )
    return directions


def _count_trials(sweeper: DictConfig, overrides: Sequence[str]) -> int | None:
    """Return the number of trials that the sweeper will launch at most, or None if that is unknown."""
    if _is_optuna(sweeper):
        return int(sweeper.n_trials)
    if _get_class_name(sweeper) != "BasicSweeper":
        return None
    parameters = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    try:
        value_counts = {
            override.get_key_element(): len(list(override.sweep_iterator())) if override.is_sweep_override() else 1
            for override in OverridesParser.create().parse_overrides([*parameters, *overrides])
        }
    except HydraException:  # a glob needs the sweeper's config loader
        return None
    return math.prod(value_counts.values())


def _get_max_job_count(hydra: DictConfig, trial_count: int | None) -> int | None:
    """Return the most trials that can run at once, or None if only Ray's resources limit that."""
    launcher_name = _get_class_name(hydra.launcher)
    if launcher_name not in ("JoblibLauncher", "RayLauncher"):
        return 1
    batch_size = hydra.sweeper.get("n_jobs" if _is_optuna(hydra.sweeper) else "max_batch_size")
    limits = [trial_count, batch_size]
    if launcher_name == "JoblibLauncher":
        from joblib import effective_n_jobs

        limits.append(effective_n_jobs(hydra.launcher.n_jobs))
    return min((limit for limit in limits if limit and limit > 0), default=None)


def _configure_optuna(hydra: DictConfig, directions: list[str]) -> None:
    hydra.sweeper.direction = directions
    # Hydra composes each trial anew from the overrides, and refuses a trial whose sweeper differs from this one.
    hydra.overrides.hydra.append(f"hydra.sweeper.direction=[{','.join(directions)}]")


def _hide_secrets_from_sweeper(hydra: DictConfig) -> None:
    """Move the constant overrides that hold a secret to the list that Hydra adds to every trial by itself.

    Optuna writes the overrides that it is given to its database.
    """
    visible_overrides = []
    for override in _get_raw_value(hydra.overrides, "task"):
        has_secret = redact_secrets(override) != override
        if has_secret and not OverridesParser.create().parse_override(override).is_sweep_override():
            hydra.overrides.hydra.append(override)
        else:
            visible_overrides.append(override)
    hydra.overrides.task = visible_overrides


def _redact_subdirectories(hydra: DictConfig) -> None:
    """Make a custom hydra.sweep.subdir, which may spell out a trial's overrides, resolve to a name without secrets."""
    template = _get_raw_value(hydra.sweep, "subdir")
    if template != _DEFAULT_SUBDIRECTORY:
        OmegaConf.register_resolver(_SUBDIRECTORY_RESOLVER, partial(_resolve_subdirectory, template), replace=True)
        hydra.overrides.hydra.append(f"hydra.sweep.subdir=${{{_SUBDIRECTORY_RESOLVER}:}}")


def _resolve_subdirectory(template: str, *, _root_: DictConfig, _parent_: DictConfig) -> str:
    _register_credentials(_root_)
    with record_environment_reads():
        name = OmegaConf.create({"subdir": template}, parent=_parent_).subdir
    # Hydra would resolve a remaining `${oc.env:NAME}` to the secret again.
    return _ENVIRONMENT_REFERENCE.sub(r"\1", redact_secrets(str(name)))


def _register_credentials(config: DictConfig) -> None:
    for key_path, text in iterate_strings(OmegaConf.to_container(config, resolve=False)):
        register_setting(str(key_path[-1]), text)


def _register_swept_credentials(overrides: Sequence[Override]) -> None:
    """Register the values of sweep overrides, which Hydra leaves out of the sweep's own configuration."""
    for override in overrides:
        if override.is_choice_sweep() and override.value_type != ValueType.GLOB_CHOICE_SWEEP:
            for value in override.sweep_iterator(Transformer.encode):
                register_setting(override.key_or_group.rpartition(".")[2], str(value).strip("'\""))


def _get_raw_value(config: DictConfig, key: str) -> Any:
    """Return `config[key]` as plain data with its interpolations unresolved, or None if the key is absent."""
    values = OmegaConf.to_container(config, resolve=False)
    assert isinstance(values, Mapping)
    return values.get(key)


def _is_optuna(sweeper: DictConfig) -> bool:
    return _get_class_name(sweeper) == "OptunaSweeper"


def _get_class_name(plugin: DictConfig) -> str:
    return str(plugin._target_).rpartition(".")[2]
