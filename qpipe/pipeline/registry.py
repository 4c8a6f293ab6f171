"""Registers stages, and imports the modules of plug-ins."""

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, get_type_hints

from qpipe._utils.errors import ConfigError
from qpipe._utils.settings import Settings
from qpipe.pipeline.result import Result

STAGE_PACKAGE = "qpipe.stages"  # also the name of the entry point group

type StageFunction = Callable[[Any, Any], Result | None]
type Dependencies = Iterable[str] | Callable[[Any], Iterable[str]]


class Reads:
    """Marks a setting that names another node: `input: Annotated[str, Reads("onnx file")]`.

    Args:
        kinds: The kinds of result that the stage accepts. Without any, it accepts every kind.
    """

    def __init__(self, *kinds: str) -> None:
        self.kinds = kinds


@dataclass(frozen=True)
class Stage:
    """A stage's function and the options that `stage` documents."""

    name: str
    function: StageFunction
    settings: type[Settings]
    produces: str | Callable[[Any, str], str]
    depends_on: Dependencies
    cache: bool
    check: Callable[[Any, Any], None] | None

    def get_dependencies(self, settings: Settings) -> list[str]:
        """Return the names of the run's properties that enter the cache key of a node with `settings`."""
        return sorted(self.depends_on(settings) if callable(self.depends_on) else self.depends_on)

    @property
    def inputs(self) -> dict[str, Reads]:
        """The settings that name other nodes."""
        fields = self.settings.model_fields.items()
        return {name: marker for name, field in fields for marker in field.metadata if isinstance(marker, Reads)}


STAGES: dict[str, Stage] = {}


def stage[Function: StageFunction](
    name: str,
    *,
    produces: str | Callable[[Any, str], str] = "report",
    depends_on: Dependencies = ("data", "target"),
    cache: bool = True,
    check: Callable[[Any, Any], None] | None = None,
) -> Callable[[Function], Function]:
    """Return a decorator that registers `function(settings, context)`, whose first annotation is its Settings class.

    Args:
        name: The name that recipes give in `uses`.
        produces: The kind of its result, or a function of its settings and its input's kind that returns it.
        depends_on: What else enters its cache key, among "data", "target" and "machine", or a function of its
            settings that returns these names.
        cache: Whether its result may be reused.
        check: `check(settings, context)` is called once the model is loaded, to raise early for what would fail later.
    """

    def register_function(function: Function) -> Function:
        existing = STAGES.get(name)
        # The same module may register a name again, as a notebook cell or a reload does.
        if existing and existing.function.__module__ != function.__module__:
            raise ConfigError(f"stage '{name}' is already registered by {existing.function.__module__}.")
        dependencies = depends_on if callable(depends_on) else tuple(depends_on)
        settings_class = _get_settings_class(name, function)
        STAGES[name] = Stage(name, function, settings_class, produces, dependencies, cache, check)
        return function

    return register_function


def load_plugins(module_names: Iterable[str] = ()) -> None:
    """Import the built-in stages, the stages of installed entry points, and `module_names`.

    Raises:
        ConfigError: With a problem for each module that cannot be imported.
    """
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # as `python -m qpipe` does, so that `qpipe` finds the user's modules too
    invalidate_caches()
    for module_name in _find_built_in_modules():
        import_module(module_name)
    installed_names = [entry_point.module for entry_point in entry_points(group=STAGE_PACKAGE)]
    problems: list[str] = []
    for module_name in [*installed_names, *module_names]:
        try:
            import_module(module_name)
        except ConfigError as error:
            problems += error.problems
        except Exception as error:
            problems.append(f"plugins: importing '{module_name}' failed ({type(error).__name__}: {error}).")
    if problems:
        raise ConfigError(*problems)


@cache
def _find_built_in_modules() -> list[str]:
    """Return the modules of the stage package that register a stage. The others may import torch."""
    directory = Path(import_module(STAGE_PACKAGE).__path__[0])
    paths = [path for path in sorted(directory.glob("*.py")) if b"\n@stage(" in path.read_bytes()]
    return [f"{STAGE_PACKAGE}.{path.stem}" for path in paths]


def _get_settings_class(name: str, function: StageFunction) -> type[Settings]:
    first_parameter = next(iter(inspect.signature(function).parameters), "")
    annotation = get_type_hints(function).get(first_parameter)
    if not (isinstance(annotation, type) and issubclass(annotation, Settings)):
        raise ConfigError(f"stage '{name}': annotate its first parameter with a subclass of qpipe.Settings.")
    return annotation
