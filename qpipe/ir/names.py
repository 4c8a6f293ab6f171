"""Selects layers by the names that their modules had in the user's model."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import fx

from qpipe._utils.errors import QpipeError, format_suggestion
from qpipe.ir.operators import get_module_name


def matches_pattern(name: str, pattern: str) -> bool:
    """Return whether the glob `pattern` matches the module `name` or an ancestor. DataParallel's prefix is optional."""
    variants = {pattern, pattern.removeprefix("module.")}
    return any(fnmatchcase(name, variant) or fnmatchcase(name, f"{variant}.*") for variant in variants)


def select_nodes(nodes: Iterable[fx.Node], patterns: Iterable[str], setting: str) -> set[fx.Node]:
    """Return the nodes in or under a module that one of `patterns` matches.

    Args:
        nodes: The candidates. One that absorbed other modules also goes by their names.
        patterns: Module names or globs. One that matches nothing is an error.
        setting: The setting that holds the patterns, for the error message.
    """
    names_by_node = {node: {get_module_name(node), *node.meta.get("merged", ())} for node in nodes}
    selected: set[fx.Node] = set()
    for pattern in patterns:
        matches = {
            node for node, names in names_by_node.items() if any(matches_pattern(name, pattern) for name in names)
        }
        if not matches:
            suggestion = format_suggestion(pattern, map(get_module_name, names_by_node))
            raise QpipeError(f"{setting}: '{pattern}' matches no layer. {suggestion}")
        selected |= matches
    return selected
