"""The `goal` section: what the user asks of the result, for a recipe to pass on to its stages."""

import copy
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException
from pydantic import Field

from qpipe._utils.settings import Settings
from qpipe.pipeline.recipes import Recipe

_PROBE_VALUE = 0.123456789  # any value that no goal has


class GoalSettings(Settings):
    max_drop: Annotated[float, Field(ge=0)] | Literal["auto"] = Field(
        default="auto",
        description="The largest allowed drop of the task's score; `auto` is the metric's own, 0.01 for most.",
    )
    timeout_minutes: float = Field(
        default=30, gt=0, description="The time after which a search delivers its best result."
    )
    max_latency_ms: float | None = Field(
        default=None, gt=0, description="The largest allowed latency of the exported file."
    )
    max_size_mb: float | None = Field(default=None, gt=0, description="The largest allowed size of the exported file.")


def find_unread_goals(config: DictConfig, recipes: Sequence[Recipe], overrides: Sequence[str]) -> list[str]:
    """Return a problem for each goal that the user has set and that no node reads.

    Args:
        config: The composed configuration, with its interpolations unresolved.
        recipes: The selected recipe and those that it inherits. A built-in recipe's goal is only a default, which a
            node's own setting may replace.
        overrides: The command line's overrides.
    """
    if not isinstance(config.get("goal"), DictConfig):
        return []
    defaults = GoalSettings().model_dump()
    set_keys = {override.partition("=")[0].lstrip("+") for override in overrides}
    for recipe in recipes:
        if recipe.is_built_in:
            defaults.update(recipe.get_section("goal"))
        else:
            set_keys.update(f"goal.{name}" for name in recipe.get_section("goal"))
    problems = []
    for name in GoalSettings.model_fields:
        value = config.goal.get(name)
        is_set = value is not None and (f"goal.{name}" in set_keys or value != defaults[name])
        if is_set and not _is_goal_read(config, name):
            problems.append(
                f"goal.{name}: it is set to {value}, but no node of this recipe reads it. Remove it, or pass it to a "
                f"node's setting as ${{goal.{name}}}."
            )
    return problems


def _is_goal_read(config: DictConfig, name: str) -> bool:
    """Return whether the resolved nodes change with the goal, which covers every form of interpolation."""
    probe_config = copy.deepcopy(config)
    with read_write(probe_config):
        probe_config.goal[name] = _PROBE_VALUE
    try:
        return _resolve_nodes(probe_config) != _resolve_nodes(config)
    except OmegaConfBaseException:
        return True


def _resolve_nodes(config: DictConfig) -> Any:
    nodes = config.get("stages")
    return OmegaConf.to_container(nodes, resolve=True) if OmegaConf.is_config(nodes) else None
