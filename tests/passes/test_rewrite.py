import pytest
import torch
from torch import nn

import qpipe
from qpipe.training.features import compute_feature_loss
from tests.helpers import (
    Net,
    capture_module,
    compute_difference,
    create_block,
    create_chain,
    create_classifier,
    create_images,
    list_operator_names,
)


def test_branches_merge_exactly_and_other_batch_norms_remain():
    def forward(module, x):
        x = module.stem(x)
        return torch.relu(module.dense(x) + module.pointwise(x) + module.skip(x))

    module = Net(
        forward,
        stem=create_block(3, 8),
        skip=nn.BatchNorm2d(8),
        dense=create_block(8, 8, 3, activation=nn.Identity),
        pointwise=create_block(8, 8, 1, activation=nn.Identity),
    )
    model = qpipe.rewrite(capture_module(module))
    assert [list_operator_names(model).count(operator_name) for operator_name in ("conv2d", "batch_norm", "add")] == [
        2,
        1,
        0,
    ]
    assert compute_difference(module, model, create_images()) < 1e-5
    assert model.history.trained
    assert model.history.merged_branches == ("dense.0",)


def test_slow_activations_after_convolutions_become_relu():
    blocks = [
        create_block(3, 8, activation=nn.SiLU),
        create_block(8, 8, activation=nn.Hardswish),
        create_block(8, 8, activation=nn.Mish),
    ]
    module = create_chain(*blocks, nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 2))
    model = qpipe.rewrite(capture_module(module), exclude=["body.2"])
    activations = [name for name in list_operator_names(model) if name in ("relu", "mish", "gelu", "silu")]
    assert activations == ["relu", "relu", "mish", "gelu"]
    assert not model.history.trained
    assert model.history.replaced_activations == {"body.0.2": "relu", "body.1.2": "relu"}


def test_only_a_dynamic_input_size_can_change():
    module = create_classifier()
    model = qpipe.rewrite(qpipe.capture(module, create_images(), dynamic_size=True), size=8)
    assert model.signature.inputs[0].shape == (None, 3, 8, 8)
    with pytest.raises(qpipe.QpipeError, match="dynamic_size=True"):
        qpipe.rewrite(capture_module(module), size=8)


def test_the_feature_loss_ignores_a_linear_map():
    student_features = torch.randn(4, 6, 8, 8)
    teacher_features = nn.Conv2d(6, 20, 1)(student_features).detach()
    assert compute_feature_loss({"x": student_features}, {"x": teacher_features}) < 1e-4
    assert compute_feature_loss({"x": torch.randn_like(student_features)}, {"x": teacher_features}) > 0.9
