"""One pruned and quantized detector, as MLflow and a browser show it."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import qpipe

MARKUP = "<img src=x onerror=document.title='run'><b>"  # in class names, where it must stay text
OVERRIDES = [
    "model=saved",
    "data=yolo",
    "data.root=shapes",
    "stages.prune.ratio=0.2",
    "stages.recover.epochs=1",
    "stages.quantize.exclude=[neck.shrink.0]",
    "stages.quantize.samples=16",
    "stages.export.float_where_slower=false",
    "stages.export.preprocess=true",
    "stages.export.nms=batch",
    "stages.export.score_threshold=0.02",
    "stages.export.register_as=shapes",
    "stages.export.testcase.data_sets=2",
    "stages.validate.max_drop=0.3",
    "stages.validate.min_speedup=0",
    "stages.validate.seconds=0.05",
]


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory, detector, shapes):
    """A directory with the trained detector and its dataset."""
    directory = tmp_path_factory.mktemp("review")
    shutil.copytree(shapes.train[0].path.parents[2], directory / "shapes")
    names = [f"{name}{MARKUP}" for name in shapes.classes]
    description = {"train": "images/train", "val": "images/val", "names": names}
    (directory / "shapes/data.yaml").write_text(json.dumps(description))
    model = detector.copy()
    model.signature = model.signature.replace(classes=names)
    qpipe.save(model, directory / "trained")
    return directory


@pytest.fixture(scope="module")
def summary(working_directory):
    result = run_recipe(working_directory)
    assert result["status"] == "passed", result
    return result


def run_recipe(directory, *overrides):
    with contextlib.chdir(directory):
        return qpipe.run("yolo_prune_qat", [*OVERRIDES, f"model.path={directory / 'trained'}", *overrides])


def test_the_metrics_agree_from_node_to_node(summary):
    metrics = {name: node["metrics"] for name, node in summary["stages"].items()}
    final = metrics["validate"]
    assert final["map50"] > 0.2
    assert final["map"] == pytest.approx(metrics["qat"]["map"], abs=0.02)
    assert final["drop_low"] < final["drop"] < final["drop_high"]
    assert final["integer_share"] > 0.9
    assert final["size_mb"] < final["baseline_size_mb"] / 2.5
    assert metrics["speedup"]["macs"] < 0.8 * metrics["speedup"]["macs_before"]


def test_another_opset_reruns_only_export_and_validate(summary, working_directory):
    nodes = run_recipe(working_directory, "stages.export.opset=19")["stages"]
    assert [name for name in summary["stages"] if nodes[name]["status"] == "ran"] == ["export", "validate"]


def test_the_file_is_a_registered_model_with_its_recipe_and_no_paths(summary, working_directory, monkeypatch):
    import mlflow

    export = summary["stages"]["export"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{working_directory / 'mlflow.db'}")
    model = mlflow.pyfunc.load_model("models:/shapes/1")
    assert model.metadata.signature.inputs.inputs[0].shape == (-1, 3, 64, 64)
    assert model.predict({"images": np.zeros((2, 3, 64, 64), np.uint8)})["pred_boxes"].shape == (2, 300, 4)
    assert "mlflow_model" not in summary["stages"]["baseline"]
    metadata = {entry.key: entry.value for entry in onnx.load(export["files"]["onnx"]).metadata_props}
    recipe = json.loads(metadata["recipe"])
    assert (recipe["name"], recipe["steps"][2]["ratio"]) == ("yolo_prune_qat", 0.2)
    assert str(working_directory.parent).encode() not in Path(export["files"]["onnx"]).read_bytes()
    assert len(list(Path(export["files"]["testcase"]).glob("test_data_set_*/output_*.pb"))) == 2 * 4


def test_a_browser_shows_the_report_without_requests_or_injected_markup(summary):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs Chromium")
    report = Path(summary["stages"]["export"]["files"]["onnx"]).parents[1] / "report.html"
    requests = []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page = browser.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        assert page.locator("body > :first-child h1").inner_text().startswith("Passed: export/model.onnx")
        assert "95% interval" in page.locator("#drop").inner_text()
        assert page.locator("#dag g").count() == 1 + len(summary["stages"])
        rows = [row.split() for row in page.locator("#steps tr").all_inner_texts()[1:]]
        assert " ".join(row[0] for row in rows) == "model float prune speedup recover quantize qat export"
        sizes = [float(row[-1]) for row in rows]
        assert sizes[2] > sizes[3] == sizes[4] > sizes[5]
        assert page.locator("#floats td").all_inner_texts() == ["neck.shrink.0.0", "it is excluded"]
        assert re.search(
            r"neck.lateral.0.0\s+integers\s+24 of 32\s+0\.\d+\s+0\.\d+", page.locator("#layers").inner_text()
        )
        assert page.locator("#samples figure").count() == 8
        assert MARKUP in page.locator("#samples").text_content()
        assert (page.locator("img").count(), page.title()) == (0, "qpipe report")
    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
