"""Models that release 0.2.0 saved, in format version 1, still load whole."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import qpipe
from qpipe.ir.history import ModelHistory
from qpipe.ir.migrations import FORMAT_VERSION
from qpipe.ir.preprocessing import Preprocessing

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"


def create_ramp_image(size):
    return torch.linspace(-1, 1, 3 * size * size).view(1, 3, size, size)


def read_fixture_json(name):
    return json.loads((FIXTURE_DIRECTORY / name).read_text())


def assert_recorded_outputs(model, fixture_name):
    expected = [torch.tensor(output) for output in read_fixture_json(f"{fixture_name}_outputs.json")]
    torch.testing.assert_close(model.run([create_ramp_image(8)]), expected)


def test_quantized_detector_keeps_its_signature_and_history():
    model = qpipe.load(FIXTURE_DIRECTORY / "detector")
    signature = model.signature
    assert signature.task == "detection"
    assert signature.classes == ("cat", "dog")
    assert signature.inputs[0].shape == (None, 3, 8, 8)
    assert signature.preprocessing == Preprocessing(
        size=8, resize="letterbox_top_left", channels="bgr", mean=(0, 0, 0), std=(0.5, 0.5, 0.5)
    )
    assert {output.role: output.deployed for output in signature.outputs} == {
        "boxes": True,
        "scores": True,
        "class_logits": False,
        "side_logits": False,
        "anchors": False,
    }
    assert model.history == ModelHistory(target="onnxruntime")
    assert len(model.copy_for_deployment()(create_ramp_image(8))) == 2


def test_masked_model_keeps_its_history_and_can_be_shrunk():
    model = qpipe.load(FIXTURE_DIRECTORY / "masked")
    stored = read_fixture_json("masked/graph.json")["contract"]
    assert model.history.float_training == stored["float_training"]
    assert model.history.masks["5.weight"] == {1: [0, 5, 6, 7]}
    assert model.history.new_layers == ("5",)
    assert not model.history.trained
    assert isinstance(model[1], nn.BatchNorm2d)

    shrunk = qpipe.speedup(model)
    assert shrunk[5].in_features == 4
    assert_recorded_outputs(shrunk, "masked")


@pytest.mark.parametrize("fixture_name", ["detector", "masked"])
def test_outputs_are_unchanged_after_loading_and_saving_again(fixture_name):
    migrated = qpipe.load(FIXTURE_DIRECTORY / fixture_name)
    assert_recorded_outputs(migrated, fixture_name)

    qpipe.save(migrated, "saved")
    assert json.loads(Path("saved/graph.json").read_text())["format_version"] == FORMAT_VERSION
    reloaded = qpipe.load("saved")
    assert reloaded.signature == migrated.signature
    assert reloaded.history == migrated.history
    assert_recorded_outputs(reloaded, fixture_name)


def test_version_1_without_its_later_fields_loads():
    model = qpipe.load(FIXTURE_DIRECTORY / "early_version_1")
    expected = torch.tensor(read_fixture_json("early_version_1_output.json"))
    torch.testing.assert_close(model(create_ramp_image(4)), expected)


def test_newer_version_is_refused():
    qpipe.save(qpipe.load(FIXTURE_DIRECTORY / "masked"), "saved")
    graph_file = Path("saved/graph.json")
    document = json.loads(graph_file.read_text())
    document["format_version"] = FORMAT_VERSION + 1
    graph_file.write_text(json.dumps(document))
    with pytest.raises(qpipe.QpipeError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade qpipe"):
        qpipe.load("saved")
