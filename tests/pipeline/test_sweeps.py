"""Sweeps as real commands, with real launchers and a real MLflow server on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import optuna
import pytest
import yaml
from mlflow import MlflowClient

from tests.pipeline.test_command import list_mlflow_runs, start_toy, wait_for_exit, wait_for_first_node

SWEEP = ["-m", "hydra.sweep.dir=sweep"]
JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
OPTUNA = ["hydra/sweeper=optuna", "hydra.sweeper.n_jobs=1", "hydra.sweeper.sampler.seed=0"]
GATE = ["stages.gate.uses=gate"]
PROBE = ["plugins=[tests.pipeline.toy_stages,tests.pipeline.sweep_stages]", "stages.probe.uses=probe"]


def run_sweep(*arguments):
    exit_code, output = wait_for_exit(start_toy(*SWEEP, *arguments))
    assert "warn" not in output.lower(), output
    assert "Traceback" not in output, output
    return exit_code, output


def read_calls():
    return sorted(Path("calls.log").read_text().split())


def read_summaries():
    return [json.loads(path.read_bytes()) for path in sorted(Path("sweep").glob("*/summary.json"))]


def read_page():
    return Path("sweep/sweep.html").read_text()


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_missed_gate_is_a_result_and_a_second_start_repeats_nothing():
    for _ in range(2):
        exit_code, output = run_sweep("objective=gate.top1", *GATE, "stages.gate.limit=1,5,3")
        assert exit_code == 0, output
        assert "0  missed its gate  gate.top1=0.1" in output
    assert read_calls() == ["1", "10", "100", "gate", "gate", "gate"]
    parent, *trials = list_mlflow_runs()[:4]
    assert [run.info.run_name for run in trials] == [f"gate.limit={limit}" for limit in (1, 5, 3)]
    assert parent.info.status == "FINISHED"
    assert "<h1>Ship trial 1</h1>" in read_page()

    # The earlier sweep's third trial passed, and is still in the directory.
    exit_code, _ = run_sweep(*GATE, "stages.gate.limit=0,1", "tracking=none")
    assert exit_code == 1
    assert "<h1>No trial met its gates</h1>" in read_page()


def test_optuna_searches_in_the_direction_of_a_plugins_metric_past_a_killed_trial():
    space = ["hydra.sweeper.n_trials=4", "hydra/sweeper/sampler=grid", "stages.probe.value=choice(-1,2,7,4)"]
    exit_code, output = run_sweep(*OPTUNA[:2], *PROBE, *space, "objective=probe.delta1", "tracking=none")
    assert exit_code == 1
    assert "1 of 4 jobs failed" in output
    results = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert results["best_params"] == {"stages.probe.value": 7}


def test_optuna_stores_a_study_of_two_objectives_and_no_secret_in_a_database():
    storage = f"sqlite:///{Path('study.db').absolute()}"
    study = [f"hydra.sweeper.storage={storage}", "hydra.sweeper.study_name=toy", "hydra.sweeper.n_trials=6"]
    space = ["stages.gate.limit=choice(-1,2,7)", "hydra.sweeper.sampler.n_startup_trials=3"]
    secret = "stages.other.note=https://ann:hunter2hunter2@example.com"
    objective = "objective=[gate.top1,first.total]"
    exit_code, output = run_sweep(*OPTUNA, *study, *space, *GATE, secret, objective, "tracking=none")
    assert exit_code == 1
    assert "a negative limit" in output
    stored_study = optuna.load_study(study_name="toy", storage=storage)
    assert [direction.name for direction in stored_study.directions] == ["MAXIMIZE", "MINIMIZE"]
    assert len(stored_study.trials) == 6
    assert {trial.params["stages.gate.limit"] for trial in stored_study.best_trials} == {7}
    assert b"hunter2" not in Path("study.db").read_bytes()
    assert "hunter2" not in output


@pytest.mark.parametrize("launcher", [[], JOBLIB], ids=["basic", "joblib"])
def test_a_sweep_goes_on_after_a_trial_is_killed(launcher, monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "8")
    exit_code, output = run_sweep(*launcher, *PROBE, "stages.probe.value=-1,5,3", "objective=probe.rmse")
    assert exit_code == 1
    assert "1 of 3 jobs failed" in output
    killed, *others = read_summaries()
    assert killed["status"] == "failed"
    assert "SIGKILL" in killed["error"]
    assert "<h1>Ship trial 2</h1>" in read_page()

    statuses = {run.info.run_name: run.info.status for run in list_mlflow_runs()[1:]}
    assert len(list_mlflow_runs()) == 4
    assert statuses == {"probe.value=-1": "FAILED", "probe.value=5": "FINISHED", "probe.value=3": "FINISHED"}
    for summary in others:
        assert summary["stages"]["probe"]["metrics"]["cpu_count"] == (4 if launcher else 8)
        assert not summary["stages"]["probe"]["metrics"]["has_torch"]
    if not launcher:
        assert len(set(Path("processes.log").read_text().split())) == 1


@pytest.mark.parametrize(
    ("launcher", "signal_number"), [([], signal.SIGINT), (JOBLIB, signal.SIGTERM)], ids=["basic", "joblib"]
)
def test_an_interrupted_sweep_ships_nothing(launcher, signal_number):
    process = start_toy(*SWEEP, *launcher, "stages.other.seconds=0,500,501,502")
    # Each of the three nodes logs one call, and a trial after the first only runs the last node.
    running_count = 2 if launcher else 1
    wait_until(lambda: Path("calls.log").exists() and len(read_calls()) == 3 + running_count, process)
    wait_until(Path("sweep/0/report.html").exists, process)
    process.send_signal(signal_number)
    exit_code, output = wait_for_exit(process)

    assert exit_code == 130, output
    assert "Traceback" not in output
    for text in (output, read_page()):
        assert "The sweep was interrupted after 1 of 4 trials" in text
        assert "Ship trial" not in text
    assert [summary["stages"]["other"]["error"] for summary in read_summaries()[1:]] == ["interrupted"] * running_count
    parent, *trials = list_mlflow_runs()
    assert parent.info.status == "KILLED"
    assert "best_trial" not in parent.data.tags
    assert sorted(run.info.status for run in trials) == ["FINISHED"] + ["KILLED"] * running_count


def test_a_sweep_that_hydra_aborts_shows_the_error():
    exit_code, output = wait_for_exit(start_toy(*SWEEP, "stages.other.add=interval(1,2)"))
    assert exit_code == 1
    assert "The sweep was aborted" in output
    assert "does not support sweep type" in read_page()


def test_secrets_reach_no_file_or_name_of_a_sweep(monkeypatch):
    monkeypatch.setenv("BUCKET_ACCESS", "hunter2hunter2")
    notes = "stages.other.note='${oc.env:BUCKET_ACCESS}','ftp://ann:hunter2again@host'"
    subdirectory = "hydra.sweep.subdir=${hydra_override_dirname:}"
    exit_code, output = run_sweep(notes, subdirectory, "tracking=none")
    assert exit_code == 0, output
    paths = list(Path("sweep").rglob("*"))
    assert sum(path.name == "summary.json" for path in paths) == 2
    assert not [path for path in paths if "hunter2" in str(path)]
    assert not [path for path in paths if path.is_file() and b"hunter2" in path.read_bytes()]


def test_parallel_trials_share_nodes_and_pause_for_a_timing():
    nodes = ["stages.first.seconds=1", "stages.busy.uses=busy", "stages.busy.timed=false,true"]
    exit_code, output = run_sweep(*JOBLIB, *nodes, "tracking=none")
    assert exit_code == 0, output
    assert read_calls() == ["1", "10", "100"]
    timing_start, timing_end = json.loads(Path("timing.json").read_text())
    batch_times = json.loads(Path("ticks.json").read_text())
    assert min(batch_times) < timing_start < timing_end < max(batch_times)
    assert not [batch_time for batch_time in batch_times if timing_start < batch_time < timing_end]


def test_a_waiting_run_takes_over_when_the_lock_holder_dies():
    holder = start_toy("stages.first.seconds=3", "tracking=none")
    wait_for_first_node()
    holder.send_signal(signal.SIGSTOP)  # it then keeps the lock however long the waiter takes to start
    waiter = start_toy("stages.first.seconds=3", "tracking=none")
    assert any("waiting for another run" in line for line in iter(waiter.stdout.readline, ""))
    holder.kill()
    assert wait_for_exit(holder)[0] == -signal.SIGKILL
    assert wait_for_exit(waiter)[0] == 0
    assert read_calls() == ["1", "1", "10", "100"]


def test_eight_jobs_started_together_on_a_new_store_all_log():
    processes = [start_toy() for _ in range(8)]
    results = [wait_for_exit(process) for process in processes]
    assert [exit_code for exit_code, _ in results] == [0] * 8, results
    assert read_calls() == ["1", "10", "100"]
    assert [run.info.status for run in list_mlflow_runs()] == ["FINISHED"] * 8


def test_trials_run_on_ray(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # binds to loopback only
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("PYTHON_CPU_COUNT", "8")
    options = {"num_cpus": 2, "num_gpus": 0, "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    launcher = ["hydra/launcher=ray", "hydra.launcher.ray.init.address=local"]
    launcher += [f"+hydra.launcher.ray.init.{key}={value}" for key, value in options.items()]
    exit_code, output = run_sweep(*launcher, *PROBE, "stages.probe.value=1,2,-1")
    assert exit_code == 1
    assert "1 of 3 jobs failed" in output
    assert read_calls() == ["1", "10", "100"]
    assert [summary["stages"]["probe"]["metrics"]["cpu_count"] for summary in read_summaries()[:2]] == [4, 4]
    parent, *trials = list_mlflow_runs()
    assert [run.data.tags["mlflow.parentRunId"] for run in trials] == [parent.info.run_id] * 3


class MlflowServer:
    """An MLflow server on loopback, which can be started again with the same port and store."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.uri = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={self.port}", "--workers=1"]
        command.append("--backend-store-uri=sqlite:///server.db")
        environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.process = subprocess.Popen(command, env=environment, start_new_session=True, stderr=subprocess.DEVNULL)
        try:
            wait_until(self.is_healthy, self.process)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def is_healthy(self):
        try:
            urllib.request.urlopen(f"{self.uri}/health", timeout=5).close()
        except OSError:
            return False
        return True


def test_results_survive_the_server_and_are_logged_later(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with MlflowServer() as server:
        process = start_toy(*SWEEP, f"tracking.uri={server.uri}", "stages.first.seconds=2", "stages.other.add=5,6")
        wait_for_first_node()
    exit_code, output = wait_for_exit(process)
    assert exit_code == 0, output
    assert output.count("To log it later") == 2, output

    with server:
        for _ in range(2):
            subprocess.run([sys.executable, "-m", "qpipe", "log", "sweep"], check=True)
        client = MlflowClient(server.uri)
        experiment_id = client.get_experiment_by_name("qpipe").experiment_id
        parent, *trials = client.search_runs([experiment_id], order_by=["start_time"])
        assert [run.info.status for run in (parent, *trials)] == ["FINISHED"] * 3
        assert [run.data.metrics["other.total"] for run in trials] == [5, 6]
        assert {run.data.tags["mlflow.parentRunId"] for run in trials} == {parent.info.run_id}
        losses = client.get_metric_history(trials[1].info.run_id, "first.curve.loss")
        assert [point.value for point in losses] == [0.5, 0.25]
        assert "sweep.html" in {file.path for file in client.list_artifacts(parent.info.run_id)}
        table = client.load_table(experiment_id, "trials.json", [parent.info.run_id])
        assert list(table["name"]) == ["other.add=5", "other.add=6"]
