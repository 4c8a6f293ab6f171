"""Parses a benchmark's own command line, and runs qpipe's in a subprocess."""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
# Tiny models are often no faster in int8, and a node that misses a speed gate is never cached.
NO_SPEED_GATE = "stages.validate.min_speedup=0"


@dataclass(frozen=True)
class ProcessResult:
    """The cost of one `qpipe` command, and its stdout and stderr."""

    seconds: float
    peak_memory_mb: float
    exit_code: int
    output: str


def create_parser(description):
    """Return an argument parser whose help keeps the line breaks of `description`."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)


def run_qpipe(arguments, working_directory, **environment_variables):
    """Run `python -m qpipe` from this checkout, and return its ProcessResult.

    Args:
        arguments: The command line's arguments.
        working_directory: The process's working directory, which holds its cache and its MLflow store.
        **environment_variables: Variables to set in addition to those of this process.
    """
    command = [sys.executable, "-m", "qpipe", *arguments]
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY_ROOT), **environment_variables}
    start_time = time.perf_counter()
    with subprocess.Popen(
        command, cwd=working_directory, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        output = process.stdout.read().decode(errors="replace")
        _, wait_status, usage = os.wait4(process.pid, 0)  # unlike Popen.wait, it gives the peak memory
    seconds = time.perf_counter() - start_time
    return ProcessResult(seconds, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(wait_status), output)


def read_completed_summary(run_directory, process_output):
    """Return the summary of a run that did all its work, whether or not it met its gates.

    Args:
        run_directory: The directory that holds `summary.json`.
        process_output: The output of the process, for the error message.

    Raises:
        RuntimeError: If the run ended early, so that its cost means nothing.
    """
    summary_path = run_directory / "summary.json"
    if not summary_path.exists():
        raise RuntimeError(f"The run did not write {summary_path}:\n{process_output}")
    summary = json.loads(summary_path.read_bytes())
    has_verdict = summary["status"] == "passed" or summary.get("missed_gate")
    if not has_verdict or not summary["stages"]["validate"]["metrics"]:
        raise RuntimeError(f"The run in {run_directory} did not finish its `validate` node:\n{process_output}")
    return summary
