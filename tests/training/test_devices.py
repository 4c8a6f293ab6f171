"""Without a GPU, the meta device stands in: it has no values, so any copy to the host raises."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qpipe
from qpipe.pruning.mask_enforcement import MaskEnforcer
from qpipe.tasks.loading import create_loader
from qpipe.training.process_group import ProcessGroup
from qpipe.training.schedule import create_schedule
from qpipe.training.settings import TrainSettings
from qpipe.training.step import StepRunner
from tests.helpers import create_images
from tests.training.utils import train_briefly

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


class SynchronizationRecorder(TorchDispatchMode):
    """Records the operators that read values on the host, or that mix tensors of several devices."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        devices = {leaf.device for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)}
        reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        # Indexing is tagged so, but only a boolean mask makes its shape depend on values.
        is_integer_indexing = operator is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in args[1]
        )
        if len(devices) > 1 or (reads_values and not is_integer_indexing):
            self.operators.append(operator)
        return result


@pytest.fixture(scope="module")
def quantized_detector(detector):
    return qpipe.quantize(detector, [create_images(4, 64)], max_damage=None)


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_does_not_synchronize_with_the_host(detector, quantized_detector, shapes, device):
    groups = {"neck": {"optimizer": "sgd"}, "locate": {"optimizer": "muon"}}
    settings = TrainSettings(ema=True, accumulate=2, groups=groups)
    batches = [batch.to(torch.device(device)) for batch in create_loader(shapes.train[:4], detector.signature, 2)]
    teacher = detector.copy().to(device)
    for student in (qpipe.prune(detector, 0.3).to(device), quantized_detector.copy().to(device)):
        schedule = create_schedule(settings, student, 4)
        step_runner = StepRunner(student.train(), teacher, schedule, settings, 10, ProcessGroup())
        mask_enforcer = MaskEnforcer(lambda _: ())
        mask_enforcer.start(student, 0)
        with SynchronizationRecorder() as recorder:
            step_runner.run_step(iter(batches), 2, 0)
            mask_enforcer(student, step_runner.output_model, 0.1)
        assert recorder.operators == []


def test_a_quantized_model_moves_to_another_device(quantized_detector):
    model = quantized_detector.copy().to("meta").train()
    inputs = create_images(2, 64).to("meta")
    with SynchronizationRecorder() as recorder:
        model(inputs)["boxes"].sum().backward()
    assert recorder.operators == []
    assert {tensor.device.type for _, tensor in model.named_tensors()} == {"meta"}


def test_the_device_index_is_kept(quantized_model):
    devices = set()
    with FakeTensorMode(), torch.no_grad():
        for name, tensor in list(quantized_model.named_tensors()):
            quantized_model.set_tensor(name, torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda:1"))
        inputs = [torch.empty(2, 3, 16, 16, device="cuda:1")]
        quantized_model.run(inputs, lambda _, value: devices.add(getattr(value, "device", None)))
    assert devices - {None} == {torch.device("cuda:1")}


def test_a_data_parallel_replica_runs(quantized_model):
    replicas = {module: module._replicate_for_data_parallel() for module in quantized_model.modules()}
    for module, replica in replicas.items():  # as in torch.nn.parallel.replicate, which needs GPUs
        replica._modules = {name: replicas[child] for name, child in module._modules.items()}
        replica._former_parameters = {name: parameter * 1 for name, parameter in module._parameters.items()}
    inputs = create_images()
    assert torch.equal(replicas[quantized_model](inputs), quantized_model(inputs))


@pytest.mark.parametrize("device", DEVICES)
def test_export_between_epochs_changes_nothing(quantized_model, dataset, device):
    def export_model(state, live_model):
        state_before = copy.deepcopy(live_model.state_dict())
        qpipe.export(nn.DataParallel(live_model.train()), f"{state.epoch}.onnx", float_where_slower=False)
        assert live_model.training
        assert live_model.device.type == device
        torch.testing.assert_close(live_model.state_dict(), state_before, rtol=0, atol=0)

    expected = train_briefly(quantized_model.to(device), dataset)
    actual = train_briefly(quantized_model, dataset, on_epoch=export_model)
    tolerance = 0 if device == "cpu" else 1e-3
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)
