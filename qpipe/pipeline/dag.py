"""Turns the `stages` of a recipe into an ordered list of nodes, or reports all their problems."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from qpipe._utils.errors import ConfigError, format_suggestion
from qpipe._utils.settings import Settings
from qpipe.pipeline.registry import STAGES, Stage

SOURCE = "model"  # the name of the first node, which loads the model
_NODE_NAME = re.compile(r"\w[\w-]{0,63}", re.ASCII)  # valid as a directory name and in MLflow


@dataclass(frozen=True)
class Node:
    """One use of a stage in a recipe."""

    name: str
    stage: Stage
    settings: Settings
    inputs: dict[str, str]  # the name of the node that each setting reads


def build_nodes(entries: Mapping[Any, Any], source_kind: str, shared_defaults: Mapping[str, Any]) -> list[Node]:
    """Return the nodes in a topological order that is as close to the written one as possible.

    Args:
        entries: The `stages` section. An entry of None is a removed node.
        source_kind: The kind of result that the first node, `model`, produces.
        shared_defaults: Defaults for every stage that has a setting of that name.

    Raises:
        ConfigError: With every problem of the entries.
    """
    problems: list[str] = []
    stages: dict[str, Stage] = {}
    settings: dict[str, Settings] = {}
    inputs: dict[str, dict[str, str]] = {}
    for name, entry in entries.items():
        if entry is None:
            continue
        try:
            stage = _get_stage(name, entry)
            stages[name] = stage
            # From the raw entry, so that an invalid setting does not hide an invalid input.
            inputs[name] = _get_inputs(name, stage, entries, problems)
            values = {key: value for key, value in shared_defaults.items() if key in stage.settings.model_fields}
            values.update(entry)
            values.pop("uses", None)
            settings[name] = stage.settings.parse(values, f"stages.{name}")
        except ConfigError as error:
            problems += error.problems

    order = _sort_topologically(inputs, problems)
    kinds = {SOURCE: source_kind}
    for name in order:
        problems += _find_kind_mismatches(name, stages[name], inputs[name], kinds)
        produces = stages[name].produces
        input_kind = kinds.get(inputs[name].get("input", SOURCE))
        if isinstance(produces, str):
            kinds[name] = produces
        elif name in settings and input_kind:
            try:
                kinds[name] = produces(settings[name], input_kind)
            except ConfigError as error:
                problems += [f"stages.{name}: {problem}" for problem in error.problems]
    if problems:
        raise ConfigError(*problems)
    return [Node(name, stages[name], settings[name], inputs[name]) for name in order]


def _get_stage(name: Any, entry: Any) -> Stage:
    if name == SOURCE or not isinstance(name, str) or not _NODE_NAME.fullmatch(name):
        raise ConfigError(f"stages.{name}: a node's name is up to 64 letters, digits, _ and -, and not '{SOURCE}'.")
    if not isinstance(entry, Mapping):
        raise ConfigError(f"stages.{name}: must be a mapping of settings, not {entry!r}.")
    stage_name = str(entry.get("uses", name))
    if stage_name not in STAGES:
        suggestion = format_suggestion(stage_name, STAGES)
        hint = "" if "uses" in entry else " A node without `uses` is named after its stage."
        raise ConfigError(f"stages.{name}: there is no stage '{stage_name}'. {suggestion}{hint}")
    return STAGES[stage_name]


def _get_inputs(name: str, stage: Stage, entries: Mapping[Any, Any], problems: list[str]) -> dict[str, str]:
    """Return the valid inputs of the node `name`, and add a problem for each other one."""
    node_names = [SOURCE, *(str(key) for key, entry in entries.items() if entry is not None)]
    inputs = {}
    for key in stage.inputs:
        input_name = entries[name].get(key, stage.settings.model_fields[key].default)
        if not isinstance(input_name, str):
            continue
        if input_name in node_names:
            inputs[key] = input_name
        elif input_name in entries:
            problems.append(f"stages.{name}.{key}: the node '{input_name}' is removed. Set it to another node.")
        else:
            suggestion = format_suggestion(input_name, node_names)
            problems.append(f"stages.{name}.{key}: there is no node '{input_name}'. {suggestion}")
    return inputs


def _sort_topologically(inputs: Mapping[str, Mapping[str, str]], problems: list[str]) -> list[str]:
    """Return the nodes that no cycle blocks, and add a problem if there is a cycle."""
    sorter = TopologicalSorter[str]()
    for name, node_inputs in inputs.items():
        sorter.add(name, *(input_name for input_name in node_inputs.values() if input_name in inputs))
    try:
        sorter.prepare()
    except CycleError as error:
        problems.append(f"stages: these nodes form a cycle: {' -> '.join(error.args[1])}.")
    written_indices = {name: index for index, name in enumerate(inputs)}
    order: list[str] = []
    ready_names: list[str] = []
    while sorter.is_active():
        ready_names = sorted([*ready_names, *sorter.get_ready()], key=written_indices.__getitem__)
        order.append(ready_names.pop(0))
        sorter.done(order[-1])
    return order


def _find_kind_mismatches(name: str, stage: Stage, inputs: Mapping[str, str], kinds: Mapping[str, str]) -> list[str]:
    problems = []
    for key, input_name in inputs.items():
        accepted_kinds = stage.inputs[key].kinds
        if accepted_kinds and input_name in kinds and kinds[input_name] not in accepted_kinds:
            problems.append(
                f"stages.{name}.{key}: '{input_name}' gives the kind '{kinds[input_name]}', "
                f"but `{stage.name}` reads {' or '.join(map(repr, accepted_kinds))}."
            )
    return problems
