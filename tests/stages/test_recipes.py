"""Each shipped recipe, by name, on tiny models."""

from pathlib import Path

import pytest
import torch
from torch import nn

import qpipe
from qpipe.data import demo
from qpipe.onnx.files import read_signature
from tests.helpers import create_block
from tests.stages.user_code import Detector

# Models this small are no faster in int8.
QUICK_OVERRIDES = [
    "tracking=none",
    "stages.validate.seconds=0.01",
    "stages.validate.min_speedup=0",
    "stages.export.float_where_slower=false",
]
TINY_CLASSIFIER = ["model.name=test_resnet", "model.pretrained=false", "data.image_size=32"]
SHORT_RECOVERY = ["stages.recover.epochs=2", "stages.recover.augment.mosaic=0"]
BY_MACS = ["stages.prune.speedup=null", "stages.prune.macs=0.8"]
DETECTOR_RECIPES = {
    "yolo_ptq": [],
    "yolo_qat": [],
    "yolo_prune_qat": ["stages.prune.ratio=0.1", *SHORT_RECOVERY],
    "yolo_fast": [*BY_MACS, *SHORT_RECOVERY, "stages.qat.epochs=1"],
}
CLASSIFIER_RECIPES = {"classifier_ptq": [], "classifier_qat": [], "classifier_prune": SHORT_RECOVERY}
RECIPES_WITH_THEIR_OWN_TEST = {"classifier_fast", "generic_ptq", "prune_qat", "ptq", "qat", "yolo_search"}


def run_passing_recipe(recipe, *overrides):
    summary = qpipe.run(recipe, [*QUICK_OVERRIDES, *overrides])
    assert summary["status"] == "passed", summary
    return summary["stages"]


def list_nodes_that_ran(stages):
    return [name for name, node in stages.items() if node["status"] == "ran"]


def build_segmenter(classes):
    return nn.Sequential(
        create_block(3, 32), create_block(32, 32, stride=2), create_block(32, 32), nn.Conv2d(32, classes, 1)
    )


def build_denoiser():
    return nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 1, 3, padding=1))


@pytest.fixture(scope="module")
def colour_overrides(tmp_path_factory):
    """Classes that a tiny model learns within seconds, and a cache that keeps that model for the module's tests."""
    from PIL import Image

    root = tmp_path_factory.mktemp("colours")
    generator = torch.Generator().manual_seed(0)
    for index in range(150):
        pixels = torch.randint(120, (4, 4, 3), generator=generator, dtype=torch.uint8)
        pixels[..., index % 3] += 120
        path = root / "images" / f"colour{index % 3}" / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.numpy()).resize((32, 32)).save(path)
    return ["data=imagefolder", f"data.root={root / 'images'}", f"cache_dir={root / 'cache'}"]


def test_every_shipped_recipe_has_a_test():
    shipped_recipes = {path.stem for path in (Path(__file__).parents[2] / "recipes").glob("*.yaml")}
    assert shipped_recipes == {*DETECTOR_RECIPES, *CLASSIFIER_RECIPES, *RECIPES_WITH_THEIR_OWN_TEST}


@pytest.mark.parametrize("recipe", DETECTOR_RECIPES)
def test_detector_recipes(recipe, detector):
    qpipe.save(detector, "detector")
    demo.write_box_dataset(Path("shapes"), train=48, val=24)
    overrides = ["model=saved", "model.path=detector", "data=yolo", "data.root=shapes", "goal.max_drop=0.15"]
    stages = run_passing_recipe(recipe, *overrides, *DETECTOR_RECIPES[recipe])
    metrics = stages["validate"]["metrics"]
    assert stages["float"]["metrics"]["epochs"] == 0
    assert metrics["map"] == pytest.approx(metrics["simulated_map"], abs=0.03)
    assert metrics["size_mb"] < 0.6 * metrics["baseline_size_mb"]


@pytest.mark.parametrize("recipe", CLASSIFIER_RECIPES)
def test_classifier_recipes(recipe, colour_overrides):
    stages = run_passing_recipe(recipe, *TINY_CLASSIFIER, *colour_overrides, *CLASSIFIER_RECIPES[recipe])
    metrics = stages["validate"]["metrics"]
    assert metrics["top1"] > 0.9
    assert metrics["size_mb"] < 0.8 * metrics["baseline_size_mb"]


def test_the_fast_recipe_at_a_lower_resolution(colour_overrides):
    overrides = ["model.name=test_efficientnet", "model.pretrained=false", "data.image_size=32"]
    overrides += ["stages.rewrite.size=24", "stages.float.longer=0.6", "stages.adapt.longer=0.2", *SHORT_RECOVERY]
    stages = run_passing_recipe("classifier_fast", *colour_overrides, *overrides, *BY_MACS, "goal.max_drop=0.2")
    assert stages["rewrite"]["metrics"]["activations_replaced"] > 0
    assert stages["adapt"]["metrics"]["epochs"] == 2
    assert read_signature(Path(stages["export"]["files"]["onnx"])).inputs[0].shape == (None, 3, 24, 24)
    assert read_signature(Path(stages["baseline"]["files"]["onnx"])).inputs[0].shape == (None, 3, 32, 32)


def test_a_classifier_on_openvino_and_its_speed_gate(colour_overrides):
    overrides = [*TINY_CLASSIFIER, *colour_overrides, "target=openvino"]
    metrics = run_passing_recipe("classifier_ptq", *overrides)["validate"]["metrics"]
    assert metrics["top1"] == pytest.approx(metrics["simulated_top1"], abs=0.04)
    assert metrics["integer_share"] == 1
    for _ in range(2):
        summary = qpipe.run("classifier_ptq", [*QUICK_OVERRIDES, *overrides, "stages.validate.min_speedup=1000"])
        node = summary["stages"]["validate"]
        assert (node["status"], node["metrics"]["top1"]) == ("failed", metrics["top1"])
        assert "misses min_speedup=1000" in node["error"]


def test_an_opset_that_is_too_old_is_refused_before_any_training():
    overrides = [*TINY_CLASSIFIER, *QUICK_OVERRIDES, "stages.quantize.weight_bits=4", "stages.export.opset=17"]
    stages = qpipe.run("classifier_qat", overrides)["stages"]
    assert stages["float"]["status"] == "skipped"
    assert "needs 21" in stages["export"]["error"]


def test_a_segmenter_is_trained_pruned_quantized_and_gated_on_miou(capsys):
    overrides = ["model=custom", f"model._target_={__name__}.build_segmenter", "model.classes=4", "data.image_size=32"]
    overrides += ["model.outputs=[mask_logits]", "stages.float.epochs=4", "stages.float.lr=0.01", "goal.max_drop=0.05"]
    stages = run_passing_recipe("prune_qat", *overrides, *SHORT_RECOVERY)
    metrics = stages["validate"]["metrics"]
    assert "demo data" in capsys.readouterr().out
    assert metrics["baseline_miou"] > 0.3
    assert metrics["miou"] == pytest.approx(metrics["simulated_miou"], abs=0.01)
    assert stages["speedup"]["metrics"]["macs"] < stages["speedup"]["metrics"]["macs_before"]
    report_path = Path(stages["validate"]["files"]["review"]).parents[1] / "report.html"
    assert 'class="overlay"' in report_path.read_text()


def test_a_grey_denoiser_is_gated_on_psnr():
    demo.write_pair_dataset(Path("pairs"), train=32, val=12)
    overrides = ["model=custom", f"model._target_={__name__}.build_denoiser", "model.preprocessing.channels=gray"]
    overrides += ["data=pairs", "data.root=pairs", "data.image_size=96", "stages.float.lr=0.01"]
    metrics = run_passing_recipe("ptq", *overrides)["validate"]["metrics"]
    assert metrics["psnr"] > 27  # the noisy inputs have 23.5
    broken_overrides = [
        *QUICK_OVERRIDES,
        *overrides,
        "stages.quantize.activation_bits=4",
        "stages.quantize.max_damage=null",
    ]
    assert "misses max_drop=0.2" in qpipe.run("ptq", broken_overrides)["stages"]["validate"]["error"]


def test_a_custom_detector_needs_no_loss_and_no_labels():
    demo.write_box_dataset(Path("shapes"), train=0, val=96)
    torch.save(Detector(16).state_dict(), "detector.pt")
    overrides = ["model=custom", "model._target_=tests.stages.user_code.Detector", "model.width=16"]
    overrides += ["model.weights=detector.pt", "model.outputs=[cxcywh_scores]", "model.classes=names"]
    overrides += ["model.preprocessing.size=32", "data=images", "data.root=shapes/images/val"]
    stages = run_passing_recipe("qat", *overrides)
    assert stages["float"]["metrics"]["epochs"] == 0
    assert stages["qat"]["metrics"]["epochs"] > 0
    assert 0 < stages["validate"]["metrics"]["output_error"] < 0.02
    assert set(list_nodes_that_ran(run_passing_recipe("qat", *overrides))) <= {"validate"}  # a noisy timing is retaken

    torch.manual_seed(1)
    torch.save(Detector(16).state_dict(), "detector.pt")
    stages = run_passing_recipe("qat", *overrides, "~stages.qat", "stages.export.input=quantize")
    assert "quantize" in list_nodes_that_ran(stages)


def test_any_module_with_dict_batches():
    overrides = ["model._target_=tests.stages.user_code.Fusion", "data._target_=tests.stages.user_code.batches"]
    overrides += ["data.arguments.count=20"]
    assert qpipe.run("generic_ptq", [*QUICK_OVERRIDES, *overrides])["status"] == "failed"  # its weights are random

    overrides += ["model.trained=true", "+stages.qat={uses:train,input:quantize,teacher:model}"]
    overrides += ["stages.export.input=qat"]
    assert 0 < run_passing_recipe("generic_ptq", *overrides)["validate"]["metrics"]["output_error"] < 0.05
    summary = qpipe.run("generic_ptq", [*QUICK_OVERRIDES, *overrides, "stages.validate.max_error=1e-6"])
    assert "misses max_error" in summary["stages"]["validate"]["error"]


def test_external_weights_are_logged_with_their_file(monkeypatch):
    import mlflow

    monkeypatch.setattr("qpipe.onnx.files.MAX_INLINE_WEIGHT_BYTES", 10)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').absolute()}")
    Path("recipes").mkdir()
    Path("recipes/plain.yaml").write_text("defaults: [override /model: timm]\nstages: {export: {}}")
    summary = qpipe.run("plain", TINY_CLASSIFIER)
    artifacts = mlflow.MlflowClient().list_artifacts(summary["mlflow_run_id"], "export")
    assert {artifact.path for artifact in artifacts} >= {"export/model.onnx", "export/model.onnx.data"}
    model = mlflow.pyfunc.load_model(summary["stages"]["export"]["mlflow_model"])
    assert model.predict({"x": torch.zeros(2, 3, 32, 32).numpy()})["logits"].shape == (2, 3)
