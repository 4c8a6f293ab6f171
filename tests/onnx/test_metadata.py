"""The metadata of exported files."""

import json
from pathlib import Path

import pytest
from torch import nn

import qpipe
from qpipe.onnx.files import read_signature, read_target
from tests.helpers import capture_module, create_chain
from tests.onnx.helpers import MODEL_PATH, read_metadata

# qpipe 0.2.0 exported both files from one small classifier.
VERSION_1_DIRECTORY = Path(__file__).parent / "version_1"

RECIPE = """
# @package _global_
defaults:
  - override /model: timm
model: {name: test_resnet, pretrained: false}
data: {image_size: 32}
stages:
  float: {uses: train, epochs: 1}
  quantize:
    input: float
    samples: 8
    rounding: nearest
    max_damage: null
    per_channel: false
    layers: {conv1: {per_channel: true}}
    exclude: ["${oc.env:LAYER_TOKEN}"]
  export:
    input: quantize
    float_where_slower: false
    testcase: {metadata: {token: "${oc.env:LAYER_TOKEN}", note: "input/output"}}
"""


@pytest.mark.parametrize(("name", "target", "dtype"), [("float", None, "float32"), ("int8", "openvino", "uint8")])
def test_files_of_format_version_1_give_their_signature_and_target(name, target, dtype):
    path = VERSION_1_DIRECTORY / f"{name}.onnx"
    signature = read_signature(path)
    assert read_target(path) == target
    assert signature.task == "classification"
    assert signature.classes == ("cat", "dog")
    assert signature.preprocessing.size == (8, 8)
    assert signature.inputs[0].dtype == dtype
    assert [(output.role, output.deployed) for output in signature.outputs] == [("logits", True)]


def test_user_text_is_stored_verbatim_and_other_values_as_json():
    text = '<b>"é"</b> ${oc.env:HOME} a/b\n{not json'
    qpipe.export(
        capture_module(create_chain(nn.Conv2d(3, 2, 1))), MODEL_PATH, metadata={"note": text, "tags": [text, 1]}
    )
    metadata = read_metadata()
    assert metadata["note"] == text
    assert json.loads(metadata["tags"]) == [text, 1]


@pytest.mark.parametrize("metadata", [{"qpipe.contract": "{}"}, {"qpipe.target": "x"}, {1: "x"}, {"path": Path()}])
def test_invalid_metadata_is_refused(metadata):
    with pytest.raises(qpipe.QpipeError, match=r"^metadata: "):
        qpipe.export(capture_module(create_chain(nn.Conv2d(3, 2, 1))), MODEL_PATH, metadata=metadata)


def test_the_recipe_keeps_explicit_defaults_and_holds_no_secret(monkeypatch):
    secret = "layer2.0.conv1"
    monkeypatch.setenv("LAYER_TOKEN", secret)
    Path("recipes").mkdir()
    Path("recipes/secret.yaml").write_text(RECIPE.lstrip())
    summary = qpipe.run("secret", ["tracking=none"])
    assert summary["status"] == "passed", summary
    paths = summary["stages"]["export"]["files"]

    quantize_step = json.loads(read_metadata(paths["onnx"])["recipe"])["steps"][-1]
    assert quantize_step["layers"] == {"conv1": {"per_channel": True}}
    assert quantize_step["exclude"] == ["${oc.env:LAYER_TOKEN}"]
    testcase_metadata = json.loads(Path(paths["testcase"], "meta.json").read_text())
    assert testcase_metadata["user_meta"] == {"token": "${oc.env:LAYER_TOKEN}", "note": "input/output"}
