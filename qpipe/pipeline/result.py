"""The input and the output of a stage."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qpipe._utils.settings import Settings


@dataclass
class Result:
    """The output of a node.

    Attributes:
        metrics: Numbers for the summary and MLflow.
        files: Files or directories inside `context.folder`, by name.
        failure: The message of a missed gate. The node fails, and its metrics and files are still reported.
        conclusive: Whether the gate would be missed again, so that the failure is cached like a success.
        provisional: Whether running again may give a better measurement, so that even a success is not cached.
    """

    metrics: dict[str, float] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    failure: str | None = None
    conclusive: bool = False
    provisional: bool = False


@dataclass(frozen=True)
class Step:
    """One node of a lineage."""

    stage: str
    settings: Settings
    result: Result  # empty until the node has run


@dataclass(frozen=True)
class Job:
    """One execution of a node, as the runner describes it to the stage's context."""

    output_directory: Path  # empty, and private until the node has succeeded
    inputs: dict[str, Result]  # by the setting that names the node
    log: Callable[[int, dict[str, float]], None] = lambda *_: None  # adds one step to the node's curves
    attach: Callable[[Path], None] = lambda _: None  # logs a file now, rather than when the node ends
    progress: Path | None = None  # a directory that is kept after a kill or a failure, until the node has succeeded
    properties: Mapping[str, Any] = field(default_factory=dict)  # of the run, which `depends_on` may name
    lineages: Mapping[str, Sequence[Step]] = field(default_factory=dict)  # the nodes that lead to each input

    @property
    def lineage(self) -> Sequence[Step]:
        """The nodes from the model to the `input`."""
        return self.lineages.get("input", ())


@dataclass(frozen=True)
class Point:
    """One value of a metric or a curve."""

    name: str
    step: int
    value: float
