"""Preprocessing and non-maximum suppression inside the file, and the example script that uses them."""

import json
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import batched_nms, box_iou

import qpipe
from qpipe.data.transforms import get_image_mode, normalize_pixels, pad_or_crop, scale_to_fit
from qpipe.evaluation.scoring import score_model
from qpipe.hardware.runtimes import run_tensors
from qpipe.ir.preprocessing import Preprocessing
from qpipe.onnx import files, translation
from qpipe.sources.yolo import YoloSource
from qpipe.tasks.loading import create_loader
from qpipe.tasks.registry import get_task, map_outputs_by_role
from tests.helpers import Net, capture_module, create_block, create_chain, create_images
from tests.onnx.helpers import MODEL_PATH, RUNTIMES, export_and_open, read_metadata

REPOSITORY_DIRECTORY = Path(__file__).parents[2]
SCRIPT_PATH = REPOSITORY_DIRECTORY / "examples" / "draw_boxes.py"
CHANNEL_COUNTS = {"gray": 1, "rgb": 3, "bgr": 3, "rgba": 4}


def create_preprocessing_settings(channels, **settings):
    channel_count = CHANNEL_COUNTS[channels]
    mean = [0.1, 0.3, 0.5, 0.7][:channel_count]
    std = [0.2, 0.3, 0.4, 0.5][:channel_count]
    return {"channels": channels, "mean": mean, "std": std, **settings}


def capture_small_detector(channel_count=3):
    module = Net(lambda module, x: module.body(x).flatten(2).sigmoid(), body=create_block(channel_count, 6, 3, 2))
    return qpipe.capture(module, torch.randn(2, channel_count, 16, 24))


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_both_layouts_hold_torchvisions_detections(runtime, detector, shapes):
    pixels = next(iter(create_loader(shapes.val, detector.signature.replace(takes_pixels=True), 3))).inputs[0]
    with torch.no_grad():
        raw_outputs = detector(next(iter(create_loader(shapes.val, detector.signature, 3))).inputs[0])
    export_layout = partial(
        export_and_open, preprocess=True, score_threshold=0.1, iou_threshold=0.5, max_detections=100, opset=13
    )
    counts, boxes, scores, classes = run_tensors(export_layout(detector, runtime, nms="batch"), [pixels])
    (rows,) = run_tensors(export_layout(detector, runtime, nms="flat"), [pixels])
    assert counts.dtype == classes.dtype == torch.int64
    assert counts.shape == (3, 1)
    assert boxes.shape == (3, 100, 4)

    for index, (count,) in enumerate(counts.tolist()):
        raw_boxes = raw_outputs["boxes"][index]
        best_scores, labels = raw_outputs["scores"][index].max(1)
        kept = batched_nms(raw_boxes, best_scores, labels, 0.5)
        expected = torch.cat([raw_boxes, best_scores[:, None], labels[:, None]], 1)[kept[best_scores[kept] > 0.1]]
        padded = torch.cat([boxes[index], scores[index, :, None], classes[index, :, None]], 1)
        assert count == len(expected) > 0
        assert (padded[count:] == -1).all()
        for actual in (padded[:count], rows[rows[:, 0] == index, 1:]):
            torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_images_without_detections(runtime, int8_detector):
    inputs = [torch.zeros(2, 3, 64, 64)]
    counts, *padded = run_tensors(export_and_open(int8_detector, runtime, nms="batch", score_threshold=0.999), inputs)
    assert not counts.any()
    assert all((output == -1).all() for output in padded)
    (rows,) = run_tensors(export_and_open(int8_detector, runtime, nms="flat", score_threshold=0.999), inputs)
    assert rows.shape == (0, 7)


@pytest.mark.parametrize("layout", ["batch", "flat"])
def test_a_file_with_embedded_steps_scores_as_its_model(layout, detector, shapes):
    session = export_and_open(detector, preprocess=True, nms=layout, score_threshold=0.001)
    signature = files.read_signature(MODEL_PATH)
    task = get_task(signature)
    records = []
    for batch in create_loader(shapes.val, signature):
        records += task.create_records(map_outputs_by_role(signature, run_tensors(session, batch.inputs)), batch)
    assert task.compute_metrics(records) == pytest.approx(score_model(detector, shapes.val), abs=1e-3)


def test_the_built_in_detector_takes_any_size(shapes):
    source = YoloSource(loader="yolo", backbone="test_resnet", pretrained=False, width=16, dynamic_size=True)
    model = source.load_model(shapes, 64)
    session = export_and_open(model, size="dynamic", nms="flat", score_threshold=0.0, max_detections=5, opset=13)
    (rows,) = run_tensors(session, [torch.randn(2, 3, 96, 32)])
    assert rows.shape == (10, 7)


def test_preprocess_needs_a_described_model():
    model = capture_module(
        Net(lambda module, x: (module.body(x).flatten(2).sigmoid(), x), body=create_block(3, 6, 3, 2))
    )
    with pytest.raises(qpipe.QpipeError, match="describe"):
        export_and_open(model, preprocess=True)
    preprocessing = {"resize": "letterbox", "channels": "bgr"}
    model = qpipe.describe(model, preprocessing=preprocessing, outputs=["cxcywh_scores"], classes=["a", "é"])
    assert len(run_tensors(export_and_open(model, preprocess=True, nms="batch"), [create_images().byte()])) == 4
    assert json.loads(read_metadata()["classes"]) == ["a", "é"]


@pytest.mark.parametrize("channels", ["gray", "bgr", "rgba"])
def test_preprocess_normalizes_any_channel_count(channels):
    channel_count = CHANNEL_COUNTS[channels]
    model = qpipe.capture(
        create_chain(create_block(channel_count, 8), create_block(8, 8)), torch.randn(2, channel_count, 16, 16)
    )
    model = qpipe.describe(model, preprocessing=create_preprocessing_settings(channels))
    pixels = torch.randint(256, (3, channel_count, 16, 16), dtype=torch.uint8)
    normalized = normalize_pixels(pixels, model.signature.preprocessing)
    for variant, tolerance in ((model, 1e-4), (qpipe.quantize(model, [normalized]), 0.05)):
        (actual,) = run_tensors(export_and_open(variant, preprocess=True), [pixels])
        torch.testing.assert_close(actual, variant(normalized), atol=tolerance * actual.max().item(), rtol=0)


def test_a_wrong_suppression_is_not_written(monkeypatch):
    model = qpipe.describe(capture_small_detector(), preprocessing={}, outputs=["cxcywh_scores"])
    monkeypatch.setitem(
        translation.RULES,
        torch.ops.qpipe.suppress_scores.default,
        lambda builder, node, arguments: builder.add_node("Neg", arguments[1]),
    )
    with pytest.raises(qpipe.QpipeError, match="`nms` differs"):
        export_and_open(model, nms="batch")
    assert not MODEL_PATH.exists()


def test_the_documented_script_draws_the_right_boxes(int8_detector, shapes):
    assert SCRIPT_PATH.read_text() in (REPOSITORY_DIRECTORY / "docs" / "deployment.md").read_text()
    export_and_open(int8_detector, preprocess=True, nms="batch", score_threshold=0.1)
    sample = max(shapes.val, key=lambda sample: (sample.label.boxes[:, 2:] - sample.label.boxes[:, :2]).prod(1).min())
    photo = Image.open(sample.path)
    # The photo is not square, so that the letterbox has padding.
    tall_photo = Image.new("RGB", (photo.width, photo.height * 5 // 4), (114,) * 3)
    tall_photo.paste(photo)
    tall_photo.save("photo.png")

    block_imports = "import sys; sys.modules.update(torch=None, qpipe=None, onnx=None)"
    program = f"{block_imports}; import runpy; runpy.run_path({str(SCRIPT_PATH)!r})"
    output = subprocess.check_output([sys.executable, "-c", program, MODEL_PATH, "photo.png", "drawn.png"], text=True)
    class_name, *box = json.loads(output.splitlines()[0])
    expected_boxes = torch.from_numpy(sample.label.boxes) * torch.tensor(photo.size * 2)
    iou, index = box_iou(torch.tensor([box]), expected_boxes)[0].max(0)
    assert iou > 0.5
    assert class_name == shapes.classes[sample.label.classes[index]]
    assert (np.asarray(Image.open("drawn.png")) == (255, 0, 0)).all(2).sum() > 40


RESIZE_MODES = get_args(Preprocessing.model_fields["resize"].annotation)


@pytest.mark.parametrize(
    ("resize", "channels"), [*((resize, "rgb") for resize in RESIZE_MODES), ("stretch", "gray"), ("letterbox", "rgba")]
)
def test_the_script_preprocesses_as_qpipe_does(resize, channels, monkeypatch):
    settings = create_preprocessing_settings(channels, resize=resize)
    model = capture_small_detector(CHANNEL_COUNTS[channels])
    model = qpipe.describe(model, preprocessing=settings, outputs=["cxcywh_scores"])
    export_and_open(model, preprocess=True, nms="batch", max_detections=1)
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 37, 4), dtype=np.uint8))
    photo.save("photo.png")
    monkeypatch.setattr(sys, "argv", [SCRIPT_PATH.name, str(MODEL_PATH), "photo.png", "drawn.png"])
    variables = runpy.run_path(str(SCRIPT_PATH))

    preprocessing = model.signature.preprocessing
    scaled_photo = scale_to_fit(photo.convert(get_image_mode(preprocessing)), preprocessing)
    expected_input, photo_area = pad_or_crop(scaled_photo, preprocessing)
    assert np.array_equal(variables["pixels"][0].transpose(1, 2, 0), np.atleast_3d(expected_input))
    corners = variables["boxes"][0, 0].reshape(2, 2)
    expected_box = (corners - photo_area[:2]) / scaled_photo.size * photo.size
    assert variables["box"] == pytest.approx(expected_box.flatten(), abs=0.5)
