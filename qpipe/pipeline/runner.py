"""Runs nodes in order, through the cache. A failure skips the nodes that depend on it, and no others."""

import contextlib
import json
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from qpipe._utils.errors import QpipeError, format_suggestion
from qpipe._utils.progress import console
from qpipe._utils.secrets import redact_secrets
from qpipe.pipeline.cache import Entry, get_relative_paths, open_entry
from qpipe.pipeline.cache_keys import NamedFiles, describe_settings
from qpipe.pipeline.code_digests import compute_environment_digest
from qpipe.pipeline.dag import SOURCE, Node
from qpipe.pipeline.fingerprints import compute_digest
from qpipe.pipeline.result import Job, Point, Result, Step
from qpipe.pipeline.run_directory import RunDirectory
from qpipe.pipeline.summary import CURVES_FILE, Outcome
from qpipe.pipeline.tracking import Tracker


class _CheckFailedError(BaseException):
    """Ends the run from within the node that triggered the checks, which may not be one that failed them."""


@dataclass
class Runner:
    """Runs a recipe's nodes.

    Attributes:
        nodes: The nodes in topological order, the source first.
        run_directory: Receives a copy of each node's files.
        cache_directory: The root of the cache.
        seed: The run's seed, which enters every cache key.
        properties: The run's properties that a stage may name in `depends_on`.
        create_context: Returns the context that a stage gets for a job.
        describe_plugins: Returns the part of a node's cache key that its plug-ins decide, given the source's result.
        tracker: Receives metrics and files as the nodes produce them.
        outcomes: The state of each node. It is valid at any moment, so an interrupted run can be reported.
    """

    nodes: Sequence[Node]
    run_directory: RunDirectory
    cache_directory: Path
    seed: int
    properties: Mapping[str, Any]
    create_context: Callable[[Job], Any]
    describe_plugins: Callable[[Node, Result], Any]
    tracker: Tracker = field(default_factory=Tracker)
    outcomes: dict[str, Outcome] = field(init=False)

    def __post_init__(self) -> None:
        self.outcomes = {node.name: Outcome() for node in self.nodes}
        # A node is keyed by its inputs' content too: computing an evicted input again may give a different file.
        self._output_keys: dict[str, str] = {}
        self._has_run_checks = False

    def run_nodes(self) -> None:
        """Run each node whose inputs have succeeded, and fill in `outcomes`."""
        for node in self.nodes:
            if not self._has_inputs(node):
                continue
            try:
                self._run_node(node)
            except _CheckFailedError:
                outcome = self.outcomes[node.name]
                outcome.status = "failed" if outcome.error else "skipped"
                return

    def plan_nodes(self) -> dict[str, str]:
        """Return what `run_nodes` would do with each node. Only a source that is not cacheable is run."""
        states = dict.fromkeys(self.outcomes, "runs")
        undecided_names: set[str] = set()
        for node in self.nodes:
            if undecided_names.intersection(node.inputs.values()):
                states[node.name] = "depends on its input's result"
                undecided_names.add(node.name)
            elif node.stage.cache and self._has_inputs(node):
                states[node.name] = self._look_up_node(node)
            elif node.name == SOURCE:
                self._run_node(node)
                if self.outcomes[SOURCE].error:
                    raise QpipeError(f"{SOURCE}: {self.outcomes[SOURCE].error}")
            elif not node.stage.cache:
                undecided_names.add(node.name)
        return states

    def _has_inputs(self, node: Node) -> bool:
        return all(input_name in self._output_keys for input_name in node.inputs.values())

    def _look_up_node(self, node: Node) -> str:
        key = self._compute_key(node, NamedFiles(node, self.cache_directory, self.run_directory.path))
        entry = Entry(self.cache_directory, key)
        stored = entry.read()
        if stored is None:
            return "resumes" if any(entry.progress_directory.glob("*")) else "runs"
        self.outcomes[node.name].files = stored[0].files
        self._output_keys[node.name] = compute_digest([key, entry.digest])
        return "cached"

    def _run_node(self, node: Node) -> None:
        start_time = time.perf_counter()
        outcome = self.outcomes[node.name]
        outcome.status = "failed"  # until the node has succeeded
        try:
            result, output_key, is_cached = self._get_or_compute_result(node)
            outcome.metrics = result.metrics
            outcome.files = result.files
            outcome.error = result.failure
            outcome.missed_gate = bool(result.failure)
            self.tracker.log_points(node.name, [Point(name, 0, value) for name, value in result.metrics.items()])
            for path in result.files.values():
                if path.is_file():
                    self.tracker.log_file(path, node.name)
            if not result.failure:
                self._output_keys[node.name] = output_key
                outcome.status = "cached" if is_cached else "ran"
        except (Exception, SystemExit) as error:  # user code that exits must not end the run with its exit code
            outcome.error = self._record_error(node, error)
        except KeyboardInterrupt:
            outcome.error = "interrupted"
            raise
        finally:
            outcome.seconds = time.perf_counter() - start_time

    def _compute_key(self, node: Node, named_files: NamedFiles) -> str:
        dependencies = node.stage.get_dependencies(node.settings)
        for name in dependencies:
            if name not in self.properties:
                suggestion = format_suggestion(name, self.properties)
                raise QpipeError(f"The stage '{node.stage.name}' has the unknown depends_on '{name}'. {suggestion}")
        return compute_digest(
            [
                node.stage.name,
                describe_settings(node, named_files),
                {setting: self._output_keys[input_name] for setting, input_name in node.inputs.items()},
                {name: self.properties[name] for name in dependencies},
                self.seed,
                compute_environment_digest(),
                self.describe_plugins(node, self._get_result(SOURCE)),
            ]
        )

    def _get_or_compute_result(self, node: Node) -> tuple[Result, str, bool]:
        """Return the result with its files in the run directory, its key for readers, and whether it was cached."""
        named_files = NamedFiles(node, self.cache_directory, self.run_directory.path)
        key = self._compute_key(node, named_files)
        with open_entry(self.cache_directory, key) as entry:
            stored = entry.read() if node.stage.cache else None
            if stored:
                result, curves = stored
                self.tracker.log_points(node.name, curves)
            else:
                if node.name != SOURCE:
                    self._run_checks()
                try:
                    result, curves = self._call_stage(node, entry)
                finally:
                    named_files.record_outputs()
                is_reusable = result.conclusive if result.failure else not result.provisional
                if node.stage.cache and is_reusable:
                    result = entry.publish(node.stage.name, result, curves)
            content_digest = entry.digest or compute_digest([result.files, result.metrics])
            return self._copy_result(node, result, curves), compute_digest([key, content_digest]), bool(stored)

    def _call_stage(self, node: Node, entry: Entry) -> tuple[Result, list[Point]]:
        console.print(f"{node.name}: running", style="bold")
        curves: list[Point] = []

        def log_step(step: int, values: dict[str, float]) -> None:
            points = [Point(f"curve.{name}", int(step), float(value)) for name, value in values.items()]
            curves.extend(points)
            self.tracker.log_points(node.name, points)

        output_directory = entry.create_output_directory()
        job = Job(
            output_directory=output_directory,
            inputs={setting: self._get_result(input_name) for setting, input_name in node.inputs.items()},
            log=log_step,
            attach=partial(self.tracker.log_file, artifact_directory=node.name),
            progress=entry.progress_directory,
            properties=self.properties,
            lineages=self._get_lineages(node),
        )
        result = node.stage.function(node.settings, self.create_context(job))
        if result is None:
            return Result(), curves
        if not isinstance(result, Result):
            raise QpipeError(f"The stage '{node.stage.name}' returned a {type(result).__name__}, not a qpipe.Result.")
        metrics = {str(name): float(value) for name, value in result.metrics.items()}
        files = {name: output_directory / path for name, path in get_relative_paths(result, output_directory).items()}
        failure = redact_secrets(str(result.failure)) if result.failure else None
        return Result(metrics, files, failure, result.conclusive, result.provisional), curves

    def _get_lineages(self, node: Node) -> dict[str, list[Step]]:
        return {setting: self._get_lineage(input_name) for setting, input_name in node.inputs.items()}

    def _get_lineage(self, name: str) -> list[Step]:
        """Return the nodes from the source to the node `name`, along their `input` settings."""
        node = next(node for node in self.nodes if node.name == name)
        earlier_steps = self._get_lineage(node.inputs["input"]) if "input" in node.inputs else []
        return [*earlier_steps, Step(node.stage.name, node.settings, self._get_result(name))]

    def _get_result(self, name: str) -> Result:
        return Result(self.outcomes[name].metrics, self.outcomes[name].files)

    def _copy_result(self, node: Node, result: Result, curves: Sequence[Point]) -> Result:
        """Copy the files to the run directory, so that it and the cache are independent of each other."""
        if curves:
            with self.run_directory.create_file(node.name, CURVES_FILE) as curves_path:
                curves_path.write_text(json.dumps([astuple(point) for point in curves]))
        files = {}
        for name, path in result.files.items():
            is_name_shared = sum(other.name == path.name for other in result.files.values()) > 1
            subdirectories = [node.name, name] if is_name_shared else [node.name]
            files[name] = self.run_directory.copy_tree(path, *subdirectories, path.name)
        return Result(result.metrics, files, result.failure)

    def _run_checks(self) -> None:
        """Before the first node that is not cached, call each stage's `check` on the loaded model."""
        if self._has_run_checks:
            return
        self._has_run_checks = True
        inputs = {"input": self._get_result(SOURCE)}
        has_failed = False
        for node in self.nodes:
            if node.stage.check is None:
                continue
            job = Job(self.run_directory.path, inputs, properties=self.properties, lineages=self._get_lineages(node))
            try:
                node.stage.check(node.settings, self.create_context(job))
            except Exception as error:
                self.outcomes[node.name].status = "failed"
                self.outcomes[node.name].error = self._record_error(node, error)
                has_failed = True
        if has_failed:
            raise _CheckFailedError

    def _record_error(self, node: Node, error: BaseException) -> str:
        """Write the traceback of `error` to the node's directory, and return the message for the summary."""
        traceback_path = self.run_directory.path / node.name / "traceback.txt"
        # The error may be a full disk.
        with contextlib.suppress(OSError), self.run_directory.create_file(node.name, traceback_path.name):
            text = redact_secrets("".join(traceback.format_exception(error)))
            traceback_path.write_text(text, encoding="utf-8", errors="backslashreplace")
        if isinstance(error, QpipeError):
            return str(error)
        return f"{type(error).__name__}: {redact_secrets(str(error))} (see {traceback_path})"
