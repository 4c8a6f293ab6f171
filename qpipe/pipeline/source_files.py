"""Reads a module's source file, and finds where the module that this process has loaded differs from it.

The two differ after an edit without a reload, after a reload from outdated bytecode, and after an assignment from
outside the module. The loaded code is what runs, so a cache key must describe it.
"""

import ast
import contextlib
import importlib.util
import inspect
import struct
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from qpipe.pipeline.fingerprints import compute_digest

_MISSING = object()
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes)


@dataclass(frozen=True)
class _Snapshot:
    identity: object  # the module's spec, which a reload replaces
    source: bytes
    outdated_bytecode_header: bytes | None


@dataclass(frozen=True)
class _ParsedSource:
    tree: ast.Module
    code_digests: frozenset[str]
    assignment_counts: Counter[str]  # by variable or attribute name


_snapshots: dict[str, _Snapshot] = {}


def read_source(module_name: str, path: Path) -> bytes:
    """Return the module's source. For a loaded module, that is the file's content when it was first asked for."""
    module = sys.modules.get(module_name)
    return _get_snapshot(module, path).source if module else path.read_bytes()


def list_imports(source: bytes, package: str) -> list[str]:
    """Return the absolute names that `source` imports anywhere, within `package`. Some may not be modules."""
    names = []
    for node in ast.walk(_parse_source(source).tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = _resolve_import(node, package)
            names += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
    return names


def find_differences(module_name: str, path: Path) -> list[Any]:
    """Return plain data for each function and constant of a loaded module that its source does not give."""
    module = sys.modules.get(module_name)
    # Another loader may rewrite the code, as pytest's does.
    if module is None or type(getattr(module, "__loader__", None)) is not SourceFileLoader:
        return []
    snapshot = _get_snapshot(module, path)
    parsed_source = _parse_source(snapshot.source)
    differences: list[Any] = []
    if snapshot.outdated_bytecode_header:
        differences.append(snapshot.outdated_bytecode_header.hex())
    for function in _iterate_functions(module, module, set()):
        code_digest = compute_code_digest(function.__code__)
        if code_digest not in parsed_source.code_digests:
            differences.append([function.__qualname__, code_digest])
    differences += _find_changed_values(module, parsed_source.tree.body, parsed_source.assignment_counts)
    return differences


def describe_value(value: Any, visited_ids: set[int] | None = None) -> Any:
    """Return plain data that changes when `value` does: a constant, a container, a function or a class.

    A function counts by its code, its defaults, its closure and the globals that it names. Any other object counts by
    its identity and its `repr`.
    """
    if isinstance(value, _SCALAR_TYPES):
        return repr(value)
    if isinstance(value, ModuleType):
        return value.__name__
    visited_ids = set() if visited_ids is None else visited_ids
    if id(value) in visited_ids:
        return "(visited)"
    if isinstance(value, tuple | list):
        visited_ids = visited_ids | {id(value)}
        return [describe_value(item, visited_ids) for item in value]
    if isinstance(value, dict):
        return describe_value([*value.items()], visited_ids | {id(value)})
    if isinstance(value, staticmethod | classmethod | property):
        return describe_value(_unwrap_function(value), visited_ids)
    if not isinstance(value, type | FunctionType):
        return [id(value), repr(value)]
    visited_ids.add(id(value))
    if isinstance(value, type):
        if getattr(sys.modules.get(value.__module__), "__file__", None):
            methods = [_unwrap_function(member) for member in vars(value).values()]
            code_digests = [compute_code_digest(method.__code__) for method in methods if inspect.isfunction(method)]
            return [value.__qualname__, code_digests]
        members = {name: member for name, member in vars(value).items() if _is_own_member(name, member)}
        return describe_value([value.__bases__, members], visited_ids)
    parts: list[Any] = [compute_code_digest(value.__code__), value.__defaults__, value.__kwdefaults__]
    if "__file__" not in value.__globals__:
        parts += [inspect.getclosurevars(value).nonlocals, get_referenced_globals(value)]
    return describe_value(parts, visited_ids)


def get_referenced_globals(function: FunctionType) -> dict[str, Any]:
    """Return the globals that `function` or a function nested in it names."""
    names = {name for code in _iterate_code(function.__code__) for name in code.co_names}
    return {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}


def compute_code_digest(code: CodeType) -> str:
    """Return a hash of what `code` does, whatever its file and line numbers."""
    constants = [
        compute_code_digest(constant) if isinstance(constant, CodeType) else constant for constant in code.co_consts
    ]
    return compute_digest([code.co_qualname, code.co_code.hex(), code.co_names, code.co_varnames, constants])


def _is_own_member(name: str, member: Any) -> bool:
    """Return False for the attributes that Python and pydantic add to a class."""
    return inspect.isfunction(member) or not name.startswith(("__", "_abc_"))


def _get_snapshot(module: ModuleType, path: Path) -> _Snapshot:
    identity = module.__spec__ or module
    snapshot = _snapshots.get(module.__name__)
    if snapshot is None or snapshot.identity is not identity:
        snapshot = _Snapshot(identity, path.read_bytes(), _read_outdated_bytecode_header(module, path))
        _snapshots[module.__name__] = snapshot
    return snapshot


def _read_outdated_bytecode_header(module: ModuleType, path: Path) -> bytes | None:
    """Return the header of the module's bytecode file (PEP 552) if it shows an edit since the import."""
    bytecode_path = module.__spec__ and module.__spec__.cached
    if not bytecode_path or sys.dont_write_bytecode:
        return None
    try:
        header = Path(bytecode_path).read_bytes()[:16]
        _, flags, source_time, source_size = struct.unpack("<4sIII", header)
    except OSError, struct.error:
        return None
    status = path.stat()
    is_current = source_time == int(status.st_mtime) & 0xFFFFFFFF and source_size == status.st_size
    return None if flags or is_current else header


@cache
def _parse_source(source: bytes) -> _ParsedSource:
    try:
        with warnings.catch_warnings(action="ignore"):  # the import reports them
            tree = ast.parse(source)
            code = compile(tree, "<source>", "exec", dont_inherit=True)
    except SyntaxError, ValueError:
        return _ParsedSource(ast.Module([], []), frozenset(), Counter())
    assignment_counts = Counter[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            assignment_counts[node.id] += 1
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            assignment_counts[node.attr] += 1
    return _ParsedSource(tree, frozenset(map(compute_code_digest, _iterate_code(code))), assignment_counts)


def _iterate_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code(constant)


def _iterate_functions(owner: Any, module: ModuleType, visited_ids: set[int]) -> Iterator[FunctionType]:
    """Yield the functions from the module's file that `owner`, the module or a class, holds."""
    for member in list(vars(owner).values()):
        if isinstance(member, type):
            if member.__module__ == module.__name__ and id(member) not in visited_ids:
                visited_ids.add(id(member))
                yield from _iterate_functions(member, module, visited_ids)
            continue
        function = _unwrap_function(member)
        if inspect.isfunction(function) and function.__code__.co_filename == module.__file__:
            yield function


def _unwrap_function(member: Any) -> Any:
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, FunctionType | staticmethod | classmethod):
        return inspect.unwrap(member)  # type: ignore[arg-type]
    return member


def _find_changed_values(owner: Any, statements: list[ast.stmt], assignment_counts: Counter[str]) -> Iterator[Any]:
    """Yield the constants, argument defaults and imported names of `owner` that differ from what `statements` give."""
    loaded_values = dict(vars(owner))
    for name, field in loaded_values.get("__pydantic_fields__", {}).items():
        loaded_values[name] = field.default
    for statement in statements:
        if isinstance(statement, ast.ClassDef) and isinstance(loaded_values.get(statement.name), type):
            yield from _find_changed_values(loaded_values[statement.name], statement.body, assignment_counts)
        elif isinstance(statement, ast.FunctionDef):
            function = _unwrap_function(loaded_values.get(statement.name))
            defaults = getattr(function, "__defaults__", None) or ()
            for expression, default in zip(statement.args.defaults, defaults, strict=False):
                if _differs_from_literal(default, expression):
                    yield [statement.name, repr(default)]
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            # A name that the module assigns again, such as a counter, is state rather than a constant.
            is_constant = isinstance(target, ast.Name) and assignment_counts[target.id] == 1
            name = ast.unparse(target)
            if is_constant and name in loaded_values and _differs_from_literal(loaded_values[name], statement.value):
                yield [name, repr(loaded_values[name])]
        elif isinstance(statement, ast.ImportFrom) and isinstance(owner, ModuleType):
            yield from _find_outdated_imports(owner, statement, assignment_counts)


def _differs_from_literal(value: Any, expression: ast.expr | None) -> bool:
    with contextlib.suppress(ValueError, TypeError):  # not a literal, or a mutable one
        literal = ast.literal_eval(expression) if expression else []
        hash(literal)
        return isinstance(value, (*_SCALAR_TYPES, tuple)) and value != literal
    return False


def _find_outdated_imports(module: ModuleType, statement: ast.ImportFrom, counts: Counter[str]) -> Iterator[Any]:
    """Yield the imported values that `module` still holds after their own module was reloaded."""
    origin = sys.modules.get(_resolve_import(statement, module.__package__ or ""))
    if origin is None:
        return
    for alias in statement.names:
        name = alias.asname or alias.name
        value = vars(module).get(name, _MISSING)
        current_value = vars(origin).get(alias.name, _MISSING)
        if counts[name] or value is _MISSING or current_value is _MISSING or value is current_value:
            continue
        description = describe_value(value)
        if description != describe_value(current_value):
            yield [name, description]


def _resolve_import(statement: ast.ImportFrom, package: str) -> str:
    try:
        return importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
    except ImportError:
        return ""
