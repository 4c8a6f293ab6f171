"""After any fault the next run is right, and has lost no finished node."""

import json
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.pipeline.runs import run_toy, write_module
from tests.pipeline.test_command import start_toy, wait_for_exit, wait_for_first_node

EXPECTED_TOTALS = {"first": "1", "second": "11.0", "other": "100"}


def run_and_check_totals(*overrides):
    """Return each node's status."""
    nodes = run_toy(*overrides)["stages"]
    assert {name: Path(node["files"]["onnx"]).read_text() for name, node in nodes.items()} == EXPECTED_TOTALS
    return {name: node["status"] for name, node in nodes.items()}


@pytest.mark.parametrize("seed", range(3))
def test_a_kill_at_any_point_loses_no_finished_node(seed):
    delays = [f"stages.{name}.seconds=0.1" for name in EXPECTED_TOTALS]
    process = start_toy(*delays, "tracking=none")
    wait_for_first_node()
    time.sleep(random.Random(seed).uniform(0, 0.25))
    process.kill()
    wait_for_exit(process)
    started_count = len(Path("calls.log").read_text().split())
    assert list(run_and_check_totals(*delays).values()).count("cached") >= started_count - 1


def test_a_termination_signal_waits_for_a_run_that_is_finishing():
    # In a process of its own, since signal handlers depend on the thread and on the libraries that other tests load.
    script = """
import signal
import qpipe
from qpipe.cli import publishing

finish_run = publishing.finish_run

def signal_and_finish(*arguments):
    signal.raise_signal(signal.SIGTERM)
    finish_run(*arguments)

publishing.finish_run = signal_and_finish
qpipe.run("toy", ["tracking=none", "hydra.run.dir=out"])
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stderr.splitlines()[-1] == "KeyboardInterrupt"
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary["status"] == "passed"
    assert summary["stages"].keys() == EXPECTED_TOTALS.keys()


def test_a_full_disk_fails_the_run_without_a_traceback():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    run_and_check_totals()
    command = [sys.executable, "-B", "-m", "qpipe", "+recipe=toy", "tracking=none", "stages.second.note=new"]
    process = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert process.returncode == 1
    assert "File too large" in process.stdout
    assert "Traceback" not in process.stdout + process.stderr
    assert run_and_check_totals("stages.second.note=new") == {"first": "cached", "second": "ran", "other": "cached"}


@pytest.mark.parametrize("corruption", ["byte", "metric", "record", "missing file"])
def test_a_corrupt_cache_entry_is_computed_again(corruption):
    run_and_check_totals()
    (path,) = [path for path in Path("outputs/cache").glob("*/files/model.onnx") if path.read_text() == "100"]
    record_path = path.parents[1] / "record.json"
    if corruption == "byte":
        path.write_text("101")
    elif corruption == "metric":
        record_path.write_text(record_path.read_text().replace("100.0", "101.0"))
    elif corruption == "record":
        record_path.write_text("[]")
    else:
        path.unlink()
    assert run_and_check_totals() == {"first": "cached", "second": "cached", "other": "ran"}


@pytest.mark.usefixtures("user_modules")
@pytest.mark.parametrize(("body", "expected_text"), [("sys.exit(0)", "SystemExit"), ("return 1", "qpipe.Result")])
def test_a_stage_that_exits_or_returns_no_result_fails_its_node(body, expected_text):
    write_module("faulty", f"import sys, qpipe\n@qpipe.stage('faulty')\ndef run(s: qpipe.Settings, context): {body}")
    summary = run_toy("plugins=[faulty,tests.pipeline.toy_stages]", "stages.faulty.uses=faulty")
    assert summary["status"] == "failed"
    assert expected_text in summary["stages"]["faulty"]["error"]


def test_without_the_hub_the_error_says_how_to_continue(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path.cwd()))
    assert "model.weights" in run_toy("model.pretrained=true")["model"]["error"]
