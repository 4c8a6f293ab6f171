import copy
from collections import namedtuple

import pytest
import torch
from torch import nn

import qpipe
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

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")


def test_example_batch_of_one_gives_a_dynamic_batch():
    module = create_classifier()
    model = qpipe.capture(module, (create_images(1),))
    assert compute_difference(module, model, create_images(5)) < 1e-6
    assert set(model.state_dict()) <= set(module.state_dict())


def test_source_is_unchanged():
    module = create_classifier().train()
    original_state = copy.deepcopy(module.state_dict())
    model = capture_module(module)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert module.training
    torch.testing.assert_close(module.state_dict(), original_state)


def test_gradients_and_statistics_match_the_source():
    module = create_classifier()
    model = capture_module(module)
    inputs = create_images()
    module.train()(inputs).square().sum().backward()
    model.train()(inputs).square().sum().backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, module.get_parameter(name).grad)
    torch.testing.assert_close(model.stem[1].running_var, module.stem[1].running_var)


def write_into_slice(module, x):
    features = module.dropout(module.layer(x))
    features[:, :2] = features[:, :2].sigmoid()
    return features


def write_through_view(module, x):
    features = module.dropout(module.layer(x))
    view = features.flatten(2)
    features.mul_(2)
    return view


def scale_without_gradient(module, x):
    with torch.no_grad():
        scale = x.abs().mean((1, 2, 3), keepdim=True)
    return module.dropout(module.layer(x)) * scale


@pytest.mark.parametrize("forward", [write_into_slice, write_through_view, scale_without_gradient])
def test_graph_is_functional_and_keeps_dropout_and_batch_norm(forward):
    module = Net(forward, layer=create_block(3, 8), dropout=nn.Dropout(0.5))
    model = capture_module(module)
    inputs = create_images()
    assert compute_difference(module, model, inputs) < 1e-6
    assert not [name for name in list_operator_names(model) if name.endswith("_")]
    assert "batch_norm" in list_operator_names(model)
    model.train()
    assert not torch.equal(model(inputs), model(inputs))


def test_nested_arguments_and_results():
    extremes_class = namedtuple("Extremes", "low high")

    class Nested(nn.Module):
        def forward(self, batch, scale=1.0, mask=None):
            total = (batch["a"] + batch["b"][0]) * scale
            return {"extremes": extremes_class(total.amin(1), total.amax(1)), "nothing": None}

    def create_batch(size):
        return {"a": torch.randn(size, 3), "b": [torch.randn(size, 3)]}

    model = qpipe.capture(Nested(), {"batch": create_batch(2), "scale": 2.0})
    batch = create_batch(5)
    result = model(batch, scale=2.0)
    assert result["nothing"] is None
    torch.testing.assert_close(result["extremes"].high, Nested()(batch, 2.0)["extremes"].high)
    with pytest.raises(qpipe.QpipeError, match=r"captured with scale=2\.0"):
        model(batch, scale=3.0)


def test_cached_shape_does_not_fix_the_batch():
    def forward(module, x):
        if module.cached_shape != x.shape:
            module.cached_shape = x.shape
            module.ramp = torch.arange(x.shape[-1])
        return x + module.ramp

    module = Net(forward, cached_shape=None)
    module(create_images(2))
    assert capture_module(module).signature.dynamic_batch


def test_fixed_batch_is_reported_and_enforced():
    with pytest.warns(UserWarning, match="fixed batch of 2"):
        model = capture_module(Net(lambda module, x: x.view(2, 3 * 16 * 16)))
    with pytest.raises(qpipe.QpipeError, match="captured for"):
        model(create_images(3))


def test_layers_may_have_the_names_of_model_attributes():
    module = Net(lambda module, x: module.run(module.graph(x)), graph=create_block(3, 4), run=create_block(4, 4))
    assert compute_difference(module, copy.deepcopy(capture_module(module)), create_images()) < 1e-6


def test_cumulative_batch_norm_updates_its_statistics():
    model = capture_module(create_chain(nn.BatchNorm2d(3, momentum=None))).train()
    model(create_images() + 5)
    assert model.body[0].running_mean.min() > 0.2


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda module, x: x if x.sum() > 0 else -x, "cannot capture"),
        (lambda module, x: x + torch.rand_like(x), "must not be random"),
        (lambda module, x: x @ torch.ones(5), "does not run on inputs"),
    ],
)
def test_capture_failure_names_its_cause(forward, message):
    with pytest.raises(qpipe.QpipeError, match=message):
        capture_module(Net(forward))


def test_capture_failure_shows_the_source_line_and_advice():
    def forward(module, x):
        return x if x.mean() > 0 else -x

    with pytest.raises(qpipe.QpipeError, match=r"test_capture\.py, line \d+: `return x if x\.mean.*torch\.where"):
        capture_module(Net(forward))
