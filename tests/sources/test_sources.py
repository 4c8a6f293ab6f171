import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import qpipe
from qpipe import QpipeError
from qpipe.data.dataset import Dataset, Sample, remap_classes
from qpipe.data.labels import BoxLabel, ClassLabel
from qpipe.sources.checkpoints import load_weights, read_checkpoint
from qpipe.sources.custom import yolox
from qpipe.sources.imagenet import match_imagenet_classes
from qpipe.sources.registry import parse_model_settings
from qpipe.tasks.loading import create_loader
from tests.helpers import create_classifier

ALL_LAYERS = ["stem", "inner", "down", "head"]
PETS = ("cat", "dog", "fox")


def create_class_dataset(*classes):
    samples = [Sample(Path("a.jpg"), ClassLabel(index)) for index in range(len(classes))]
    return Dataset(classes, samples, samples)


def create_box_dataset(*classes):
    samples = [Sample(Path("a.jpg"), BoxLabel(*[np.zeros(0)] * 4))]
    return Dataset(classes, samples, samples)


def load_model(dataset, image_size=16, **settings):
    return parse_model_settings(settings).load_model(dataset, image_size)


def load_custom_model(dataset, target="tests.helpers.create_classifier", **settings):
    return load_model(dataset, loader="custom", _target_=target, **settings)


def build_module(seed=None, loaded_layers=(), attribute=None):
    if seed is not None:
        torch.manual_seed(seed)
    module = create_classifier()
    module.unused_head = nn.Linear(2, 2)
    module.names = attribute
    state = torch.load("state.pt") if loaded_layers else {}
    module.load_state_dict({key: state[key] for key in state if key.startswith(tuple(loaded_layers))}, strict=False)
    return module


BUILDER = "tests.sources.test_sources.build_module"


@pytest.mark.parametrize(
    "wrap_state",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "state_dict": {f"module._orig_mod.{name}": value for name, value in state.items()}},
        lambda state: {"model": {name: value.half() for name, value in state.items()}, "ema": None},
    ],
)
def test_checkpoints_load_as_people_save_them(wrap_state):
    source = nn.Linear(2, 2)
    module = nn.Linear(2, 2)
    torch.save(wrap_state(source.state_dict()), "weights.pt")
    load_weights(module, read_checkpoint(Path("weights.pt"), trusted=False))
    torch.testing.assert_close(module.weight, source.weight, atol=1e-3, rtol=0)


def test_a_pickled_module_needs_trust():
    torch.save({"model": nn.Linear(2, 2).half()}, "whole.pt")
    with pytest.raises(QpipeError, match=r"model\.trusted=true"):
        read_checkpoint(Path("whole.pt"), trusted=False)
    assert read_checkpoint(Path("whole.pt"), trusted=True).weight.dtype == torch.float32


def test_weights_that_do_not_fit_are_refused():
    save_file({"weight": torch.zeros(2, 2)}, "part.safetensors")
    with pytest.raises(QpipeError, match=r"does not fit.*bias"):
        load_weights(nn.Linear(2, 2), read_checkpoint(Path("part.safetensors"), trusted=False))


def test_imagenet_classes_keep_their_indices():
    dataset = create_class_dataset("English_springer", "n01440764")
    remapped = remap_classes(dataset, match_imagenet_classes(dataset.classes))
    assert [sample.label.index for sample in remapped.val] == [217, 0]
    assert match_imagenet_classes(["daisy", "roses"]) is None


def test_custom_classes_are_matched_by_name():
    dataset = create_class_dataset("cat", "dog")
    with pytest.raises(QpipeError, match="scores 3 classes, but the data has 2"):
        load_custom_model(dataset)
    signature = load_custom_model(dataset, classes=["dog", "fox", "cat"]).signature
    assert [sample.label.index for sample in remap_classes(dataset, signature.classes).val] == [2, 0]
    assert signature.task == "classification"


@pytest.mark.parametrize("attribute", [{"cat": 2, "dog": 0, "fox": 1}, {"10": "cat", "2": "dog", "9": "fox"}])
def test_a_class_attribute_is_ordered_by_its_indices(attribute):
    model = load_custom_model(create_class_dataset(*PETS), BUILDER, attribute=attribute, classes="names", trained=True)
    assert model.signature.classes == ("dog", "fox", "cat")


def test_a_class_count_is_an_argument_of_the_target():
    assert load_custom_model(create_class_dataset("cat", "dog"), classes=2).signature.classes == ("cat", "dog")


def test_unclear_outputs_ask_for_roles():
    with pytest.raises(QpipeError, match=r"model\.outputs=\[boxes,scores\]"):
        load_custom_model(create_box_dataset("cat"))
    assert load_custom_model(create_box_dataset("cat"), outputs="generic").signature.task is None
    with pytest.raises(QpipeError, match="Did you mean 'logits'"):
        load_custom_model(create_class_dataset(*PETS), outputs=["logit"])


@pytest.mark.parametrize(
    ("settings", "is_trained", "new_layers"),
    [
        ({}, False, ()),
        ({"seed": 1}, False, ()),
        ({"loaded_layers": ALL_LAYERS}, True, ()),
        ({"loaded_layers": ALL_LAYERS, "seed": 1}, True, ()),
        ({"loaded_layers": ALL_LAYERS, "trained": False}, False, ()),
        ({"loaded_layers": ["stem", "inner"]}, False, ("down.0", "head")),
    ],
)
def test_a_target_that_loads_its_own_weights_counts_as_trained(settings, is_trained, new_layers):
    torch.save(create_classifier().state_dict(), "state.pt")
    history = load_custom_model(create_class_dataset(*PETS), BUILDER, **settings).history
    assert (history.trained, history.new_layers) == (is_trained, new_layers)


def test_a_saved_model_stays_trained_and_refuses_another_size():
    dataset = create_class_dataset(*PETS)
    qpipe.save(qpipe.capture(create_classifier(), torch.randn(2, 3, 16, 16)), "plain")
    model = load_custom_model(dataset, "qpipe.load", path="plain")
    assert model.history.trained
    qpipe.save(model, "described")
    with pytest.raises(QpipeError, match=r"data\.image_size"):
        load_model(dataset, 32, loader="custom", _target_="qpipe.load", path="described")


def test_a_saved_model_refuses_the_labels_of_another_task():
    qpipe.save(load_custom_model(create_class_dataset(*PETS), trained=True), "saved")
    with pytest.raises(QpipeError, match="for classification, but the data has bounding boxes"):
        load_custom_model(create_box_dataset(*PETS), "qpipe.load", path="saved")


def test_yolo_decodes_boxes_around_its_anchors():
    settings = {"loader": "yolo", "backbone": "test_resnet", "pretrained": False, "width": 16}
    outputs = load_model(create_box_dataset("a", "b"), (64, 96), **settings)(torch.randn(3, 3, 64, 96))
    assert outputs["scores"].shape == (3, 8 * 12 + 4 * 6 + 2 * 3, 2)
    assert (outputs["boxes"][..., :2] < outputs["anchors"][:, :2]).all()
    assert (outputs["boxes"][..., 2:] > outputs["anchors"][:, :2]).all()
    with pytest.raises(QpipeError, match="multiple of 32"):
        load_model(create_box_dataset("a"), 100, **settings)


def test_a_misspelt_timm_name_gets_a_suggestion():
    with pytest.raises(QpipeError, match="Did you mean 'resnet18'"):
        load_model(create_class_dataset("a"), 32, loader="timm", name="resnett18")


@pytest.mark.parametrize("trained_order", [("type2", "type10"), ("type10", "type2")])
def test_a_timm_checkpoint_gets_the_class_order_that_it_was_trained_with(trained_order):
    colours = {"type10": (255, 0, 0), "type2": (0, 0, 255)}
    for name, colour in colours.items():
        Image.new("RGB", (32, 32), colour).save(f"{name}.png")
    samples = [Sample(Path(f"{name}.png"), ClassLabel(index)) for index, name in enumerate(colours)]
    module = timm.create_model("test_resnet", num_classes=2).eval()
    pixels = torch.tensor([colours[name] for name in trained_order])[..., None, None].expand(2, 3, 32, 32)
    with torch.no_grad():  # a nearest-centroid head
        features = module.forward_head(module.forward_features(pixels / 127.5 - 1), pre_logits=True)
        module.fc.weight.copy_(2 * features)
        module.fc.bias.copy_(-features.square().sum(1))
    save_file(module.state_dict(), "weights.safetensors")
    dataset = Dataset(tuple(colours), samples, samples)
    model = load_model(dataset, 32, loader="timm", name="test_resnet", weights="weights.safetensors")
    assert model.signature.classes == trained_order


def write_timm_directory(directory, **config):
    module = timm.create_model("test_resnet", num_classes=3)
    directory.mkdir(parents=True, exist_ok=True)
    save_file(module.state_dict(), directory / "model.safetensors")
    config = {"input_size": [3, 32, 32], "num_classes": 3, "crop_pct": 0.8, **config}
    document = {"architecture": "test_resnet", "num_classes": 3, "label_names": ["fox", "cat", "dog"]}
    (directory / "config.json").write_text(json.dumps({**document, "pretrained_cfg": config}))
    return module


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_a_fine_tuned_timm_model_keeps_its_head_and_its_preprocessing(crop_mode):
    module = write_timm_directory(Path("tuned"), crop_mode=crop_mode)
    model = load_model(create_class_dataset("cat", "dog"), None, loader="timm", name="local-dir:tuned")
    assert (model.history.trained, model.signature.classes) == (True, ("fox", "cat", "dog"))
    torch.testing.assert_close(model.state_dict()["fc.weight"], module.fc.weight)

    image = Image.radial_gradient("L").resize((120, 60)).convert("RGB")
    image.save("image.png")
    config = timm.data.resolve_model_data_config(timm.create_model("local-dir:tuned"))
    expected = timm.data.create_transform(**config)(image)
    (batch,) = create_loader([Sample(Path("image.png"))], model.signature)
    assert (batch.inputs[0][0] - expected).abs().mean() < 0.02


def test_hub_weights_count_by_their_content(monkeypatch):
    snapshot = Path("hub/models--timm--test_resnet.r160_in1k/snapshots", "0" * 40).absolute()
    write_timm_directory(snapshot)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(snapshot.parents[2]))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    source = parse_model_settings({"loader": "timm", "name": "test_resnet.r160_in1k"})
    assert source.get_cache_key() == [snapshot / "model.safetensors"]
    assert not parse_model_settings({"loader": "timm", "name": "test_resnet"}).is_cacheable


def test_a_yolox_configuration_takes_its_class_count():
    config = SimpleNamespace(num_classes=80, get_model=lambda: nn.Linear(1, config.num_classes))
    assert yolox.build_model(config, num_classes=3).out_features == 3
    with pytest.raises(TypeError, match="no num_class"):
        yolox.build_model(config, num_class=3)
