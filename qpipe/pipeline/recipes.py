"""Finds and reads recipe files."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from qpipe._utils.errors import QpipeError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has `conf` and `recipes` inside the package, and a checkout has them beside it.
_RESOURCE_DIRECTORY = _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "conf").is_dir() else _PACKAGE_DIRECTORY.parent
CONFIG_DIRECTORY = _RESOURCE_DIRECTORY / "conf"
_BUILT_IN_RECIPE_DIRECTORY = _RESOURCE_DIRECTORY / "recipes"


@dataclass(frozen=True)
class Recipe:
    """One recipe file, without what it inherits."""

    path: Path
    values: dict[str, Any]  # with interpolations unresolved

    @property
    def is_built_in(self) -> bool:
        return self.path.parent == _BUILT_IN_RECIPE_DIRECTORY

    def get_section(self, name: str) -> dict[str, Any]:
        """Return the mapping under the top-level key `name`, or an empty one."""
        section = self.values.get(name)
        return section if isinstance(section, dict) else {}


def find_recipe_files() -> dict[str, Path]:
    """Return the recipe files by name. One in the user's ./recipes replaces the built-in one of that name."""
    directories = (_BUILT_IN_RECIPE_DIRECTORY, Path.cwd() / "recipes")
    return {path.stem: path for directory in directories for path in sorted(directory.glob("[!.]*.y*ml"))}


def read_recipe(path: Path) -> Recipe:
    """Read a recipe file, or raise QpipeError.

    A node that is written as `null` is removed. One with nothing after its colon has no settings of its own.
    """
    try:
        config = OmegaConf.load(path)
        if not isinstance(config, DictConfig):
            raise ValueError("it must be a mapping")
        values: Any = OmegaConf.to_container(config)
        recipe = Recipe(path, values)
        nodes = recipe.get_section("stages")
        if None in nodes.values():
            removed_names = set(_iterate_explicit_nulls(path))
            nodes.update({name: {} for name, node in nodes.items() if node is None and name not in removed_names})
    except (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError, RecursionError) as error:
        raise QpipeError(f"'{path}' cannot be read: {error}") from None
    # A run's config.yaml has every setting, and the default groups would add keys of another source or format.
    if "defaults" not in values and "loader" in recipe.get_section("model") and "format" in recipe.get_section("data"):
        values["defaults"] = [{"override /model": None}, {"override /data": None}]
    return recipe


def read_recipe_chain(name: str) -> list[Recipe] | None:
    """Return the recipes that `name` inherits and then itself, or None if one of them is not a readable recipe file."""
    return _read_chain(name, find_recipe_files(), frozenset())


def read_purpose(path: Path) -> str:
    """Return the comment with which a recipe file starts."""
    comment_lines = []
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        if not line.startswith("#"):
            break
        comment_lines.append(line[1:].strip())
    return "\n".join(comment_lines)


def _read_chain(name: str, paths: dict[str, Path], visited_names: frozenset[str]) -> list[Recipe] | None:
    if name not in paths or name in visited_names:
        return None
    try:
        recipe = read_recipe(paths[name])
    except QpipeError:
        return None
    chain = []
    for entry in recipe.values.get("defaults") or ():
        if isinstance(entry, dict) and all(str(key).startswith("override ") for key in entry):
            continue
        if entry != "_self_":
            inherited_recipes = _read_chain(str(entry), paths, visited_names | {name})
            if inherited_recipes is None:
                return None
            chain += inherited_recipes
    return [*chain, recipe]


def _iterate_explicit_nulls(path: Path) -> Iterator[str]:
    """Yield the nodes whose value is spelled out. A loaded document has None for both `name: null` and `name:`."""
    document: Any = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    for section_key, section in document.value:
        if section_key.value == "stages":
            yield from (key.value for key, node in section.value if node.value)
