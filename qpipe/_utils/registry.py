"""The lookup by name that every kind of plug-in shares."""

import pkgutil
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import entry_points

from qpipe._utils.errors import ConfigError, QpipeError, format_suggestion


class Registry[Plugin: type]:
    """The classes of one kind of plug-in, by name.

    The first lookup imports each subpackage of `package`, and each entry point in the group of the same name.
    With `sets_name`, a registered class gets its name as the attribute `name`.
    """

    def __init__(self, kind: str, package: str, sets_name: bool = True) -> None:
        self._kind = kind
        self._package = package
        self._sets_name = sets_name
        self._plugins: dict[str, Plugin] = {}
        self._is_discovered = False

    def register[Registered: type](self, name: str) -> Callable[[Registered], Registered]:
        """Return a class decorator that registers its class as `name`."""

        def register_class(plugin: Registered) -> Registered:
            self._discover_plugins()
            existing = self._plugins.get(name)
            # The same module may register a name again, as a notebook cell or a reload does.
            if existing and existing.__module__ != plugin.__module__:
                raise ConfigError(f"{self._kind} '{name}' is already registered by {existing.__module__}.")
            if self._sets_name:
                plugin.name = name  # type: ignore[attr-defined]
            self._plugins[name] = plugin  # type: ignore[assignment]
            return plugin

        return register_class

    def get_plugin(self, name: str) -> Plugin:
        """Return the class registered as `name`, or raise QpipeError with the nearest name."""
        plugins = self.get_plugins()
        if name not in plugins:
            raise QpipeError(f"Unknown {self._kind} '{name}'. {format_suggestion(name, plugins)}")
        return plugins[name]

    def get_plugins(self) -> dict[str, Plugin]:
        """Return every registered class by name."""
        self._discover_plugins()
        return dict(self._plugins)

    def _discover_plugins(self) -> None:
        if self._is_discovered:
            return
        self._is_discovered = True
        for module in pkgutil.iter_modules(import_module(self._package).__path__):
            if module.ispkg:
                import_module(f"{self._package}.{module.name}")
        for entry_point in entry_points(group=self._package):
            import_module(entry_point.module)
