"""The commands other than running a recipe."""

import json
import shutil
from pathlib import Path

import pytest

from qpipe.cli.commands import run_command
from qpipe.cli.settings_page import list_sections
from qpipe.pipeline import trimming
from qpipe.pipeline.cache import get_entry_lock, open_entry
from qpipe.pipeline.reference import describe_fields
from tests.pipeline.runs import run_toy

CACHE_DIRECTORY = Path("outputs/cache")
TEST_DIRECTORY = Path(__file__).parent


@pytest.fixture
def get_output_lines(capsys):
    def run_and_capture(*arguments):
        capsys.readouterr()
        run_command(arguments)
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run_and_capture


def test_recipes_and_stages_are_listed_with_their_settings(get_output_lines):
    assert any(line.startswith("yolo_qat Quantize a detector") for line in get_output_lines("recipes"))
    assert "add = 10 (integer)" in get_output_lines("recipes", "toy")
    lines = get_output_lines("stages", "train")
    flip_setting = next(row for row in describe_fields(list_sections()["Stage `train`"][1]) if "flip" in row.key)
    flip_index = next(index for index, line in enumerate(lines) if line.startswith("augment.flip = "))
    assert lines[flip_index + 1] == flip_setting.sentence
    with pytest.raises(SystemExit, match="Did you mean 'export'"):
        get_output_lines("stages", "exprot")


def test_the_settings_page_is_current(capsys):
    run_command(["settings"])
    page = (TEST_DIRECTORY.parents[1] / "docs" / "settings.md").read_text(encoding="utf-8")
    assert page == capsys.readouterr().out, "Run: qpipe settings > docs/settings.md"


def test_every_setting_has_a_description():
    undescribed_keys = [
        f"{title}: {setting.key}"
        for title, (prefix, settings_class) in list_sections().items()
        for setting in describe_fields(settings_class, prefix)
        if not setting.sentence
    ]
    assert undescribed_keys == []


def test_the_plan_shows_cache_hits_and_runs_nothing(get_output_lines):
    run_toy()
    Path("calls.log").unlink()
    lines = get_output_lines("plan", "+recipe=toy", "stages.second.add=2")
    assert {"first count model cached", "second count first runs"} <= set(lines)
    assert not Path("calls.log").exists()


def test_trimming_removes_the_least_recently_used_and_leaves_past_runs(get_output_lines):
    summary = run_toy()
    assert "count 4 0.0" in get_output_lines("cache")
    recent_entries = trimming.list_entries(CACHE_DIRECTORY)[1:]  # all but the template's
    get_output_lines("cache", "--trim", str((sum(entry.size_bytes for entry in recent_entries) + 1) / 1e9))
    assert trimming.list_entries(CACHE_DIRECTORY) == recent_entries
    with get_entry_lock(CACHE_DIRECTORY, recent_entries[0].key):
        get_output_lines("cache", "--trim", "0")
    assert trimming.list_entries(CACHE_DIRECTORY) == recent_entries[:1]
    assert Path(summary["stages"]["second"]["files"]["onnx"]).read_text() == "11.0"
    run_toy("cache_max_gb=0")
    assert trimming.list_entries(CACHE_DIRECTORY) == []


def test_trimming_removes_only_what_qpipe_made():
    foreign_paths = [CACHE_DIRECTORY / name / "record.json" for name in ("a" * 32, f"{'b' * 32}.partial", "notes")]
    for path in foreign_paths:
        path.parent.mkdir()
        path.write_text('{"stage": "another program"}')
    with open_entry(CACHE_DIRECTORY, "c" * 32) as entry:
        entry.create_output_directory()
        entry.progress_directory.mkdir()
        (entry.progress_directory / "checkpoint").write_text("epoch 1")
    trimming.trim_cache(CACHE_DIRECTORY, 0)
    assert all(path.exists() for path in foreign_paths)
    assert not entry.progress_directory.exists()
    assert not entry.unfinished_marker.exists()


def test_a_run_directory_of_release_0_2_0_is_logged(client, get_output_lines):
    shutil.copytree(TEST_DIRECTORY / "run_0_2_0", "old_run")
    get_output_lines("log", "old_run")
    summary = json.loads(Path("old_run/summary.json").read_text())
    run = client.get_run(summary["mlflow_run_id"])
    assert run.info.status == "FINISHED"
    assert run.data.params["stages.validate.max_error"] == "0.1"
    assert run.data.metrics["validate.drop"] == summary["stages"]["validate"]["metrics"]["drop"]
    assert "report.html" in [artifact.path for artifact in client.list_artifacts(run.info.run_id)]
    assert [model.name for model in client.search_logged_models([run.info.experiment_id])] == ["export"]
    assert get_output_lines("log", "old_run") == ["Every run is in MLflow already."]
