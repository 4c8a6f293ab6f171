"""The benchmarks still fit qpipe and each other.

They are parsed and never imported: they need the peers, and their package changes the process's global state.
"""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "benchmarks"
BENCHMARK_PATHS = sorted(BENCHMARK_DIRECTORY.glob("*.py"))


def map_imported_names(tree):
    """Return the dotted name of each import from qpipe or from the benchmarks, by its local name."""
    dotted_names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            dotted_names.update({alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names})
        elif isinstance(node, ast.Import):
            dotted_names.update({alias.asname or alias.name: alias.name for alias in node.names})
    return {name: value for name, value in dotted_names.items() if value.split(".")[0] in ("qpipe", "benchmarks")}


def get_dotted_name(node, imported_names):
    """Return the full name of an expression such as `demo.write_box_dataset`, or None if it starts at no import."""
    if isinstance(node, ast.Name):
        return imported_names.get(node.id)
    if isinstance(node, ast.Attribute):
        owner_name = get_dotted_name(node.value, imported_names)
        return owner_name and f"{owner_name}.{node.attr}"
    return None


def list_defined_names(path):
    """Return the module-level functions, classes and variables of the Python file at `path`."""
    names = set()
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign):
            names.update(node.id for target in statement.targets for node in ast.walk(target) if hasattr(node, "id"))
    return names


def is_defined(dotted_name):
    if dotted_name.startswith("benchmarks."):
        _, module_name, *attribute_names = dotted_name.split(".")
        path = BENCHMARK_DIRECTORY / f"{module_name}.py"
        return path.exists() and list_defined_names(path).issuperset(attribute_names[:1])
    try:
        pkgutil.resolve_name(dotted_name)
    except ImportError, AttributeError:
        return False
    return True


def accepts_arguments(function, call):
    """Return whether the signature of `function` accepts the arguments of the ast.Call `call`."""
    positional_arguments = [argument for argument in call.args if not isinstance(argument, ast.Starred)]
    keyword_arguments = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    is_complete = len(positional_arguments) + len(keyword_arguments) == len(call.args) + len(call.keywords)
    signature = inspect.signature(function)
    bind_arguments = signature.bind if is_complete else signature.bind_partial
    try:
        bind_arguments(*positional_arguments, **keyword_arguments)
    except TypeError:
        return False
    return True


def find_broken_references(source):
    """Return the names in `source` that do not resolve, and its calls to qpipe that do not fit the signature."""
    tree = ast.parse(source)
    imported_names = map_imported_names(tree)
    used_names = {get_dotted_name(node, imported_names) for node in ast.walk(tree)} - {None}
    broken_references = [name for name in sorted(used_names.union(imported_names.values())) if not is_defined(name)]
    for call in ast.walk(tree):
        function_name = get_dotted_name(call.func, imported_names) if isinstance(call, ast.Call) else None
        is_qpipe_call = function_name and function_name.startswith("qpipe.") and function_name not in broken_references
        if is_qpipe_call and not accepts_arguments(pkgutil.resolve_name(function_name), call):
            broken_references.append(ast.unparse(call))
    return broken_references


@pytest.mark.parametrize("path", BENCHMARK_PATHS, ids=lambda path: path.stem)
def test_benchmark_has_no_broken_reference(path):
    assert find_broken_references(path.read_text()) == []


@pytest.mark.parametrize(
    ("source", "expected_reference"),
    [
        ("import qpipe.missing", "qpipe.missing"),
        ("from qpipe.missing import name", "qpipe.missing.name"),
        ("def run():\n    from qpipe.data.demo import missing", "qpipe.data.demo.missing"),
        ("import qpipe; qpipe.missing()", "qpipe.missing"),
        ("from qpipe.data import demo as data; data.missing", "qpipe.data.demo.missing"),
        ("from benchmarks import missing", "benchmarks.missing"),
        ("from benchmarks import peer_qat; peer_qat.missing()", "benchmarks.peer_qat.missing"),
        ("import qpipe; qpipe.load()", "qpipe.load()"),
        ("import qpipe; qpipe.load(*paths, missing=1)", "qpipe.load(*paths, missing=1)"),
    ],
)
def test_broken_reference_is_detected(source, expected_reference):
    assert find_broken_references(source) == [expected_reference]
