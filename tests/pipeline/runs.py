"""Runs the `toy` recipe in this process, and inspects what it leaves."""

import os
from pathlib import Path

from mlflow import MlflowClient

import qpipe


def run_toy(*overrides):
    return qpipe.run("toy", ["tracking=none", *overrides])


def get_statuses(summary):
    return [node["status"] for node in summary["stages"].values()]


def create_local_client(file_name="mlflow.db"):
    return MlflowClient(f"sqlite:///{Path(file_name).absolute()}")


def write_module(name, source):
    """Write a module whose modification time differs from the last version's, as Python's bytecode check needs."""
    path = Path(f"{name}.py")
    earlier_time = path.stat().st_mtime if path.exists() else None
    path.write_text(source)
    if earlier_time:
        os.utime(path, (earlier_time + 2, earlier_time + 2))


def find_files_with_text(text):
    """Return the files below the working directory that hold `text`."""
    return [str(path) for path in Path().rglob("*") if path.is_file() and text.encode() in path.read_bytes()]
