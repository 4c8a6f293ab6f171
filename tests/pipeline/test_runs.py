"""Runs in this process: failures, the run directory and the objective."""

import json
from pathlib import Path

from tests.pipeline.runs import get_statuses, run_toy


def list_files(directory):
    paths = [path for path in Path(directory).rglob("[!.]*") if path.is_file()]
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def test_a_failure_skips_its_dependents_and_is_not_cached():
    for expected_statuses in (["failed", "skipped", "ran"], ["failed", "skipped", "cached"]):
        summary = run_toy("stages.first.fail=true", "hydra.run.dir=out")
        assert summary["status"] == "failed"
        assert get_statuses(summary) == expected_statuses
    assert Path("calls.log").read_text().split() == ["1", "100", "1"]
    assert json.loads(Path("out/summary.json").read_text()) == summary
    assert "refusing to add 1" in Path("out/first/traceback.txt").read_text()


def test_an_unknown_layer_name_stops_the_run_before_any_work():
    summary = run_toy("stages.prune.exclude=[nothing]")
    assert get_statuses(summary) == ["skipped"] * 3 + ["failed"]
    assert not Path("calls.log").exists()


def test_run_directories_and_the_cache_are_independent():
    Path(run_toy()["stages"]["second"]["files"]["onnx"]).write_text("99")
    output_path = Path(run_toy()["stages"]["second"]["files"]["onnx"])
    for path in Path("outputs/cache").rglob("model.onnx"):
        path.write_text("")
    assert output_path.read_text() == "11.0"
    assert get_statuses(run_toy()) == ["ran"] * 3


def test_a_reused_directory_holds_the_new_runs_files_and_the_users():
    Path("out/second").mkdir(parents=True)
    Path("out/config.yaml").write_text("the user's")
    Path("out/second/notes.txt").write_text("the user's")
    run_toy("hydra.run.dir=out")
    Path("out/other/model.onnx").write_text("edited by the user")
    run_toy("hydra.run.dir=out", "stages.first.fail=true")
    assert [name for name in list_files("out") if not name.startswith("model/")] == [
        "config.yaml",
        "config.yaml.bak",
        "first/traceback.txt",
        "other/curves.json",
        "other/model.onnx",
        "other/model.onnx.bak",
        "report.html",
        "second/notes.txt",
        "summary.json",
    ]
    assert Path("out/config.yaml.bak").read_text() == "the user's"
    assert Path("out/other/model.onnx.bak").read_text() == "edited by the user"


def test_an_earlier_runs_file_is_kept_if_a_setting_names_it():
    run_toy("hydra.run.dir=out")
    run_toy("hydra.run.dir=out", "stages.other=null", "stages.first.note=out/other/model.onnx")
    assert list_files("out/other") == ["model.onnx"]


def test_the_objective_is_reported_or_its_absence():
    assert run_toy("objective=second.total")["objective"] == 11
    assert "Did you mean 'second.total'" in run_toy("objective=second.totl")["error"]
