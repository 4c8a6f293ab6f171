"""Small models and checks that the tests share."""

import onnx
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import qpipe
from qpipe.data.reading import read_dataset
from qpipe.data.settings import DataSettings
from qpipe.hardware.runtimes import convert_to_arrays, open_session
from qpipe.ir.equivalence import compute_relative_error
from qpipe.tasks.registry import get_task_class


def create_block(in_channels, out_channels, kernel=3, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), activation())


class Net(nn.Module):
    """A module from a function of itself and its inputs, and the layers that the function uses."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        for norm in self.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm | nn.GroupNorm | nn.LayerNorm):
                nn.init.uniform_(norm.weight, 0.5, 1.5)
                nn.init.normal_(norm.bias, 0.1, 0.3)
            if isinstance(norm, nn.modules.batchnorm._BatchNorm):
                norm.running_mean.normal_(0, 0.1)
                norm.running_var.uniform_(0.1, 0.4)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def create_chain(*layers):
    return Net(lambda m, x: m.body(x), body=nn.Sequential(*layers))


def create_classifier(classes=3):
    def forward(m, x):
        x = m.stem(x)
        return m.head(m.down(torch.relu(x + m.inner(x))).mean((2, 3)))

    inner = nn.Sequential(
        create_block(32, 32), create_block(32, 32, groups=32), create_block(32, 32, 1, activation=nn.Identity)
    )
    return Net(
        forward,
        stem=create_block(3, 32, stride=2),
        inner=inner,
        down=create_block(32, 64, stride=2),
        head=nn.Linear(64, classes),
    )


def create_images(count=4, side=16):
    return torch.randn(count, 3, side, side)


def capture_module(module, side=16):
    return qpipe.capture(module, (create_images(2, side),))


def quantize_module(module, side=16, **settings):
    return qpipe.quantize(capture_module(module, side), [create_images(32, side)], **settings)


def flatten_tensors(outputs):
    return [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]


@torch.no_grad()
def compute_difference(expected, actual, *inputs):
    return compute_relative_error(flatten_tensors(expected(*inputs)), flatten_tensors(actual(*inputs)))


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def list_operator_names(model):
    from qpipe.ir.operators import get_operator_name

    return [get_operator_name(node) for node in model.graph.nodes]


def list_fused_operators(path):
    return [kernel.operator for kernel in profile_kernels(open_session("onnxruntime", path))]


def profile_kernels(session):
    return session.profile(convert_to_arrays([create_images(1)]))


def count_products(session):
    """How many convolutions and matrix products run in integers, and in float."""
    kinds = [kernel.is_integer for kernel in profile_kernels(session)]
    return kinds.count(True), kinds.count(False)


def read_initializers(path):
    return [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]


def create_demo_dataset(factory, task, format):
    directory = factory.mktemp("demo")
    get_task_class(task).write_demo_dataset(directory)
    return read_dataset(DataSettings(format=format, root=directory))
