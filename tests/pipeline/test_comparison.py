"""How a sweep is planned, and how its trials are timed, compared and reported."""

import json
import shutil
from pathlib import Path

import hydra
import numpy as np
import pytest
import yaml
from PIL import Image

import qpipe
from qpipe.cli import commands, sweep_config, sweep_timing, sweeps
from qpipe.cli.sweep_directory import FORMAT_VERSION, SweepDirectory, SweepRecord
from qpipe.data import demo
from qpipe.hardware import timing
from qpipe.pipeline.compose import prepare_composition
from qpipe.pipeline.recipes import CONFIG_DIRECTORY
from tests.helpers import capture_module, create_classifier
from tests.pipeline.test_command import list_mlflow_runs, start_command, start_toy, wait_for_exit
from tests.report.summaries import write_run


def prepare_sweep(*overrides, swept=()):
    prepare_composition(overrides)
    with hydra.initialize_config_dir(str(CONFIG_DIRECTORY)):
        config = hydra.compose("config", list(overrides), return_hydra_config=True)
    config.hydra.overrides.task.extend(swept)
    return sweep_config.prepare_sweep(config)


def test_a_trial_is_named_by_what_differs_however_hydra_spells_the_rest():
    record = prepare_sweep("+recipe=prune_qat", "stages.qat.lr=1e-4", swept=["stages.prune.ratio=0.2,0.4"])
    overrides = ["stages.qat.lr=0.0001", "+recipe=prune_qat", "stages.prune.ratio=0.4", "seed=3"]
    assert sweep_config.get_trial_name(overrides, record.constant_keys) == "prune.ratio=0.4 seed=3"


def test_a_recipe_that_sets_the_mode_starts_a_sweep():
    Path("recipes/derived.yaml").write_text("defaults: [yolo_search, _self_]")
    assert sweep_config.get_mode_overrides(["+recipe=derived", "seed=1"]) == ["hydra.mode=MULTIRUN"]
    assert sweep_config.get_mode_overrides(["+recipe=derived", "hydra.mode=RUN"]) == []
    assert sweep_config.get_mode_overrides(["+recipe=ptq"]) == []


def test_the_record_holds_no_secret():
    record = prepare_sweep("+recipe=ptq", "model.token=swordfish-1", swept=["data.password=swordfish-2,swordfish-3"])
    assert "swordfish" not in record.model_dump_json()


@pytest.mark.parametrize("name", ["qat.map", "export.simulated_miou", "validate.drop_high", "validate.baseline_top1"])
def test_an_objective_from_validation_images_is_refused_before_the_first_trial(name):
    with pytest.raises(qpipe.ConfigError, match="measured on the validation images"):
        prepare_sweep("+recipe=prune_qat", f"objective={name}")


@pytest.mark.parametrize(
    ("overrides", "expected_count"),
    [
        ([], 1),
        (["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], 2),
        (["hydra/launcher=joblib", "hydra.launcher.n_jobs=16"], 6),
        (["hydra/launcher=joblib", "hydra.launcher.n_jobs=16", "hydra/sweeper=optuna", "hydra.sweeper.n_jobs=3"], 3),
    ],
)
def test_cpus_are_shared_among_the_trials_that_can_run_at_once(overrides, expected_count):
    record = prepare_sweep("+recipe=ptq", "objective=size", *overrides, swept=["seed=1,2", "data.image_size=range(3)"])
    assert record.max_job_count == expected_count


def create_request(digest, size_mb=1.0, path=Path(), batch_size=1, thread_count=1):
    return sweep_timing.TimingRequest(digest, "onnxruntime", thread_count, batch_size, "{}", path, size_mb, 0.01)


def test_many_files_are_timed_in_groups_that_fit_in_memory_and_share_a_reference():
    sizes = [1.0] * 40 + [200.0] * 5 + [900.0]
    requests = [create_request(str(index), size_mb) for index, size_mb in enumerate(sizes)]
    groups = list(sweep_timing.split_into_groups(requests))
    assert {group[0] for group in groups} == {requests[0]}
    assert sorted(int(request.digest) for group in groups for request in group[1:]) == list(range(1, len(sizes)))
    for group in groups:
        assert 2 <= len(group) <= 16
        assert len(group) == 2 or sum(request.size_mb for request in group) <= 500


def test_each_file_is_timed_once_with_its_trials_settings(monkeypatch):
    path = Path("model.onnx")
    qpipe.export(capture_module(create_classifier()), path)
    calls = []

    def compare_latencies(sessions, inputs, **_):
        calls.append([(session.thread_count, len(arrays[0])) for session, arrays in zip(sessions, inputs, strict=True)])
        # The machine is slower in each later call, and a file's latency is proportional to its batch size.
        latencies_ms = [float(len(calls) * len(session.run(x)[0])) for session, x in zip(sessions, inputs, strict=True)]
        return type("Comparison", (), {"latencies_ms": latencies_ms, "converged": True})

    monkeypatch.setattr(timing, "compare_latencies", compare_latencies)
    monkeypatch.setattr(sweep_timing, "_MAX_GROUP_FILE_COUNT", 2)
    settings = {"0": (1, 1), "1": (2, 4), "2": (1, 8), "3": (2, 4)}
    requests = {
        number: create_request("same", 1.0, path, batch_size, thread_count)
        for number, (thread_count, batch_size) in settings.items()
    }
    for _ in range(2):
        assert sweep_timing.time_trials(requests, Path("cache")).latencies_ms == {"0": 1, "1": 4, "2": 8, "3": 4}
    assert calls == [[(1, 1), (2, 4)], [(1, 1), (1, 8)]]


def write_sweep(trial_metrics, **record_values):
    values = {"started": 0, "overrides": [], "objective": [], "directions": [], "format_version": FORMAT_VERSION}
    directory = SweepDirectory(Path("sweep").absolute())
    directory.initialize(SweepRecord(**values | record_values))
    for index, metrics in enumerate(trial_metrics):
        missed_gate = any(name.endswith("_gate_missed") for name in metrics)
        verdict = {"status": "failed", "missed_gate": True} if missed_gate else {}
        entry = directory.add_trial(index, directory.path / str(index), f"seed={index}")
        write_run(entry.directory, metrics, **verdict)
    return directory.path


def test_the_report_orders_trials_by_selection_score_and_joint_latency(capsys):
    missed_both_gates = {"accuracy_gate_missed": 1, "other_gate_missed": 1}
    trial_metrics = [
        {"miou": 0.60, "selection_miou": 0.95, "latency_ms": 1.0, **missed_both_gates},
        {"miou": 0.70, "selection_miou": 0.90, "latency_ms": 1.0},
        {"miou": 0.69, "selection_miou": 0.85, "latency_ms": 9.0},
        {"miou": 0.60, "selection_miou": 0.80, "latency_ms": 9.0, "accuracy_gate_missed": 1},
        {"miou": 0.99, "selection_miou": 0.75, "latency_ms": 0.1},
    ]
    write_sweep(trial_metrics, latencies_ms={"0": 1, "1": 5, "2": 4, "3": 3, "4": 2})
    moved_directory = Path(shutil.move("sweep", "moved")).absolute()
    assert sweeps.close_sweep(moved_directory, None) is None
    output = capsys.readouterr().out
    assert f"Best file (seed=2): {moved_directory / '2/export/model.onnx'}" in output
    for text in (output, Path("moved/sweep.html").read_text()):
        assert "Ship trial 2" in text
        assert "the Pareto front is: 1, 2, 3, 4. Trial 3 is the first to miss its accuracy gate" in text


def test_a_sweep_whose_process_was_killed_ships_nothing():
    directory = write_sweep([{"miou": 0.7, "selection_miou": 0.9}], status="running", trial_count=3)
    SweepDirectory(directory).add_trial(1, directory / "1", "seed=1")
    assert sweeps.close_sweep(directory, None) == "The sweep was interrupted after 1 of 3 trials."


def test_a_sweep_directory_of_release_0_2_0_is_logged():
    config = {"tracking": {"uri": None}, "stages": {"export": {}, "validate": {}}}
    for index, latency_ms in enumerate([3.0, 2.0]):
        summary = write_run(
            Path(f"old/{index}"), {"top1": 0.9 - index / 10, "latency_ms": latency_ms}, trial=str(index)
        )
        summary["stages"]["export"]["uses"] = "count"  # there is no ONNX file to log as a model
        Path(f"old/{index}/summary.json").write_text(json.dumps(summary))
        Path(f"old/{index}/config.yaml").write_text(json.dumps(config))
    Path("old/sweep.json").write_text(json.dumps({"started": 0, "overrides": [], "objective": [], "directions": []}))
    commands.run_command(["log", "old"])
    parent, *trials = list_mlflow_runs()
    assert len(trials) == 2
    assert parent.data.tags["best_trial"] == "1"
    assert "are validation scores" in Path("old/sweep.html").read_text()
    assert Path("old/pareto.png").exists()


def test_a_joblib_sweep_loads_images_on_eight_cpus_and_times_its_files_together(monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "8")
    Path("frames").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(80, 16, 16, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"frames/{index}.png")
    qpipe.save(qpipe.describe(capture_module(create_classifier()), preprocessing={}), "saved")
    Path("recipes/toy.yaml").write_text(
        "defaults: [{override /model: saved}, {override /data: images}]\n"
        "model: {path: saved}\n"
        "data: {root: frames}\n"
        "stages:\n"
        "  quantize: {samples: 16}\n"
        "  export: {input: quantize, float_where_slower: false}\n"
        "  baseline: {uses: export}\n"
        "  validate: {input: export, against: baseline, max_error: 0.5, min_speedup: 0, seconds: 0.05}\n"
    )
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=sweep"]
    exit_code, output = wait_for_exit(start_toy("-m", *launcher, "stages.validate.batch_size=1,64", "tracking=none"))
    assert exit_code == 0, output
    assert "warn" not in output.lower(), output
    assert "Timing 2 files together" in output
    assert list(json.loads(Path("sweep/sweep.json").read_text())["latencies_ms"]) == ["0", "1"]
    assert "selection_output_error" in Path("sweep/0/summary.json").read_text()
    assert "<h1>Ship trial" in Path("sweep/sweep.html").read_text()

    monkeypatch.setattr(timing, "compare_latencies", None)  # a later report reads the stored latencies
    assert sweeps.close_sweep(Path("sweep").absolute(), None) is None


def test_the_yolo_search_recipe_gives_optuna_the_selection_score(detector):
    qpipe.save(detector, "trained")
    demo.write_box_dataset(Path("shapes"), train=48, val=24)
    search = ["+recipe=yolo_search", "hydra.sweeper.n_trials=1", "hydra.sweep.dir=sweep", "tracking=none"]
    model = ["model=saved", "model.path=trained", "data=yolo", "data.root=shapes", "stages.prune.ratio=choice(0.1)"]
    training = ["stages.recover.epochs=1", "stages.recover.augment.mosaic=0", "stages.quantize.samples=16"]
    # A model this small is no faster in int8.
    gates = ["goal.max_drop=1", "stages.validate.min_speedup=0", "stages.validate.seconds=0.01"]
    exit_code, output = wait_for_exit(
        start_command(*search, *model, *training, *gates, "stages.export.float_where_slower=false")
    )
    assert exit_code == 0, output
    assert "Ship trial 0" in output
    metrics = json.loads(Path("sweep/0/summary.json").read_text())["stages"]["validate"]["metrics"]
    (solution,) = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())["solutions"]
    assert solution["values"] == [metrics["selection_map"], metrics["latency_ms"]]
