"""Secrets reach no file, message or store, and other values stay readable."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qpipe
from qpipe._utils import secrets
from qpipe._utils.secrets import redact_secrets
from tests.pipeline.runs import find_files_with_text, get_statuses, run_toy

SECRET = "t0ps3cr3t-value"


@pytest.fixture(autouse=True)
def _forget_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_credentials", {})
    monkeypatch.setattr(secrets, "_other_environment_values", {})


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("postgresql://me:a/b@c@db/x", "postgresql://me:***@db/x"),
        ("https://abcdef@host/x?sig=abc&page=2", "https://***@host/x?sig=***&page=2"),
        ("a://x:1@h,b://y:2@h", "a://x:***@h,b://y:***@h"),
        ("http://host:5000/a@b ssh://pi@board mAP@0.5", "http://host:5000/a@b ssh://pi@board mAP@0.5"),
        ("http://me:${oc.env:PASSWORD}@host", "http://me:${oc.env:PASSWORD}@host"),
    ],
)
def test_credentials_in_urls_are_masked(text, expected_text):
    assert redact_secrets(text) == expected_text


@given(st.text("ab9'\"\\<&/ é", min_size=4))
def test_a_token_is_removed_in_every_spelling(suffix):
    token = f"xyz0{suffix}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SERVICE_TOKEN", token)
        assert "xyz0" not in redact_secrets(f"{token} {token!r} {json.dumps(token)}")


@pytest.mark.parametrize("variable", ["MY_TOKEN", "ANY_NAME"])
def test_an_environment_value_is_written_nowhere(client, monkeypatch, capsys, variable):
    monkeypatch.setenv(variable, SECRET)
    interpolation = f"${{oc.env:{variable}}}"
    notes = [f"stages.first.note={interpolation}", "stages.other.note=Bearer-${stages.first.note}"]
    summary = qpipe.run("toy", [*notes, "stages.other.fail=true", "hydra.run.dir=out"])
    assert f"Bearer-{interpolation}" in summary["stages"]["other"]["error"]
    assert find_files_with_text(SECRET) == []
    assert SECRET not in capsys.readouterr().out
    assert client.get_run(summary["mlflow_run_id"]).data.params["stages.first.note"] == interpolation
    shutil.copy("out/config.yaml", "recipes/saved.yaml")
    assert get_statuses(qpipe.run("saved", ["tracking.enabled=false"])) == ["cached", "cached", "failed"]


def test_a_configuration_error_holds_no_secret(monkeypatch):
    monkeypatch.setenv("ANY_NAME", SECRET)
    with pytest.raises(qpipe.ConfigError, match=r"stages\.first\.add") as error:
        run_toy("stages.first.add=${oc.env:ANY_NAME}")
    assert SECRET not in repr(error.value)


def test_paths_and_numbers_from_the_environment_stay_readable(monkeypatch):
    monkeypatch.setenv("PROJECT", str(Path.cwd()))
    monkeypatch.setenv("NUMBER", "10")
    monkeypatch.setenv("JOB", "nightly_build")
    overrides = ["data.root=${oc.env:PROJECT}/photos", "stages.first.add=${oc.env:NUMBER}", "stages.first.fail=true"]
    summary = run_toy(*overrides, "tracking.run_name=${oc.env:JOB}", "hydra.run.dir=nightly_build")
    traceback_path = Path("nightly_build/first/traceback.txt").absolute()
    assert redact_secrets(summary["stages"]["first"]["error"]).endswith(f"refusing to add 10 (see {traceback_path})")


def test_a_saved_config_with_a_masked_password_asks_for_it():
    run_toy(f"stages.first.note='db://me:{SECRET}@127.0.0.1'", "hydra.run.dir=out")
    assert find_files_with_text(SECRET) == []
    shutil.copy("out/config.yaml", "recipes/saved.yaml")
    with pytest.raises(qpipe.ConfigError, match=r"Set stages\.first\.note again"):
        qpipe.run("saved")
