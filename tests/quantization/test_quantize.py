import pytest
import torch
from torch import nn

import qpipe
from qpipe.passes import batch_norm_folding
from tests.helpers import (
    Net,
    capture_module,
    compute_difference,
    create_block,
    create_chain,
    create_classifier,
    create_images,
    list_operator_names,
    quantize_module,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "minmax"},
        {"method": "percentile"},
        {"method": "entropy"},
        {"target": "openvino"},
        {"target": "tensorrt"},
        {"symmetric": True, "per_channel": False},
        {"correction": "batchnorm", "rounding": "learned"},
    ],
    ids=str,
)
def test_outputs_stay_close_to_float(settings):
    module = create_classifier()
    assert 0 < compute_difference(module, quantize_module(module, **settings), create_images(16)) < 0.05


@pytest.mark.parametrize("is_training", [False, True])
def test_argument_is_unchanged(is_training):
    model = capture_module(create_classifier()).train(is_training)
    original_state = model.copy().state_dict()
    qpipe.quantize(model, [create_images(1)])
    assert model.training == is_training
    torch.testing.assert_close(model.state_dict(), original_state, rtol=0, atol=0)


def test_later_batches_do_not_change_the_ranges():
    model = quantize_module(create_classifier())
    calibrated_state = model.copy().state_dict()
    model.train()(100 * create_images())
    torch.testing.assert_close(model.state_dict(), calibrated_state, rtol=0, atol=0)
    assert "batch_norm" not in list_operator_names(model)
    assert "relu" not in list_operator_names(model)


def test_boxes_and_scores_do_not_share_a_scale():
    def forward(module, x):
        rows = module.head(module.body(x)).flatten(2).transpose(1, 2)
        return torch.cat([rows[..., :4].exp() * 300, rows[..., 4:].sigmoid()], 2)

    module = Net(forward, body=create_block(3, 16, activation=nn.SiLU), head=nn.Conv2d(16, 6, 1))
    inputs = create_images()
    torch.testing.assert_close(quantize_module(module)(inputs)[..., 4:], module(inputs)[..., 4:], atol=0.03, rtol=0)


def test_last_layer_after_a_softmax_stays_in_float():
    def forward(module, x):
        return module.expectation(module.body(x).softmax(1))

    module = Net(forward, body=create_block(3, 16), expectation=nn.Conv2d(16, 1, 1))
    assert list_operator_names(quantize_module(module)).count("round_weight") == 1


def create_module_with_uneven_channels():
    module = create_chain(create_block(3, 16), create_block(16, 16, groups=16), nn.Conv2d(16, 8, 3))
    norm = module.body[0][1]
    depthwise_layer = module.body[1][0]
    gains = torch.logspace(-2, 0, 16)
    with torch.no_grad():
        norm.weight *= gains
        norm.bias *= gains
        depthwise_layer.weight /= gains[:, None, None, None]
    return module


def create_smooth_images():
    """Neighbouring pixels are correlated, as in photos, which learned rounding depends on."""
    return nn.functional.interpolate(create_images(64, 4), size=16, mode="bilinear") + 0.5


UNCORRECTED_4_BIT = {"weight_bits": 4, "correction": "none"}


@pytest.mark.parametrize(
    ("create_module", "baseline_settings", "improved_settings"),
    [
        (create_module_with_uneven_channels, {"equalize": False}, {}),
        (create_classifier, UNCORRECTED_4_BIT, {"weight_bits": 4, "correction": "bias"}),
        (create_classifier, UNCORRECTED_4_BIT, {"weight_bits": 4, "correction": "batchnorm"}),
        (create_classifier, UNCORRECTED_4_BIT, {**UNCORRECTED_4_BIT, "rounding": "learned"}),
        (create_classifier, {}, {"weight_bits": 16, "activation_bits": 16}),
        (create_classifier, {"layers": {"inner.*": {"activation_bits": 4}}}, {}),
    ],
)
def test_each_technique_reduces_the_error(create_module, baseline_settings, improved_settings):
    module = create_module()
    calibration_images = create_smooth_images()
    test_images = create_smooth_images()
    model = capture_module(module)

    def measure_error(settings):
        settings = {"rounding": "nearest", "max_damage": None, **settings}
        return compute_difference(module, qpipe.quantize(model, [calibration_images], **settings), test_images)

    assert measure_error(improved_settings) < 0.8 * measure_error(baseline_settings)


def test_exclude_selects_layers_by_name():
    model = quantize_module(create_classifier(), exclude=["module.inner", "head"])
    assert list_operator_names(model).count("round_weight") == 2


@pytest.mark.parametrize(
    ("batches", "settings", "message"),
    [
        ([], {}, "no calibration batches"),
        ([create_images(2, 8)], {}, "captured for"),
        ([create_images()], {"exclude": ["stme.0"]}, "Did you mean 'stem.0'"),
        ([create_images()], {"metod": "mse"}, "Did you mean 'method'"),
        ([create_images()], {"target": "openvin"}, "Did you mean 'openvino'"),
        ([create_images()], {"target": "tensorrt", "weight_bits": 16}, r"must be in \[8\]"),
    ],
)
def test_invalid_argument_is_refused(batches, settings, message):
    with pytest.raises(qpipe.QpipeError, match=message):
        qpipe.quantize(capture_module(create_classifier()), batches, **settings)


def test_uncaptured_module_is_refused():
    with pytest.raises(qpipe.QpipeError, match=r"qpipe\.capture"):
        qpipe.quantize(create_classifier(), [create_images()])


def test_quantized_model_is_refused_where_a_float_one_is_needed():
    model = quantize_module(create_classifier())
    for function in (qpipe.prune, qpipe.speedup, lambda model: qpipe.quantize(model, [create_images()])):
        with pytest.raises(qpipe.QpipeError, match="takes a float model"):
            function(model)


def test_pass_that_changes_the_outputs_is_named(monkeypatch):
    monkeypatch.setattr(batch_norm_folding, "rescale_outputs", lambda *arguments: None)
    with pytest.raises(qpipe.QpipeError, match="The pass `fold_batch_norms` changed the model's outputs"):
        quantize_module(create_classifier())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_tensors_stay_on_the_device_of_the_model():
    model = qpipe.quantize(capture_module(create_classifier()).cuda(), [create_images()])
    model.train()(create_images().cuda()).sum().backward()
    qpipe.export(model, "model.onnx")
    assert {tensor.device.type for _, tensor in model.named_tensors()} == {"cuda"}
