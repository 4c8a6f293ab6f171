"""Checkpoints go in, and files that a real ultralytics loads come out."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import qpipe
from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Dataset, Sample
from qpipe.data.labels import ClassLabel
from qpipe.data.reading import read_dataset
from qpipe.data.settings import DataSettings
from qpipe.hardware.runtimes import open_session, run_tensors
from qpipe.ir.structure import unflatten_structure
from qpipe.sources.ultralytics.loss import CheckpointLoss
from qpipe.tasks.loading import create_loader
from qpipe.training.schedule import create_schedule
from qpipe.training.settings import TrainSettings
from tests.sources.ultralytics_models import (
    CLASSES,
    NO_DATA,
    SIZE,
    create_source,
    import_ultralytics,
    write_checkpoint,
    write_dataset,
)

IMAGES = [np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8) for shape in ((30, 100), (90, 40))]
SCORE_NAMES = {
    "classify": ("top1", "metrics/accuracy_top1"),
    "detect": ("map", "metrics/mAP50-95(B)"),
    "segment": ("mask_map", "metrics/mAP50-95(M)"),
    "pose": ("pose_map", "metrics/mAP50-95(P)"),
    "obb": ("obb_map", "metrics/mAP50-95(B)"),
}
QUICK_RUN = ["tracking=none", "stages.validate=null", "stages.export.float_where_slower=false"]


@pytest.fixture(autouse=True)
def ultralytics(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.getbasetemp()))
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    return import_ultralytics()


def read_metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def read_test_dataset(task, path):
    return read_dataset(DataSettings(format="imagefolder" if task == "classify" else "yolo", root=path))


def replace_validation_labels(application):
    """Label the validation images with some of the model's predictions, so that its score is neither 0 nor 1."""
    for result in application.predict("dataset/val/images", conf=0.002, verbose=False):
        label_path = Path("dataset/val/labels", Path(result.path).stem + ".txt")
        label_path.unlink()
        height, width = result.orig_shape
        boxes = (result.boxes if result.obb is None else result.obb).xyxy
        is_inside = (boxes[:, :2] > 4).all(1) & (boxes[:, 2] < width - 4) & (boxes[:, 3] < height - 4)
        result[is_inside.nonzero()[:6:2, 0]].save_txt(label_path)


@pytest.mark.parametrize(
    ("yaml_name", "task", "end2end"),
    [
        ("yolov5", "detect", False),
        ("yolov10n", "detect", True),
        ("yolo26", "detect", False),
        ("yolov8-seg", "segment", False),
        ("yolo26-seg", "segment", True),
        ("yolo26-pose", "pose", False),
        ("yolo12-obb", "obb", False),
        ("yolo11-cls", "classify", False),
    ],
)
def test_each_head_exports_a_drop_in_file_and_has_its_own_loss(ultralytics, yaml_name, task, end2end):
    write_checkpoint(yaml_name, task)
    source = create_source(end2end=end2end)
    qpipe.save(source.load_model(NO_DATA, None), "saved")
    model = qpipe.load("saved")
    qpipe.export(model, "model.onnx")

    network = ultralytics.YOLO("best.pt").model.eval()
    if end2end:
        network.end2end = True
    images = torch.rand(1, 3, SIZE, SIZE)
    expected_outputs = network(images)[0]
    expected_outputs = list(expected_outputs) if task == "segment" else [expected_outputs]
    actual_outputs = run_tensors(open_session("onnxruntime", "model.onnx"), [images])
    if end2end:  # rows with nearly equal scores may swap
        actual_outputs[0] = actual_outputs[0][..., 4]
        expected_outputs[0] = expected_outputs[0][..., 4]
    torch.testing.assert_close(actual_outputs, expected_outputs, atol=1e-2, rtol=1e-3)
    graph = onnx.load("model.onnx").graph
    assert "ScatterND" not in {node.op_type for node in graph.node}  # which decoding in place would give
    assert [value.name for value in (*graph.input, *graph.output)][:2] == ["images", "output0"]

    application = ultralytics.YOLO("model.onnx")
    for image in IMAGES:
        (result,) = application.predict(image, conf=1e-5, max_det=3, verbose=False)
        assert result.names == dict(enumerate(CLASSES))
        predictions = {"classify": "probs", "segment": "masks", "pose": "keypoints", "obb": "obb", "detect": "boxes"}
        assert getattr(result, predictions[task]) is not None
    assert application.task == task

    data_path = write_dataset(task)
    if task != "classify":
        replace_validation_labels(application)
    dataset = read_test_dataset(task, data_path)
    score_name, validator_name = SCORE_NAMES[task]
    validator_scores = application.val(data=data_path, plots=False, workers=0, project=Path.cwd()).results_dict
    score = qpipe.evaluate_model("model.onnx", dataset.val, seconds=0)[score_name]
    assert score > 0
    # These masks cover about ten prototype pixels, so the rasterization of one pixel moves their score.
    assert score == pytest.approx(validator_scores[validator_name], abs=0.05 if task == "segment" else 0.01)

    batch = next(iter(create_loader(dataset.train, model.signature, 4)))
    outputs = unflatten_structure(model.signature.results, model.train().run(batch.inputs))
    source.create_loss(model)(outputs, batch.targets).backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    assert all(gradient is not None and gradient.isfinite().all() for gradient in gradients)


def test_loss_equals_that_of_ultralytics(ultralytics):
    write_checkpoint("yolo11", box=3.0)
    source = create_source()
    model = source.load_model(NO_DATA, (64, 96))
    images = torch.rand(2, 3, 64, 96)
    boxes = torch.tensor([[[24.0, 16, 72, 48], [0, 0, 0, 0]], [[0, 0, 48, 64], [48, 0, 96, 32]]])
    actual_loss = source.create_loss(model)(model(images), {"boxes": boxes, "labels": torch.tensor([[2, -1], [0, 1]])})

    network = ultralytics.YOLO("best.pt").model.eval()
    network.args = ultralytics.cfg.get_cfg(overrides={"box": 3.0})
    batch = {
        "img": images,
        "batch_idx": torch.tensor([0.0, 1, 1]),
        "cls": torch.tensor([[2.0], [0], [1]]),
        "bboxes": torch.tensor([[0.5, 0.5, 0.5, 0.5], [0.25, 0.5, 0.5, 1], [0.75, 0.25, 0.5, 0.5]]),
    }
    assert actual_loss.item() == pytest.approx(network.loss(batch)[0].sum().item() / 2, rel=1e-3)


def test_fused_nms_free_checkpoint_gives_final_detections(ultralytics):
    write_checkpoint("yolo26")
    network = ultralytics.YOLO("best.pt").model
    network.end2end = True
    torch.save({"model": network.fuse(verbose=False), "train_args": {"imgsz": SIZE}}, "best.pt")
    model = create_source().load_model(NO_DATA, None)
    assert model.signature.outputs[0].role == "selected_boxes"
    assert create_source().create_loss(model) is None


def test_classifier_gets_the_pixels_of_its_validator(ultralytics):
    write_checkpoint("yolo11-cls", "classify")
    model = create_source().load_model(NO_DATA, None)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 144, 3), np.uint8))
    image.save("image.png")
    (batch,) = create_loader([Sample(Path("image.png"), ClassLabel(0))], model.signature)
    torch.testing.assert_close(batch.inputs[0][0], ultralytics.data.augment.classify_transforms(SIZE)(image))


def test_checkpoint_gives_defaults_and_metadata_follows_the_final_size(ultralytics):
    write_checkpoint("yolov8", imgsz=90, fliplr=0.0, degrees=20.0)
    model = create_source(dynamic_size=True).load_model(NO_DATA, None)
    assert model.signature.preprocessing.size == (96, 96)
    augmentation = create_schedule(TrainSettings(augment={"degrees": 5}), model, sample_count=8).augment
    assert (augmentation.flip, augmentation.mosaic, augmentation.degrees) == (0, 1, 5)

    for settings in ({"size": (32, 64), "batch": "dynamic"}, {"size": "dynamic"}):
        qpipe.export(model, "model.onnx", **settings)
        assert read_metadata("model.onnx")["imgsz"] == ("[96, 96]" if settings["size"] == "dynamic" else "[32, 64]")
        assert len(ultralytics.YOLO("model.onnx").predict(IMAGES[1], verbose=False)) == 1


def test_checkpoint_with_other_code_is_refused_unless_trusted():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("created",)

    write_checkpoint("yolo11-cls", "classify")
    torch.save({**torch.load("best.pt", weights_only=False), "extra": Payload()}, "best.pt")
    with pytest.raises(QpipeError, match=r"could run code\. Set model\.trusted=true"):
        create_source().load_model(NO_DATA, None)
    assert not Path("created").exists()
    assert create_source(trusted=True).load_model(NO_DATA, None).signature.classes == CLASSES


def test_invalid_input_is_refused_with_its_setting(monkeypatch):
    write_checkpoint("yolo11")
    with pytest.raises(QpipeError, match=r"class names differ.*'bird'.*'cat'.*model\.classes"):
        create_source().load_model(Dataset(("bird",), [], []), None)
    with pytest.raises(QpipeError, match="is a model for detection"):
        create_source().load_model(Dataset(CLASSES, [Sample(Path("a.png"), ClassLabel(0))], []), None)
    with pytest.raises(QpipeError, match=r"data\.image_size must be a multiple"):
        create_source().load_model(NO_DATA, 100)
    with pytest.raises(QpipeError, match="no NMS-free head"):
        create_source(end2end=True).load_model(NO_DATA, None)
    Path("best.pt").write_bytes(Path("best.pt").read_bytes()[:9999])
    with pytest.raises(QpipeError, match=r"cannot read 'best\.pt'"):
        create_source().load_model(NO_DATA, None)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(QpipeError, match="pip install ultralytics"):
        create_source()


def test_ptq_from_paths_gives_files_for_val_and_track(ultralytics):
    write_checkpoint("yolo11")
    overrides = ["model=best.pt", f"data={write_dataset()}", "target=openvino", "stages.baseline=null", *QUICK_RUN]
    overrides += ["stages.export.metadata={line:7}", "stages.export.batch=dynamic"]
    files = qpipe.run("ptq", overrides)["stages"]["export"]["files"]
    assert read_metadata(files["onnx"])["line"] == "7"
    for path in (Path(files["onnx"]), *Path(files["openvino"]).iterdir()):
        assert os.fsencode(Path.cwd()) not in path.read_bytes()
    for path in (files["onnx"], files["openvino"]):
        metrics = ultralytics.YOLO(path).val(data="dataset/data.yaml", plots=False, workers=0, project=Path.cwd())
        assert metrics.names == dict(enumerate(CLASSES))
        assert ultralytics.YOLO(path).predict(IMAGES[0], verbose=False)[0].orig_shape == (30, 100)
        assert len(ultralytics.YOLO(path).track(IMAGES[1], verbose=False)) == 1

    script = (
        f"import sys, qpipe; summary = qpipe.run('ptq', {overrides!r}); "
        "assert summary['model']['status'] == 'cached'; assert 'torch' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", script],
        check=True,
        env={**os.environ, "PYTHONPATH": str(Path(qpipe.__file__).parents[1])},
    )


def compute_constant_loss(outputs, targets):
    return 0 * outputs[0].sum() + 7


def test_loss_setting_wins_over_the_checkpoint_and_long_form_works(monkeypatch):
    write_checkpoint("yolov8")
    monkeypatch.setattr(CheckpointLoss, "__call__", lambda *_: pytest.fail("the checkpoint's loss was called"))
    overrides = ["model=ultralytics", "model.weights=best.pt", "model.trusted=true", "model.preprocessing.size=32"]
    overrides += [
        f"data={write_dataset()}",
        "stages.baseline=null",
        "stages.quantize=null",
        "stages.export.input=float",
    ]
    overrides += ["stages.float.epochs=1", f"stages.float.loss._target_={__name__}.compute_constant_loss"]
    files = qpipe.run("ptq", [*overrides, *QUICK_RUN])["stages"]["export"]["files"]
    assert json.loads(read_metadata(files["onnx"])["imgsz"]) == [32, 32]


def test_prune_qat_gives_a_checkpoint_that_ultralytics_exports_and_fine_tunes(ultralytics, monkeypatch):
    write_checkpoint("yolo11", layers=[[-1, 1, "C3k2", [1024, False]], [-1, 1, "C2PSA", [1024]]])
    loss_calls = []
    compute_loss = CheckpointLoss.__call__
    monkeypatch.setattr(CheckpointLoss, "__call__", lambda *args: loss_calls.append(1) or compute_loss(*args))
    overrides = ["model=best.pt", f"data={write_dataset()}", "tracking=none", "stages.recover.epochs=1"]
    overrides += [f"stages.{name}=null" for name in ("quantize", "qat", "export", "baseline", "validate")]
    summary = qpipe.run("prune_qat", overrides)
    assert summary["status"] == "passed"
    assert loss_calls

    def count_parameters(path):
        return sum(parameter.numel() for parameter in ultralytics.YOLO(path).model.parameters())

    path = Path(summary["stages"]["checkpoint"]["files"]["pt"]).copy("pruned.pt")
    assert not any("qpipe" in name for name in torch.serialization.get_unsafe_globals_in_checkpoint(path))
    assert count_parameters(path) < 0.9 * count_parameters("best.pt")
    exported_path = ultralytics.YOLO(path).export(format="onnx", simplify=False)
    assert read_metadata(exported_path)["imgsz"] == str([SIZE, SIZE])

    class PrunedTrainer(ultralytics.models.yolo.detect.DetectionTrainer):
        def get_model(self, cfg=None, weights=None, verbose=True):
            return weights

    monkeypatch.setitem(ultralytics.settings, "mlflow", False)
    application = ultralytics.YOLO(path)
    application.train(
        trainer=PrunedTrainer, data="dataset/data.yaml", epochs=1, workers=0, plots=False, project=Path.cwd(), amp=False
    )
    assert count_parameters(application.trainer.last) == count_parameters(path)
