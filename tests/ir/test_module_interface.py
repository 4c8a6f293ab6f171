"""Each `nn.Module` idiom either works on a captured model, or raises an error that names `restore_module`."""

import copy
import pickle
import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import qpipe
from tests.helpers import Net, capture_module, compute_difference, create_images


def create_module():
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 8, 3, bias=False),
        bn1=nn.BatchNorm2d(8),
        relu=nn.ReLU(),
        stage=nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.5)),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        neck=nn.BatchNorm1d(8),
        fc=nn.Linear(8, 3),
    )
    return nn.Sequential(layers).eval()


@pytest.fixture(scope="module")
def captured_pair():
    torch.manual_seed(0)
    module = create_module()
    return module, capture_module(module)


@pytest.fixture
def module(captured_pair):
    return copy.deepcopy(captured_pair[0])


@pytest.fixture
def model(captured_pair):
    return captured_pair[1].copy()


def freeze_batch_norm_2d(network):
    for layer in network.train().modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()


def enable_only_dropout(network):
    for layer in network.eval().modules():
        if isinstance(layer, nn.Dropout):
            layer.train()


def zero_convolution_biases(network):
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.zeros_(layer.bias)


SUPPORTED_EDITS = {
    "eval of one layer": lambda network: network.train().bn1.eval(),
    "eval of a block": lambda network: network.train().stage.eval(),
    "train of an indexed layer": lambda network: network.stage[1].train(),
    "loop over BatchNorm2d": freeze_batch_norm_2d,
    "loop over Dropout": enable_only_dropout,
    "loop over Conv2d": zero_convolution_biases,
    "new parameter value": lambda network: setattr(network.fc, "weight", nn.Parameter(torch.ones(3, 8))),
    "new buffer value": lambda network: setattr(network.bn1, "running_mean", torch.ones(8)),
    "hook on the model": lambda network: network.register_forward_hook(lambda _, inputs, output: 2 * output),
}


@pytest.mark.parametrize("edit_name", SUPPORTED_EDITS)
def test_supported_edit_has_the_same_effect_as_on_the_source(edit_name, module, model):
    inputs = create_images()
    outputs = []
    for network in (module, model):
        SUPPORTED_EDITS[edit_name](network)
        torch.manual_seed(1)
        outputs.append(network(inputs))
    torch.testing.assert_close(outputs[1], outputs[0])
    for name, tensor in model.state_dict().items():
        torch.testing.assert_close(tensor, module.state_dict()[name])


UNSUPPORTED_CALLS = {
    "forward hook": lambda model: model.fc.register_forward_hook(print),
    "forward pre-hook": lambda model: model.fc.register_forward_pre_hook(print),
    "backward hook": lambda model: model.fc.register_full_backward_hook(print),
    "backward pre-hook": lambda model: model.stage.register_full_backward_pre_hook(print),
    "legacy backward hook": lambda model: model.fc.register_backward_hook(print),
    "call": lambda model: model.conv1(create_images()),
    "new head": lambda model: setattr(model, "fc", nn.Linear(8, 5)),
    "new activation": lambda model: setattr(model, "relu", nn.SiLU()),
    "new item": lambda model: model.stage.__setitem__(0, nn.Identity()),
    "set_submodule": lambda model: model.set_submodule("stage.0", nn.Identity()),
    "deleted layer": lambda model: delattr(model, "fc"),
    "removed bias": lambda model: setattr(model.fc, "bias", None),
    "added bias": lambda model: setattr(model.conv1, "bias", nn.Parameter(torch.ones(8))),
    "set hyperparameter": lambda model: setattr(model.bn1, "momentum", 0.01),
    "get hyperparameter": lambda model: model.conv1.stride,
    "layer without tensors": lambda model: model.relu,
    "negative index": lambda model: model.stage[-1],
    "length": lambda model: len(model.stage),
    "SyncBatchNorm": nn.SyncBatchNorm.convert_sync_batchnorm,
    "update_bn": lambda model: torch.optim.swa_utils.update_bn([create_images()], model),
    "torch pruning": lambda model: prune.l1_unstructured(model.fc, "weight", 0.5),
    "parametrization": lambda model: parametrizations.weight_norm(model.fc),
}


@pytest.mark.parametrize("call_name", UNSUPPORTED_CALLS)
def test_unsupported_call_names_restore_module_and_changes_nothing(call_name, module, model):
    with pytest.raises(qpipe.QpipeError, match=r"qpipe\.restore_module"):
        UNSUPPORTED_CALLS[call_name](model)
    assert compute_difference(module, model, create_images()) < 1e-6


def test_attribute_probes_behave_as_on_any_module(model):
    assert model.fc.in_features == 8
    assert model.fc.out_features == 3
    assert hasattr(model.fc, "weight")
    assert not hasattr(model.fc, "kernel_size")
    assert getattr(model, "config", None) is None
    assert not isinstance(model.stage, nn.Dropout)
    assert "fc" in repr(model)


def test_block_that_calls_functional_dropout_is_no_dropout_layer():
    inner = Net(lambda module, x: nn.functional.dropout(x.relu(), 0.5, module.training))
    model = capture_module(Net(lambda module, x: module.inner(x), inner=inner))
    assert not isinstance(model.inner, nn.Dropout)
    model.inner.train()
    inputs = create_images()
    assert not torch.equal(model(inputs), model(inputs))


def round_trip_through_torch_save(model):
    torch.save(model, "model.pt")
    return torch.load("model.pt", weights_only=False)


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), round_trip_through_torch_save]
)
def test_duplicate_keeps_tensors_modes_and_metadata(duplicate, is_quantized, model):
    if is_quantized:
        model = qpipe.quantize(model, [create_images(16)])
    model.train().stage.eval()
    new_model = duplicate(model)
    assert [layer.training for layer in new_model.modules()] == [layer.training for layer in model.modules()]
    assert new_model.signature == model.signature
    assert new_model.history == model.history
    assert new_model.graph is not model.graph
    assert new_model.fc.weight is not model.fc.weight
    assert isinstance(new_model.fc, nn.Linear)
    assert compute_difference(model, new_model, create_images()) == 0


def test_deepcopy_keeps_an_optimizer_attached_to_its_model(model):
    optimizer = torch.optim.SGD(model.fc.parameters())
    new_model, new_optimizer = copy.deepcopy((model, optimizer))
    assert new_optimizer.param_groups[0]["params"][0] is new_model.fc.weight


def test_state_dict_loads_in_both_directions(module, model):
    other_module = create_module()
    other_module.load_state_dict(model.state_dict())
    assert compute_difference(module, other_module, create_images()) == 0

    other_module = create_module()
    model.load_state_dict(other_module.state_dict())
    assert compute_difference(other_module, model, create_images()) < 1e-6


def test_model_can_be_wrapped_and_captured_again(model):
    wrapper = nn.Sequential(model, nn.Softmax(1))
    assert compute_difference(wrapper, capture_module(wrapper), create_images()) < 1e-6


def test_data_parallel_replica_trains_the_original(monkeypatch, module, model):
    def broadcast_on_cpu(tensors, devices, detach=False):
        return [[tensor * 1 for tensor in tensors] for _ in devices]

    monkeypatch.setattr(sys.modules["torch.nn.parallel.replicate"], "_broadcast_coalesced_reshape", broadcast_on_cpu)
    (replica,) = nn.parallel.replicate(model, [0])
    inputs = create_images()
    replica(inputs).sum().backward()
    module(inputs).sum().backward()
    torch.testing.assert_close(model.conv1.weight.grad, module.conv1.weight.grad)


def test_cast_model_runs_on_inputs_of_its_new_dtype(module, model):
    inputs = create_images()
    torch.testing.assert_close(model.half()(inputs.half()).float(), module(inputs), rtol=0.02, atol=0.02)
    with pytest.raises(qpipe.QpipeError, match=r"parameters are now torch\.float16.*restore_module"):
        qpipe.quantize(model, [inputs])


def test_cast_of_quantizer_scales_is_refused(model):
    half_model = qpipe.quantize(model, [create_images()]).half()
    with pytest.raises(qpipe.QpipeError, match=r"scales need float32.*restore_module"):
        half_model(create_images().half())
