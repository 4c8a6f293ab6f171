"""The part of a node's cache key that its settings decide: their values, and the files and code that they name."""

import contextlib
import hashlib
import inspect
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel

from qpipe.pipeline.code_digests import describe_code, is_user_code, read_module_source
from qpipe.pipeline.dag import Node
from qpipe.pipeline.fingerprints import compute_content_digest, compute_digest

_MAX_PATH_LENGTH = 4096


class NamedFiles:
    """The files and directories that a node's settings name, as Path or as plain string.

    A path that the node itself creates, such as a callback's log, is an output. It enters the key only once something
    else has changed it.
    """

    def __init__(self, node: Node, cache_directory: Path, run_directory: Path) -> None:
        self._record_directory = cache_directory / "outputs"
        self._own_directories = [cache_directory.resolve(), run_directory.resolve()]
        self._node_name = node.name
        self._output_paths: list[Path] = []
        self._digests: dict[str | Path, str | None] = {}
        values = node.settings.model_dump(by_alias=True, exclude=set(node.stage.inputs))
        # The strings of built-in settings are mostly layer and option names, which a directory may match by chance.
        is_free_form = is_user_code(type(node.settings).__module__)
        for value, may_be_directory in _iterate_names(values, is_free_form):
            self._digests[value] = self._compute_input_digest(value, may_be_directory)

    def replace_paths(self, value: Any) -> Any:
        """Return the plain data `value` with each input's content hash instead of its Path, or beside its name."""
        if isinstance(value, Mapping):
            return {str(key): self.replace_paths(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.replace_paths(item) for item in value]
        if isinstance(value, Path):
            return self._digests.get(value) or str(value)
        if isinstance(value, str) and self._digests.get(value):
            return [value, self._digests[value]]
        return value

    def record_outputs(self) -> None:
        """After the node has run, record the state of the named paths that it has created or written again."""
        for path in self._output_paths:
            with contextlib.suppress(OSError):
                if path.exists():
                    self._record_directory.mkdir(parents=True, exist_ok=True)
                    self._get_record_path(path).write_text(_compute_state_digest(path))

    def _compute_input_digest(self, value: str | Path, may_be_directory: bool) -> str | None:
        path = Path(os.path.expanduser(value))  # noqa: PTH111  (Path.expanduser raises for an unknown user)
        if not path.exists():
            self._output_paths.append(path)
            return None
        if path.is_dir():
            holds_own_files = any(own.is_relative_to(path.resolve()) for own in self._own_directories)
            if holds_own_files or not may_be_directory:
                return None
        elif not path.is_file():  # a device or a pipe
            return None
        record_path = self._get_record_path(path)
        if record_path.exists() and record_path.read_text() == _compute_state_digest(path):
            self._output_paths.append(path)
            return None
        try:
            # A directory that a string names may be a whole dataset, so its files are not read.
            is_read = isinstance(value, Path) or path.is_file()
            return compute_content_digest(path) if is_read else _compute_state_digest(path)
        except PermissionError:
            return None

    def _get_record_path(self, path: Path) -> Path:
        return self._record_directory / hashlib.sha256(os.fsencode(f"{self._node_name} {path.resolve()}")).hexdigest()


def describe_settings(node: Node, named_files: NamedFiles) -> list[Any]:
    """Return plain data that differs between two nodes of one stage whenever their results may differ."""
    settings = node.settings
    values = settings.model_dump(by_alias=True, exclude=set(node.stage.inputs))
    for name, field in type(settings).model_fields.items():
        # pydantic does not convert a default, so `seconds: float = 0` is 0 where the same value, when set, is 0.0.
        if type(values.get(name)) is int and _is_float_annotation(field.annotation):
            values[name] = float(values[name])
    definitions = [node.stage.function, type(settings)]
    if node.stage.cache:  # otherwise the node always runs, and its readers are keyed by its output
        definitions += _iterate_targets(values)
    return [
        named_files.replace_paths(values),
        sorted(settings.model_fields_set & find_unset_sensitive_fields(type(settings), node.stage.function)),
        [_describe_nested_fields_set(value) for _, value in settings],
        settings.get_cache_key(),
        describe_code(definitions),
    ]


def find_unset_sensitive_fields(settings_class: type[BaseModel], function: Any = None) -> set[str]:
    """Return the fields for which being set to the default may differ from being unset.

    Code can tell these apart only through pydantic's `model_fields_set` and `exclude_unset`, so the modules of the
    class and of the function are searched for those.

    Args:
        settings_class: The class of a section or a node.
        function: The node's stage function.
    """
    module_names = {base.__module__ for base in inspect.getmro(settings_class) if issubclass(base, BaseModel)}
    module_names.discard(BaseModel.__module__)
    if function:
        module_names.add(function.__module__)
    names = set()
    for module_name in module_names:
        source = read_module_source(module_name)
        if is_user_code(module_name):
            if not source or b"model_fields_set" in source or b"exclude_unset" in source:
                return set(settings_class.model_fields)
        elif b"model_fields_set" in source:  # built-in code names each field that it tests
            names |= {name for name in settings_class.model_fields if f'"{name}"'.encode() in source}
    return names


def _is_float_annotation(annotation: Any) -> bool:
    """Return whether `annotation` accepts a float and has no integer alternative."""
    types = set()
    pending_annotations = [annotation]
    while pending_annotations:
        part = pending_annotations.pop()
        if get_origin(part) in (Annotated, UnionType):
            pending_annotations += get_args(part)
        elif part in (int, float):
            types.add(part)
    return types == {float}


def _describe_nested_fields_set(value: Any) -> Any:
    """Return the set fields of each nested settings object. It is an overlay, whose unset fields are inherited."""
    if isinstance(value, BaseModel):
        return [sorted(value.model_fields_set), [_describe_nested_fields_set(item) for _, item in value]]
    if isinstance(value, Mapping):
        return [_describe_nested_fields_set(item) for item in value.values()]
    if isinstance(value, list | tuple):
        return [_describe_nested_fields_set(item) for item in value]
    return None


def _iterate_names(value: Any, is_free_form: bool) -> Iterator[tuple[str | Path, bool]]:
    """Yield each value that may be a path, and whether it may be a directory's."""
    if isinstance(value, Mapping):
        for item in value.values():
            yield from _iterate_names(item, is_free_form or "_target_" in value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_names(item, is_free_form)
    elif isinstance(value, Path):
        yield value, True
    elif isinstance(value, str) and 0 < len(value) < _MAX_PATH_LENGTH and "\0" not in value:
        yield value, is_free_form


def _iterate_targets(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        if isinstance(value.get("_target_"), str):
            yield value["_target_"]
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_targets(item)


def _compute_state_digest(path: Path) -> str:
    """Return a hash of the names, sizes and modification times of a file, or of the files below a directory."""
    states = []
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and "__pycache__" not in file.parts:
            status = file.stat()
            states.append([file.relative_to(path).as_posix(), status.st_size, status.st_mtime_ns])
    return compute_digest(states)
