"""Digests of the code that a result depends on: qpipe's, the libraries' and the user's."""

import importlib.util
import inspect
import os
import platform
import site
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from qpipe.pipeline import source_files
from qpipe.pipeline.fingerprints import compute_content_digest, compute_digest

# The distributions whose versions enter every cache key, by import name.
_LIBRARIES = (
    "numpy",
    "onnx",
    "onnx_ir",
    "onnxruntime",
    "onnxscript",
    "openvino",
    "PIL",
    "safetensors",
    "scipy",
    "timm",
    "torch",
    "torchvision",
)
_DISTRIBUTION_NAMES = {"PIL": "pillow"}
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# Code without a file is described partly by object identities, which mean nothing in another process.
_PROCESS_NONCE = os.urandom(16).hex()


@cache
def compute_environment_digest() -> str:
    """Return a hash of qpipe's source, and of the versions of Python and the libraries."""
    versions = {name: _get_version(_DISTRIBUTION_NAMES.get(name, name)) for name in _LIBRARIES}
    return compute_digest([compute_content_digest(_PACKAGE_DIRECTORY, "*.py"), platform.python_version(), versions])


def is_user_code(module_name: str) -> bool:
    """Return whether `compute_environment_digest` does not cover the module."""
    top_name = module_name.partition(".")[0]
    return top_name not in ("qpipe", "pydantic", *_LIBRARIES) and top_name not in sys.stdlib_module_names


def describe_code(definitions: Iterable[Any]) -> dict[str, Any]:
    """Return plain data that changes whenever the user's code behind `definitions` does.

    It covers the package of each definition and whatever that imports, as this process has loaded it or would load it.
    Nothing is imported. It is empty for qpipe's and the libraries' own definitions.

    Args:
        definitions: Classes, functions, or dotted names such as the value of `_target_`.
    """
    descriptions: dict[str, Any] = {}
    for definition in definitions:
        for part in inspect.getmro(definition) if isinstance(definition, type) else [definition]:
            _describe_definition(part, descriptions)
    return dict(sorted(descriptions.items()))


def read_module_source(module_name: str) -> bytes:
    """Return the source of a module, or nothing if it has no file."""
    path = _find_source_file(module_name)
    return source_files.read_source(module_name, path) if path else b""


def _describe_definition(definition: Any, descriptions: dict[str, Any]) -> None:
    name = definition if isinstance(definition, str) else getattr(definition, "__module__", None)
    if not name or not is_user_code(name):
        return
    top_name = name.partition(".")[0]
    top_module = sys.modules.get(top_name)
    if top_module and not hasattr(top_module, "__path__") and not _find_source_file(top_name):
        _describe_interactive_definition(definition, top_module, descriptions)
        return
    spec = _find_spec(top_name)
    if spec and _is_installed(spec):
        descriptions[top_name] = _compute_installed_package_digest(top_name)
        return
    _describe_import(name, descriptions)
    # A package may import any of its modules by a computed name.
    for module_name, path in _list_package_modules(spec):
        if module_name not in descriptions:
            descriptions[module_name] = _describe_module(module_name, path)


def _describe_interactive_definition(definition: Any, module: ModuleType, descriptions: dict[str, Any]) -> None:
    """Describe a definition from a notebook or a prompt by its loaded code, and by the modules that it can use."""
    if isinstance(definition, str):
        definition = vars(module).get(definition.split(".")[:2][-1])
    key = f"{module.__name__}:{getattr(definition, '__qualname__', '')}"
    descriptions[key] = [_PROCESS_NONCE, source_files.describe_value(definition)]
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    for function in filter(inspect.isfunction, members):
        for value in source_files.get_referenced_globals(function).values():
            origin = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
            if isinstance(origin, str):
                _describe_import(origin, descriptions)


def _describe_import(dotted_name: str, descriptions: dict[str, Any]) -> None:
    """Describe each module along `dotted_name`, and recursively the modules that these import."""
    parts = dotted_name.split(".")
    if not parts[0] or not is_user_code(dotted_name):
        return
    top_spec = _find_spec(parts[0])
    if top_spec and _is_installed(top_spec):
        descriptions.setdefault(parts[0], _get_package_versions(parts[0]))
        return
    for length in range(1, len(parts) + 1):
        module_name = ".".join(parts[:length])
        imports_key = f"{module_name} imports"
        path = None if imports_key in descriptions else _find_source_file(module_name)
        if path is None:
            continue
        descriptions[module_name] = _describe_module(module_name, path)
        descriptions[imports_key] = True  # ends the recursion at an import cycle
        if path.suffix == ".py":
            package = module_name if path.name == "__init__.py" else module_name.rpartition(".")[0]
            for imported_name in source_files.list_imports(source_files.read_source(module_name, path), package):
                _describe_import(imported_name, descriptions)


def _describe_module(module_name: str, path: Path) -> str:
    source = source_files.read_source(module_name, path)
    return compute_digest([source.hex(), source_files.find_differences(module_name, path)])


def _find_spec(module_name: str) -> ModuleSpec | None:
    """Return the spec that importing `module_name` uses or would use, without importing its parents."""
    if module_name in sys.modules:
        return getattr(sys.modules[module_name], "__spec__", None)
    parent_name, _, own_name = module_name.rpartition(".")
    if not parent_name:
        return importlib.util.find_spec(module_name)
    parent_spec = _find_spec(parent_name)
    if parent_spec is None or not parent_spec.submodule_search_locations:
        return None
    search_path = list(parent_spec.submodule_search_locations)
    spec = PathFinder.find_spec(own_name, search_path)
    if spec and spec.origin is None:  # a namespace package, whose own search path would follow sys.path
        spec.submodule_search_locations = [str(Path(directory, own_name)) for directory in search_path]
    return spec


def _find_source_file(module_name: str) -> Path | None:
    if module_name in sys.modules:
        origin = getattr(sys.modules[module_name], "__file__", None)
    else:
        spec = _find_spec(module_name)
        origin = spec.origin if spec else None
    return Path(origin) if origin and Path(origin).is_file() else None


def _list_package_modules(spec: ModuleSpec | None) -> Iterator[tuple[str, Path]]:
    if spec is None:
        return
    for directory in map(Path, spec.submodule_search_locations or ()):
        for path in sorted(directory.rglob("*.py")):
            parts = path.relative_to(directory).with_suffix("").parts
            if all(part.isidentifier() for part in parts):
                yield ".".join([spec.name, *parts]).removesuffix(".__init__"), path


def _get_locations(spec: ModuleSpec) -> list[Path]:
    if spec.submodule_search_locations:
        return [Path(location) for location in spec.submodule_search_locations]
    return [Path(spec.origin)] if spec.origin else []


def _is_installed(spec: ModuleSpec) -> bool:
    site_directories = [*site.getsitepackages(), site.getusersitepackages()]
    locations = _get_locations(spec)
    return any(location.is_relative_to(directory) for location in locations for directory in site_directories)


@cache
def _compute_installed_package_digest(top_name: str) -> str:
    spec = _find_spec(top_name)
    locations = _get_locations(spec) if spec else []
    return compute_digest([compute_content_digest(location, "*.py") for location in locations])


@cache
def _get_package_versions(top_name: str) -> list[str | None]:
    version = _get_version(top_name)
    if version:  # the usual case, which avoids reading every distribution's file list
        return [version]
    return [_get_version(name) for name in sorted(_get_distributions_by_package().get(top_name, ()))]


@cache
def _get_distributions_by_package() -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())


def _get_version(distribution_name: str) -> str | None:
    try:
        return metadata.version(distribution_name)
    except metadata.PackageNotFoundError:
        return None
