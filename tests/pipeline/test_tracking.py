"""What a run logs to MLflow, also when parts of the store fail."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import mlflow
import numpy as np
import onnx
import pytest
import yaml
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

import qpipe
from qpipe.cli import publishing
from qpipe.cli.commands import run_command
from qpipe.pipeline import mlflow_client, tracking
from qpipe.pipeline.run_directory import RunDirectory
from tests.pipeline.runs import create_local_client

OLD_RUN_DIRECTORY = Path(__file__).parent / "run_0_2_0"


def publish_export(register_as=None, misses_gate=False):
    """Finish a run that has an export and a validation, and return its summary."""
    directory = OLD_RUN_DIRECTORY.copy("run").absolute()
    config = yaml.safe_load((directory / "config.yaml").read_text())
    config["stages"]["export"]["register_as"] = register_as
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    summary = json.loads((directory / "summary.json").read_text())
    if misses_gate:
        summary.update(status="failed", missed_gate=True)
        summary["stages"]["validate"].update(status="failed", error="drop misses its gate")
    tracker = tracking.start_run(tracking.TrackingSettings(), "test", None)
    summary["mlflow_run_id"] = tracker.run_id
    publishing.finish_run(summary, RunDirectory(directory), tracker)
    return summary


@pytest.mark.parametrize("database", ["mlflow.db", "elsewhere/store.db"])
def test_mlflow_holds_everything_also_for_cached_nodes(client, monkeypatch, database):
    if database != "mlflow.db":
        Path(database).parent.mkdir()
        Path("mlflow.db").copy(database)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    overrides = [f"stages.first.note={'x' * 7000}", "stages.other.note='ftp://me:secret@127.0.0.1'"]
    run_ids = [qpipe.run("toy", overrides)["mlflow_run_id"] for _ in range(2)]
    client = create_local_client(database)
    for run_id in run_ids:
        run = client.get_run(run_id)
        assert (run.info.status, run.info.run_name) == ("FINISHED", "toy")
        assert run.data.metrics.items() >= {"second.total": 11, "second.mAP_at_0.5": 1}.items()
        assert run.data.params["stages.first.add"] == "1"
        assert run.data.params["stages.other.note"] == "ftp://me:***@127.0.0.1"
        assert [point.value for point in client.get_metric_history(run_id, "first.curve.loss")] == [0.5, 0.25]
        assert Path(client.download_artifacts(run_id, "second/model.onnx", ".")).read_text() == "11.0"
        assert {"config.yaml", "summary.json"} <= {artifact.path for artifact in client.list_artifacts(run_id)}
    assert client.get_run(qpipe.run("toy", ["stages.other.fail=true"])["mlflow_run_id"]).info.status == "FAILED"


def test_an_unwritable_artifact_location_loses_only_the_artifacts(client):
    Path("not_a_directory").touch()
    client.create_experiment("qpipe", Path("not_a_directory/artifacts").absolute().as_uri())
    summary = qpipe.run("toy")
    run = client.get_run(summary["mlflow_run_id"])
    assert (summary["status"], run.info.status) == ("passed", "FINISHED")
    assert (run.data.params["stages.second.add"], run.data.metrics["second.total"]) == ("10", 11)
    assert "not_a_directory" in summary["mlflow_error"]


def test_a_refused_registration_fails_the_run_until_it_is_logged_again(client, monkeypatch):
    def refuse_registration(*arguments, **options):
        raise MlflowException("no permission to register")

    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "create_model_version", refuse_registration)
        summary = publish_export(register_as="shapes")
    assert json.loads(Path("run/summary.json").read_text()) == summary
    assert (summary["status"], client.get_run(summary["mlflow_run_id"]).info.status) == ("failed", "FAILED")
    assert "register_as=shapes" in summary["error"]
    assert "no permission to register" in summary["error"]

    run_command(["log", "run"])
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["status"], summary["stages"]["export"]["registered_model"]) == ("passed", "models:/shapes/1")


def test_a_file_that_missed_its_gate_is_no_mlflow_model(client):
    summary = publish_export(register_as="shapes", misses_gate=True)
    assert not client.search_logged_models([client.get_experiment_by_name("qpipe").experiment_id])
    assert not client.search_registered_models()
    assert "mlflow_model" not in summary["stages"]["export"]


def test_the_logged_model_has_an_environment_and_predicts(client):
    from mlflow.utils.virtualenv import _get_python_env

    model_uri = publish_export()["stages"]["export"]["mlflow_model"]
    location = client.get_logged_model(model_uri.removeprefix("models:/")).artifact_location
    model_directory = Path.from_uri(location)
    assert _get_python_env(model_directory).dependencies == ["-r requirements.txt"]
    assert f"onnx=={onnx.__version__}" in (model_directory / "requirements.txt").read_text()
    model = mlflow.pyfunc.load_model(location)
    (input_name,) = model.metadata.get_input_schema().input_names()
    (output,) = model.predict({input_name: np.ones((3, 4), np.float32)}).values()
    assert output.shape == (3, 2)


def test_the_environment_chooses_the_experiment_by_id(client, monkeypatch):
    experiment_id = client.create_experiment("chosen")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment_id)
    assert mlflow_client.get_experiment_id(client, None) == experiment_id
    assert mlflow_client.get_experiment_id(client, "explicit") != experiment_id
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "explicit")
    with pytest.raises(qpipe.QpipeError, match="Unset one of them"):
        qpipe.run("toy")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "999")
    with pytest.raises(qpipe.QpipeError, match="MLFLOW_EXPERIMENT_ID=999 names no experiment"):
        qpipe.run("toy")


def test_a_deleted_experiment_is_refused_with_advice(client):
    experiment_id = client.create_experiment("qpipe")
    client.delete_experiment(experiment_id)
    with pytest.raises(qpipe.QpipeError, match=f"mlflow experiments restore --experiment-id {experiment_id}"):
        qpipe.run("toy")


@pytest.mark.parametrize(("status_code", "is_retried"), [(429, True), (503, True), (403, False)])
def test_a_busy_server_is_retried_and_a_refusal_is_not(monkeypatch, status_code, is_retried):
    status_codes = [status_code] * 5
    accepted_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if not status_codes:
                accepted_paths.append(self.path)
            self.send_response(status_codes.pop() if status_codes else 200)
            self.end_headers()
            self.wfile.write(b"{}")

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            tracker = tracking.Tracker(mlflow_client.create_client(f"http://127.0.0.1:{server.server_port}"), "0" * 32)
            tracker.set_tag("name", "value")
        finally:
            server.shutdown()
    assert (tracker.error is None) == is_retried
    assert len(accepted_paths) == is_retried
