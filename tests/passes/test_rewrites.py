"""Each pass removes its pattern from the graph, and leaves the outputs unchanged."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import FrozenBatchNorm2d

from qpipe.passes.attention import decompose_attention
from qpipe.passes.global_pooling import replace_spatial_means
from qpipe.passes.graph_pass import graph_pass
from qpipe.passes.silu import decompose_silu
from qpipe.passes.transposed import replace_transposed_convolutions
from qpipe.targets.simplify import simplify_model
from qpipe.targets.target import get_target
from tests.helpers import (
    Net,
    capture_module,
    compute_difference,
    create_block,
    create_chain,
    create_images,
    list_operator_names,
)


def create_frozen_batch_norm():
    norm = FrozenBatchNorm2d(8)
    norm.bias.normal_()
    return create_chain(nn.Conv2d(3, 8, 3), norm)


def create_grouped_transposed_convolution():
    return create_chain(create_block(3, 8), nn.ConvTranspose2d(8, 12, 2, 2, groups=2), nn.BatchNorm2d(12))


def create_shared_convolution():
    def forward(module, x):
        return module.first_norm(module.conv(x)) * module.second_norm(module.conv(-x))

    return Net(forward, conv=nn.Conv2d(3, 8, 3), first_norm=nn.BatchNorm2d(8), second_norm=nn.BatchNorm2d(8))


def create_convolution_with_two_users():
    def forward(module, x):
        features = module.conv(x)
        return features, module.norm(features)

    return Net(forward, conv=nn.Conv2d(3, 8, 3), norm=nn.BatchNorm2d(8))


def create_parallel_branches():
    def forward(module, x):
        return module.dense(x) + 0.5 * module.pointwise(x) + module.norm(x) + x

    dense = create_block(3, 3, activation=nn.Identity)
    pointwise = create_block(3, 3, 1, activation=nn.Identity)
    return Net(forward, dense=dense, pointwise=pointwise, norm=nn.BatchNorm2d(3))


def create_focus_layer():
    def forward(module, x):
        phases = [x[..., ::2, ::2], x[..., 1::2, ::2], x[..., ::2, 1::2], x[..., 1::2, 1::2]]
        return module.conv(torch.cat(phases, 1))

    return Net(forward, conv=create_block(12, 8))


def create_split_convolution():
    return Net(lambda module, x: module.conv(x).split([16, 32], 1), conv=create_block(3, 48, activation=nn.SiLU))


def create_pyramid_pooling():
    return Net(lambda module, x: [functional.max_pool2d(x, size, 1, size // 2) for size in (5, 9, 13)])


def create_chained_attention():
    def forward(module, x):
        query = functional.scaled_dot_product_attention(x, x, x)
        return functional.scaled_dot_product_attention(query, x, x)

    return Net(forward)


def simplify_for_onnxruntime(model):
    simplify_model(model, get_target("onnxruntime"))


SIMPLIFIED_CASES = {
    "batch norm": (lambda: create_chain(create_block(3, 8), create_block(8, 8, groups=2)), {"batch_norm": 0}),
    "frozen batch norm": (create_frozen_batch_norm, {"mul": 0, "add": 0}),
    "transposed convolution": (create_grouped_transposed_convolution, {"batch_norm": 0}),
    "shared convolution": (create_shared_convolution, {"batch_norm": 0}),
    "convolution with two users": (create_convolution_with_two_users, {"batch_norm": 1}),
    "parallel branches": (create_parallel_branches, {"conv2d": 1, "add": 0}),
    "focus layer": (create_focus_layer, {"cat": 0, "slice": 0}),
    "split": (create_split_convolution, {"split_with_sizes": 0, "conv2d": 2}),
    "pyramid pooling": (create_pyramid_pooling, {"max_pool2d": 3}),
    "swish": (lambda: Net(lambda module, x: x * x.sigmoid()), {"silu": 1, "mul": 0}),
    "softmax": (lambda: Net(lambda module, x: x.softmax(1)), {"permute": 2}),
}


def assert_pass_result(run_pass, module, expected_counts):
    model = capture_module(module)
    run_pass(model)
    model.remove_dead_code()
    assert {name: list_operator_names(model).count(name) for name in expected_counts} == expected_counts
    assert compute_difference(module, model, create_images()) < 1e-5


@pytest.mark.parametrize("case_name", SIMPLIFIED_CASES)
def test_simplification_is_exact(case_name):
    create_module, expected_counts = SIMPLIFIED_CASES[case_name]
    assert_pass_result(simplify_for_onnxruntime, create_module(), expected_counts)


@pytest.mark.parametrize(
    ("run_pass", "create_module", "expected_counts"),
    [
        (decompose_attention, create_chained_attention, {"matmul": 4}),
        (decompose_silu, lambda: create_chain(nn.SiLU()), {"silu": 0, "sigmoid": 1}),
        (replace_spatial_means, lambda: Net(lambda module, x: x.mean((2, 3), True).mean((-1, -2))), {"mean": 0}),
        (
            replace_transposed_convolutions,
            lambda: create_chain(nn.ConvTranspose2d(3, 4, 2, 2), nn.ReLU()),
            {"conv2d": 1},
        ),
    ],
)
def test_preparation_for_quantization_is_exact(run_pass, create_module, expected_counts):
    assert_pass_result(run_pass, create_module(), expected_counts)


def test_exception_names_the_pass():
    @graph_pass
    def read_missing_output(model):
        model.outputs[5]

    with pytest.raises(IndexError, match="Raised in the pass `read_missing_output`"):
        read_missing_output(capture_module(create_chain(nn.ReLU())))
