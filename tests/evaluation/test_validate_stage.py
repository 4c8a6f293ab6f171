"""The verdict of whole runs."""

import json
from pathlib import Path

import pytest

import qpipe
from qpipe.cli import run as run_module
from qpipe.stages.validate import Validate
from qpipe.tasks.metrics import register_metric
from tests.evaluation.user_code import CLASSES, write_images

USER_CODE = "tests.evaluation.user_code"
COMMON_OVERRIDES = [
    "tracking=none",
    "model=custom",
    f"model._target_={USER_CODE}.ColourClassifier",
    "model.trained=true",
    "stages.export.float_where_slower=false",
    "stages.validate.seconds=0",
    "stages.validate.min_speedup=0",
]
IMAGE_OVERRIDES = ["data=imagefolder", "data.root=photos", "model.preprocessing.size=8", "model.outputs=[logits]"]


@pytest.fixture
def run_recipe(tmp_path_factory):
    """Return a function that runs a recipe and returns its nodes. The tests share one cache."""

    def run(recipe, *overrides):
        cache_directory = tmp_path_factory.getbasetemp() / "validate_cache"
        return qpipe.run(recipe, [*COMMON_OVERRIDES, f"cache_dir={cache_directory}", *overrides])["stages"]

    return run


@pytest.fixture
def run_on_images(run_recipe):
    def run(recipe, *overrides, **image_settings):
        if not Path("photos").exists():
            write_images(Path("photos"), **image_settings)
        return run_recipe(recipe, *IMAGE_OVERRIDES, f"model.classes=[{','.join(CLASSES)}]", *overrides)

    return run


def test_a_sound_file_passes_and_its_review_names_the_metric(run_on_images):
    node = run_on_images("ptq")["validate"]
    assert node["status"] == "ran", node
    assert (node["metrics"]["top1"], node["metrics"]["drop"]) == (1, 0)
    assert not any(name.startswith("selection_") or name.endswith("_missed") for name in node["metrics"])
    review = json.loads(Path(node["files"]["review"]).read_text())
    assert (review["metric"], len(review["samples"]), len(review["history"])) == ("top1", 4, 4)


def test_a_missed_accuracy_gate_is_cached_and_a_missed_speed_gate_is_not(run_on_images, capsys):
    def run_twice(*overrides):
        run_on_images("ptq", "stages.validate.max_error=1e-9", *overrides)
        capsys.readouterr()
        node = run_on_images("ptq", "stages.validate.max_error=1e-9", *overrides)["validate"]
        return node, "validate: running" in capsys.readouterr().out

    node, ran_again = run_twice()
    assert "misses max_error=1e-09" in node["error"]
    assert (ran_again, node["metrics"]["accuracy_gate_missed"]) == (False, 1)
    assert "other_gate_missed" not in node["metrics"]
    node, ran_again = run_twice("stages.validate.seconds=0.01", "stages.validate.min_speedup=1e6")
    assert "misses min_speedup=1e+06" in node["error"]
    assert (ran_again, node["metrics"]["other_gate_missed"]) == (True, 1)


def test_a_sweep_gets_selection_metrics_from_training_images(run_on_images, monkeypatch):
    write_images(Path("photos"))
    for path in sorted(Path("photos/train/red").iterdir())[:2]:  # mislabels 2 of the 16 training images
        path.rename(Path("photos/train/blue", path.name))
    open_runner = run_module.open_runner
    monkeypatch.setattr(run_module, "open_runner", lambda *arguments, is_trial: open_runner(*arguments, is_trial=True))
    metrics = run_on_images("ptq")["validate"]["metrics"]
    assert (metrics["top1"], metrics["selection_top1"], metrics["selection_drop"]) == (1, 0.875, 0)


def compute_confidence(outputs, targets):
    return outputs["logits"].softmax(1).amax(1)


def test_a_registered_metric_is_gated_in_its_own_direction(run_on_images):
    statuses = set()
    for name, higher_is_better in (("confidence", True), ("overconfidence", False)):
        register = register_metric(name, task="classification", higher_is_better=higher_is_better, default_max_drop=0)
        register(compute_confidence)
        node = run_on_images("ptq", f"stages.validate.metric={name}")["validate"]
        assert node["metrics"][f"baseline_{name}"] > 0.5
        statuses.add(node["status"])
    assert statuses == {"ran", "failed"}


def test_a_registered_metric_is_part_of_the_cache_key():
    keys = set()
    for options in ({}, {}, {"higher_is_better": False}):
        register_metric("confidence", task="classification", **options)(compute_confidence)
        keys.add(repr(Validate().get_cache_key()))
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("overrides", "image_settings", "message"),
    [
        (["model.classes=[green,blue,red,white]"], {}, "Set model.classes"),
        (["model.bias=nan"], {}, "NaN or infinite"),
        (["model.trained=false", "stages.baseline.input=model"], {}, "model.trained=true"),
        (["stages.baseline.input=qat", "stages.baseline.float_where_slower=false"], {}, "identical to its baseline"),
        (["stages.validate.metric=map"], {}, "has no metric 'map'"),
        ([], {"val_count": 8}, "at least 10 validation examples"),
        ([], {"val_classes": ["red"]}, "the same class"),
    ],
)
def test_a_run_without_evidence_stops_before_training(run_on_images, overrides, image_settings, message):
    nodes = run_on_images("qat", *overrides, **image_settings)
    assert message in nodes["validate"]["error"]
    assert nodes["qat"]["status"] == "skipped"


def test_a_wrong_class_order_fails_without_training_too(run_on_images):
    node = run_on_images("ptq", "model.classes=[green,blue,red,white]")["validate"]
    assert (node["status"], node["metrics"]["drop"], node["metrics"]["accuracy_gate_missed"]) == ("failed", 0, 1)
    assert "'green' as 'blue'" in node["error"]


def test_a_baseline_that_a_train_node_left_untrained_fails(run_on_images):
    overrides = ["model.trained=false", "stages.float.epochs=0", "stages.qat.epochs=0"]
    node = run_on_images("qat", *overrides, "stages.baseline.input=qat", "stages.export.input=float")["validate"]
    assert "untrained weights" in node["error"]
    assert node["metrics"]["other_gate_missed"] == 1


def test_two_exports_that_give_one_graph_fail(run_on_images):
    node = run_on_images("ptq", "stages.export.input=float")["validate"]
    assert "identical to its baseline" in node["error"]
    assert node["metrics"]["other_gate_missed"] == 1


def test_custom_data_counts_rows_and_says_that_no_drop_is_measured(run_recipe, capsys):
    overrides = [f"data._target_={USER_CODE}.create_batches", "stages.validate.max_drop=0.01"]
    node = run_recipe("generic_ptq", *overrides, "data.arguments={count:12,batch_size:12}")["validate"]
    assert node["status"] == "ran", node
    assert "drop" not in node["metrics"]
    assert (0 < node["metrics"]["output_error"] < 0.1, node["metrics"]["max_drop_unmeasured"]) == (True, 1)
    assert "no drop is measured" in capsys.readouterr().out
    node = run_recipe("generic_ptq", *overrides, "data.arguments={count:9,batch_size:2}")["validate"]
    assert "the data has 9" in node["error"]
