"""`annotate`, `as_output` and `grad`, which a `forward` method calls."""

import onnx
import pytest
import torch
from torch import nn

import qpipe
from qpipe.hardware.runtimes import run_tensors
from tests.helpers import Net, capture_module, count_parameters, create_block, create_images, quantize_module
from tests.onnx.helpers import MODEL_PATH, export_and_open, measure_error


def create_annotated_module():
    def forward(module, x):
        x = qpipe.onnx.as_output("features", module.stem(x))
        with qpipe.onnx.annotate(part="neck", level=2):
            x = module.neck(x)
        return module.head(x)

    return Net(forward, stem=create_block(3, 16), neck=create_block(16, 64), head=nn.Conv2d(64, 4, 3))


def create_saliency_module():
    def forward(module, x):
        x = x.requires_grad_()
        scores = module.head(module.body(x).mean((2, 3)))
        return scores, qpipe.onnx.grad(scores[:, 0], x)[0]

    body = nn.Sequential(
        create_block(3, 8, 3, 2, activation=nn.SiLU), nn.MaxPool2d(3, 2, 1), create_block(8, 8, groups=2)
    )
    return Net(forward, body=body, head=nn.Linear(8, 2))


@pytest.mark.parametrize("variant", ["float", "pruned", "int8"])
def test_the_file_has_annotations_and_intermediate_outputs(variant):
    module = create_annotated_module()
    inputs = create_images()
    model = quantize_module(module) if variant == "int8" else capture_module(module)
    if variant == "pruned":
        model = qpipe.speedup(qpipe.prune(model, 0.5))
        assert count_parameters(model) < count_parameters(module)
    qpipe.save(model, "saved")
    assert isinstance(model(inputs), torch.Tensor)

    _, features = run_tensors(export_and_open(qpipe.load("saved")), [inputs])
    torch.testing.assert_close(features, module.stem(inputs), atol=0.3 if variant == "int8" else 1e-4, rtol=0.1)
    graph = onnx.load(MODEL_PATH).graph
    assert [value.name for value in graph.output] == ["output", "features"]
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    annotations = [{entry.key: entry.value for entry in node.metadata_props} for node in convolutions]
    assert annotations == [{}, {"part": "neck", "level": "2"}, {}]


def test_a_gradient_exports_as_standard_operators():
    module = create_saliency_module()
    inputs = create_images(5)
    scores, gradient = module(inputs.clone())
    compute_gradient = torch.func.grad(lambda x: module.head(module.body(x).mean((2, 3)))[:, 0].sum())
    torch.testing.assert_close(gradient, compute_gradient(inputs))

    qpipe.save(capture_module(module), "saved")
    outputs = run_tensors(export_and_open(qpipe.load("saved")), [inputs])
    torch.testing.assert_close(outputs, [scores, gradient], atol=1e-5, rtol=1e-3)
    assert {node.domain for node in onnx.load(MODEL_PATH).graph.node} == {""}
    int8_model = quantize_module(module)
    assert measure_error(int8_model, export_and_open(int8_model), inputs) < 0.05


def test_gradients_with_respect_to_an_activation_and_a_weight():
    def forward(module, x):
        with torch.enable_grad():
            activation = module.first(x)
            return qpipe.onnx.grad(module.second(activation).square().sum(), [activation, module.second.weight])

    module = Net(forward, first=create_block(3, 4), second=nn.Conv2d(4, 6, 3, 2, 1, groups=2))
    inputs = create_images(3)
    outputs = run_tensors(export_and_open(capture_module(module)), [inputs])
    torch.testing.assert_close(outputs, list(module(inputs)), atol=1e-3, rtol=1e-3)
