import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import qpipe
from qpipe.quantization import sensitivity
from qpipe.quantization.mixed_precision import find_fewest_float_layers
from tests.helpers import (
    Net,
    capture_module,
    compute_difference,
    create_block,
    create_chain,
    create_classifier,
    create_images,
    quantize_module,
)

UNCORRECTED = {"correction": "none", "rounding": "nearest"}


def create_residual_network(depth, transform=lambda x: x):
    def forward(module, x):
        x = transform(module.stem(x))
        for layer in module.layers:
            x = x + layer(x).relu()
        return module.head(x)

    layers = nn.ModuleList(nn.Conv2d(8, 8, 1) for _ in range(depth))
    return Net(forward, stem=nn.Conv2d(3, 8, 1), layers=layers, head=nn.Conv2d(8, 4, 1))


def count_graph_passes(monkeypatch, function):
    """Call `function`, and return how many forward and backward passes it ran."""
    calls = []

    def count_calls(original):
        def call_and_count(*args, **kwargs):
            calls.append(original)
            return original(*args, **kwargs)

        return call_and_count

    with monkeypatch.context() as patch:
        patch.setattr(qpipe.Model, "run", count_calls(qpipe.Model.run))
        patch.setattr(torch.autograd, "grad", count_calls(torch.autograd.grad))
        function()
    return len(calls)


def test_pass_count_does_not_grow_with_depth(monkeypatch):
    def count_passes_at_depth(depth):
        model = capture_module(create_residual_network(depth), 4)
        settings = {"sensitivity": True, "max_damage": None, **UNCORRECTED}
        return count_graph_passes(monkeypatch, lambda: qpipe.quantize(model, [create_images(8, 4)], **settings))

    assert count_passes_at_depth(48) == count_passes_at_depth(16)


@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
def test_estimates_agree_with_measurements(monkeypatch, target):
    model = capture_module(create_residual_network(20), 8)
    batches = [create_images(16, 8)]
    settings = {"layers": {"layers.13": {"activation_bits": 4}}, "sensitivity": True, "max_damage": None}

    def compute_report(measured_layer_count):
        monkeypatch.setattr(sensitivity, "_MEASURED_LAYER_COUNT", measured_layer_count)
        return qpipe.quantize(model, batches, target, **settings, **UNCORRECTED).report["sensitivity"]

    estimated = compute_report(0)
    measured = compute_report(100)
    assert next(iter(estimated)) == next(iter(measured)) == "layers.13"
    for layer, damage in measured.items():
        assert damage / 2.5 < estimated[layer] < 2.5 * damage


@pytest.mark.parametrize(
    "transform",
    [torch.Tensor.detach, lambda x: x + (0 * x).sqrt(), lambda x: x + torch.igamma(x.abs() + 1, x.abs())],
    ids=["detached", "NaN gradient", "no derivative"],
)
def test_sensitive_layer_without_a_gradient_is_still_found(transform):
    module = create_residual_network(14, transform)
    report = quantize_module(module, 4, layers={"stem": {"activation_bits": 4}}, sensitivity=True, **UNCORRECTED).report
    assert next(iter(report["sensitivity"])) == "stem"


@pytest.mark.parametrize("extra_depth", [0, 14], ids=["measured", "estimated"])
def test_default_repair_keeps_only_the_sensitive_layers_in_float(extra_depth):
    head = nn.Conv2d(16, 8, 1)
    extra_layers = [nn.Conv2d(16, 16, 1, bias=False) for _ in range(extra_depth)]
    for layer in extra_layers:
        nn.init.orthogonal_(layer.weight)
    module = create_chain(
        create_block(3, 16, activation=nn.SiLU),
        create_block(16, 16, groups=16),
        create_block(16, 16),
        *extra_layers,
        head,
    )
    with torch.no_grad():
        module.body[0][1].weight[0] = 3000  # one outlier channel leaves no codes for the others
        module.body[1][0].weight[0] /= 3000
    model = capture_module(module)
    batches = [create_images(32)]
    inputs = create_images(8)
    assert compute_difference(module, qpipe.quantize(model, batches, max_damage=None), inputs) > 0.25

    with torch.inference_mode():
        repaired = qpipe.quantize(model, batches)
    assert set(repaired.report["kept_in_float"]) == {"body.0.0", "body.1.0"}
    assert compute_difference(module, repaired, inputs) < 0.05 + 0.005 * extra_depth
    assert compute_difference(module, qpipe.quantize(model, batches, "openvino", max_damage=None), inputs) < 0.2


def test_max_drop_keeps_only_the_sensitive_layer_in_float():
    module = create_classifier()
    settings = {"layers": {"down": {"weight_bits": 4}}, **UNCORRECTED}
    inputs = create_images(32)
    max_drop = compute_difference(module, quantize_module(module, **settings), inputs) / 2
    model = quantize_module(module, max_drop=max_drop, **settings)
    assert model.report["kept_in_float"] == ["down.0"]
    assert next(iter(model.report["sensitivity"])) == "down.0"
    assert compute_difference(module, model, inputs) < max_drop


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda model: math.nan, "the float model's score is nan"),
        (lambda model: math.nan if model.history.target else 1.0, "cannot be met"),
    ],
)
def test_nan_score_never_meets_max_drop(score, message):
    with pytest.raises(qpipe.QpipeError, match=message):
        quantize_module(create_chain(create_block(3, 8)), score=score, max_drop=0.1)


@given(st.integers(1, 500), st.data())
def test_search_finds_the_shortest_prefix_in_logarithmic_builds(layer_count, data):
    required_count = data.draw(st.integers(1, layer_count))
    layers = [f"layer{index}" for index in range(layer_count)]
    built_prefixes = []

    def build_model(prefix):
        built_prefixes.append(prefix)
        return prefix

    model, float_layers = find_fewest_float_layers(layers, build_model, lambda prefix: required_count - len(prefix), 0)
    assert model == float_layers == layers[:required_count]
    assert len(built_prefixes) <= 2 * math.log2(required_count) + 2
