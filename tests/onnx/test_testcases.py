"""`export_testcase`, `strip` and `unstrip`."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import qpipe
from tests.helpers import (
    Net,
    capture_module,
    create_block,
    create_chain,
    create_classifier,
    create_images,
    quantize_module,
)

CASE_DIRECTORY = Path("case")


def read_tensors(directory, prefix, data_set_index=0):
    data_set_directory = directory / f"test_data_set_{data_set_index}"
    tensor_count = len(list(data_set_directory.glob(f"{prefix}_[0-9]*.pb")))
    protos = [onnx.load_tensor(data_set_directory / f"{prefix}_{index}.pb") for index in range(tensor_count)]
    return {proto.name: onnx.numpy_helper.to_array(proto) for proto in protos}


def read_testcase_metadata(directory):
    return json.loads((directory / "meta.json").read_text())


def run_data_set(directory, data_set_index=0):
    """Return the file's only output, and the expected one."""
    session = onnxruntime.InferenceSession(directory / "model.onnx", providers=["CPUExecutionProvider"])
    (actual,) = session.run(None, read_tensors(directory, "input", data_set_index))
    (expected,) = read_tensors(directory, "output", data_set_index).values()
    return actual, expected


def test_the_layout_with_gradients_a_second_data_set_and_metadata():
    module = Net(lambda module, x, ignored: module.body(x), body=create_block(3, 8), unused=nn.Linear(2, 2)).train()
    inputs = (create_images(2), torch.ones(2))
    output_gradient = torch.randn(2, 8, 16, 16)
    qpipe.onnx.export_testcase(module, inputs, CASE_DIRECTORY, gradients=output_gradient, metadata={"author": "tests"})
    assert (
        qpipe.onnx.export_testcase(module, (create_images(3), torch.ones(3)), CASE_DIRECTORY).name == "test_data_set_1"
    )
    assert module.training
    for data_set_index in (0, 1):
        np.testing.assert_allclose(*run_data_set(CASE_DIRECTORY, data_set_index), atol=1e-4)
    assert list(read_tensors(CASE_DIRECTORY, "input")) == ["input_0"]

    module.eval()(*inputs).backward(output_gradient)
    gradients = read_tensors(CASE_DIRECTORY, "gradient")
    assert list(gradients) == [name for name, _ in module.named_parameters()]
    np.testing.assert_allclose(gradients["body.0.weight"], module.body[0].weight.grad, rtol=1e-3, atol=1e-3)
    np.testing.assert_array_equal(read_tensors(CASE_DIRECTORY, "gradient_input")["output"], output_gradient)
    metadata = read_testcase_metadata(CASE_DIRECTORY)
    assert metadata["user_meta"] == {"author": "tests"}
    assert metadata["strip_large_tensor_data"] is False
    with pytest.raises(qpipe.QpipeError, match="another model"):
        qpipe.onnx.export_testcase(create_classifier(), create_images(), CASE_DIRECTORY)


def test_a_stripped_int8_case_holds_no_weights_and_runs_once_unstripped():
    module = create_chain(create_block(3, 128), create_block(128, 128), nn.Conv2d(128, 4, 1))
    # The scales vary so much that normally distributed noise would be negative.
    nn.init.normal_(module.body[1][1].weight).data.pow_(5)
    qpipe.onnx.export_testcase(quantize_module(module), create_images(), CASE_DIRECTORY, float_where_slower=False)
    np.testing.assert_array_equal(*run_data_set(CASE_DIRECTORY))

    shared_directory = Path("shared")
    qpipe.onnx.strip(CASE_DIRECTORY, shared_directory)
    assert sum(path.stat().st_size for path in shared_directory.rglob("*.*")) < 15_000
    qpipe.onnx.unstrip(shared_directory)
    output, _ = run_data_set(shared_directory)
    assert np.isfinite(output).all()
    graph = onnx.load(shared_directory / "model.onnx").graph
    scale_names = {node.input[1] for node in graph.node if node.op_type == "DequantizeLinear"}
    scales = [onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name in scale_names]
    assert min(scale.min() for scale in scales) > 0
    with pytest.raises(qpipe.QpipeError, match="would be lost"):
        qpipe.onnx.strip(CASE_DIRECTORY, CASE_DIRECTORY)


def test_stripping_one_file_keeps_the_mode_of_its_directory():
    qpipe.export(capture_module(create_chain(nn.Conv2d(3, 64, 3))), "model.onnx")
    private_directory = Path("private")
    private_directory.mkdir(mode=0o700)
    stripped_path = private_directory / "stripped.onnx"
    qpipe.onnx.strip("model.onnx", stripped_path)
    assert stripped_path.stat().st_size < Path("model.onnx").stat().st_size / 3
    qpipe.onnx.unstrip(stripped_path)
    onnx.checker.check_model(stripped_path)
    assert private_directory.stat().st_mode & 0o777 == 0o700


def test_unstripped_indices_are_valid():
    module = Net(lambda module, x: x.flatten(1)[:, module.order], order=torch.randperm(768))
    qpipe.onnx.export_testcase(module, create_images(), CASE_DIRECTORY, strip=True)
    qpipe.onnx.unstrip(CASE_DIRECTORY)
    output, _ = run_data_set(CASE_DIRECTORY)
    assert output.shape == (4, 768)


@pytest.mark.filterwarnings("ignore")
def test_stripped_cases_are_compatible_with_pytorch_pfn_extras():
    pfn_onnx = pytest.importorskip("pytorch_pfn_extras.onnx")
    from pytorch_pfn_extras.onnx.unstrip_tensor import unstrip as unstrip_with_pfn

    module = create_classifier()
    qpipe.onnx.export_testcase(module, create_images(), "stripped_by_qpipe", strip=True)
    unstrip_with_pfn("stripped_by_qpipe", "filled_by_pfn")
    pfn_onnx.export_testcase(module, create_images(), "stripped_by_pfn", strip_large_tensor_data=True)
    qpipe.onnx.unstrip("stripped_by_pfn", "filled_by_qpipe")
    for directory in (Path("filled_by_pfn"), Path("filled_by_qpipe")):
        output, _ = run_data_set(directory)
        assert output.shape == (4, 3)
        assert read_testcase_metadata(directory)["strip_large_tensor_data"] is False
