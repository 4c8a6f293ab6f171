"""Runs as subprocesses: exit codes, signals, the console, and what Hydra itself writes."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.pipeline.runs import create_local_client, find_files_with_text, get_statuses, run_toy


def restore_default_signals():
    """A background job, or one under nohup, inherits these signals as ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def start_command(*arguments):
    command = [sys.executable, "-m", "qpipe", *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, preexec_fn=restore_default_signals, **options)


def start_toy(*arguments):
    return start_command(*arguments, "+recipe=toy")


def wait_for_exit(process):
    output = process.communicate(timeout=200)[0]
    return process.returncode, output


def list_mlflow_runs():
    client = create_local_client()
    return client.search_runs([client.get_experiment_by_name("qpipe").experiment_id], order_by=["start_time"])


def wait_for_first_node():
    deadline = time.monotonic() + 100
    while not Path("calls.log").exists() and time.monotonic() < deadline:
        time.sleep(0.1)


def read_summary(directory):
    return json.loads(Path(directory, "summary.json").read_text())


def test_a_cached_model_never_imports_torch_and_the_run_prints_no_warning(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    exit_code, output = wait_for_exit(start_toy("tracking=none"))
    import_lines = [line for line in output.splitlines() if line.startswith("import time:")]
    other_lines = [line for line in output.splitlines() if not line.startswith("import time:")]
    assert exit_code == 0, other_lines
    assert other_lines[-1].startswith("Run passed")
    assert not [line for line in other_lines if "warning" in line.lower()]
    module_names = {line.rpartition("|")[2].strip() for line in import_lines}
    assert module_names & {"torch", "hydra"} == {"hydra"}


@pytest.mark.parametrize(
    ("argument", "expected_text"),
    [
        ("+recipe=tyo", "Did you mean 'toy'"),
        ("sede=1", "Did you mean 'seed'"),
        ("stages.second.input=frist", "Did you mean 'first'"),
    ],
)
def test_a_typo_gets_a_short_message_without_a_traceback(argument, expected_text):
    process = start_command(argument) if "recipe" in argument else start_toy(argument)
    exit_code, output = wait_for_exit(process)
    assert exit_code == 1
    assert expected_text in output
    assert len(output.splitlines()) < 5, output


@pytest.mark.usefixtures("client")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_has_a_summary_and_is_marked_killed(signal_number):
    process = start_toy("stages.first.seconds=100", "hydra.run.dir=out")
    wait_for_first_node()
    if signal_number == signal.SIGHUP:
        process.stdout.close()  # the terminal is gone
    process.send_signal(signal_number)
    assert process.wait(100) != 0
    process.stdout.close()
    assert [run.info.status for run in list_mlflow_runs()] == ["KILLED"]
    assert read_summary("out")["stages"]["first"]["error"] == "interrupted"
    assert not list(Path("outputs/cache").glob("*.partial"))


def test_a_killed_run_leaves_no_earlier_verdict():
    assert run_toy("hydra.run.dir=out")["status"] == "passed"
    Path("calls.log").unlink()
    process = start_toy("tracking=none", "hydra.run.dir=out", "stages.first.add=2", "stages.first.seconds=100")
    wait_for_first_node()
    process.kill()
    wait_for_exit(process)
    assert not Path("out/summary.json").exists()
    assert not Path("out/report.html").exists()


@pytest.mark.usefixtures("client")
def test_chdir_keeps_one_cache_and_store_and_relative_paths():
    exit_code, output = wait_for_exit(
        start_toy("-m", "hydra.job.chdir=true", "hydra.sweep.dir=sweep", "stages.other.add=5,6")
    )
    assert exit_code == 0, output
    assert get_statuses(read_summary("sweep/1")) == ["cached", "cached", "ran"]
    assert list(Path().rglob("mlflow.db")) == [Path("mlflow.db")]
    assert list(Path().rglob("cache")) == [Path("outputs/cache")]


def test_hydra_writes_and_prints_no_password():
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    note = "stages.first.note='db://me:pw123456@127.0.0.1/x'"
    exit_code, output = wait_for_exit(start_toy("-m", *launcher, "tracking=none", note, "stages.other.add=5,6"))
    assert exit_code == 0, output
    assert "pw123456" not in output
    assert find_files_with_text("pw123456") == []
    assert {Path(path).name for path in find_files_with_text("me:***@")} >= {"multirun.yaml", "overrides.yaml"}


def test_a_saved_config_runs_the_same_run_again():
    run_toy("hydra.run.dir=first", "stages.other.add=7")
    as_primary_config = ["--config-path", str(Path("first").absolute()), "--config-name", "config"]
    for arguments in (["rerun", "first"], as_primary_config):
        exit_code, output = wait_for_exit(start_command(*arguments, "hydra.run.dir=again"))
        assert exit_code == 0, output
        assert get_statuses(read_summary("again")) == ["cached"] * 3
        assert Path("again/config.yaml").read_text() == Path("first/config.yaml").read_text()
