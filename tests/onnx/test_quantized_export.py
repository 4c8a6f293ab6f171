"""Quantized files: their weights, their accuracy and the kernels that they run on."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import qpipe
from qpipe.ir.onnx_builder import OnnxBuilder
from qpipe.onnx import files, regions
from tests.helpers import (
    capture_module,
    count_products,
    create_block,
    create_chain,
    create_classifier,
    create_images,
    list_fused_operators,
    quantize_module,
    read_initializers,
)
from tests.onnx.helpers import (
    MODEL_PATH,
    RUNTIMES,
    create_feature_pyramid,
    create_transformer,
    create_upsampler,
    export_and_open,
    measure_error,
    read_weight_dtypes,
)


def test_the_result_is_one_standard_file_with_int8_weights_and_a_dynamic_batch():
    model = quantize_module(create_classifier()).train()
    session = export_and_open(model)
    assert model.training
    assert list(Path().iterdir()) == [MODEL_PATH]
    graph = onnx.load(MODEL_PATH).graph
    assert {node.domain for node in graph.node} == {""}
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert read_weight_dtypes() == {"int8"}
    assert b".py" not in MODEL_PATH.read_bytes()
    assert files.read_target(MODEL_PATH) == "onnxruntime"
    for batch_size in (1, 7):
        assert measure_error(model.eval(), session, create_images(batch_size)) < 0.005


@pytest.mark.parametrize("create_module", [create_classifier, create_feature_pyramid])
def test_onnx_runtime_computes_in_integers_from_the_first_layer_to_the_last(create_module):
    module = create_module()
    session = export_and_open(quantize_module(module))
    operators = list_fused_operators(MODEL_PATH)
    _, float_kernel_count = count_products(session)
    assert float_kernel_count == 0
    assert operators.count("QuantizeLinear") == 1
    assert operators.count("DequantizeLinear") == 0
    assert measure_error(module, session, create_images()) < 0.08


@pytest.mark.parametrize(
    ("create_module", "target", "expected_kernel_count"),
    [
        (create_feature_pyramid, "openvino", 5),
        (create_transformer, "onnxruntime", 6),
        (create_transformer, "openvino", 6),
        (lambda: create_chain(create_block(3, 8), create_block(8, 8)), "onnxruntime", 2),
        (create_upsampler, "onnxruntime", 3),
        (create_upsampler, "openvino", 3),
    ],
)
def test_each_runtime_fuses_layers_into_integer_kernels(create_module, target, expected_kernel_count):
    module = create_module()
    session = export_and_open(quantize_module(module, target=target), target)
    assert measure_error(module, session, create_images()) < 0.08
    integer_kernel_count, _ = count_products(session)
    assert integer_kernel_count == expected_kernel_count


@pytest.mark.parametrize("target", RUNTIMES)
def test_maximal_inputs_and_weights_do_not_saturate(target):
    """On x86 without VNNI, weights that use all eight bits would halve these sums."""
    module = create_chain(
        nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 144, 4)
    )
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.9, 1)
    inputs = 1 - torch.rand(4, 3, 16, 16) / 20
    session = export_and_open(qpipe.quantize(capture_module(module), [inputs], target), target, inputs=inputs)
    assert measure_error(module, session, inputs) < 0.01


def test_a_near_zero_filter_does_not_overflow_the_bias():
    module = create_chain(create_block(3, 8), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))
    with torch.no_grad():
        module.body[1].weight[:4] *= 1e-9
        module.body[1].bias[:4] = 1
    assert measure_error(module, export_and_open(quantize_module(module)), create_images()) < 0.03


def test_four_and_sixteen_bits_raise_the_opset():
    layers = {"down": {"weight_bits": 4, "activation_bits": 4}, "stem": {"activation_bits": 16}}
    model = quantize_module(create_classifier(), layers=layers)
    with pytest.raises(qpipe.QpipeError, match="needs 21"):
        qpipe.export(model, MODEL_PATH, opset=18)
    assert measure_error(model, export_and_open(model), create_images()) < 0.02
    assert onnx.TensorProto.INT4 in {tensor.data_type for tensor in onnx.load(MODEL_PATH).graph.initializer}


@pytest.mark.parametrize(("integer_ms", "float_ms", "expected_kernel_count"), [(2, 1, 0), (1, 2, 5)])
def test_regions_that_are_slower_in_integers_run_in_float(integer_ms, float_ms, expected_kernel_count, monkeypatch):
    def simulate_latencies(sessions, *args, **kwargs):
        return [float(np.dot(count_products(session), (integer_ms, float_ms))) for session in sessions]

    monkeypatch.setattr(regions, "measure_latencies", simulate_latencies)
    module = create_feature_pyramid()
    session = export_and_open(quantize_module(module), float_where_slower=True)
    integer_kernel_count, _ = count_products(session)
    assert integer_kernel_count == expected_kernel_count
    assert "DequantizeLinear" not in list_fused_operators(MODEL_PATH)
    assert read_weight_dtypes() == {"int8"}
    assert measure_error(module, session, create_images()) < 0.08


def test_a_wrong_file_does_not_replace_an_existing_one(monkeypatch):
    add_constant = OnnxBuilder.add_constant

    def double_float_constants(builder, values, *dtype_and_name):
        return add_constant(builder, values if dtype_and_name else np.multiply(values, 2), *dtype_and_name)

    monkeypatch.setattr(OnnxBuilder, "add_constant", double_float_constants)
    MODEL_PATH.write_text("existing")
    with pytest.raises(qpipe.QpipeError, match="does not compute what the model does"):
        export_and_open(quantize_module(create_classifier()))
    assert MODEL_PATH.read_text() == "existing"


def test_the_file_keeps_two_of_four_sparsity():
    sparse_model = qpipe.prune(
        capture_module(create_chain(create_block(3, 16), create_block(16, 16), nn.Conv2d(16, 8, 3))), pattern="2:4"
    )
    model = qpipe.quantize(sparse_model, [create_images(16)], rounding="learned")
    metrics = qpipe.export(model, MODEL_PATH, float_where_slower=False)
    weights = [array for array in read_initializers(MODEL_PATH) if array.ndim == 4 and array.shape[1] == 16]
    nonzero_counts = [np.count_nonzero(weight.reshape(-1, 4, 4, 3, 3), axis=2).max() for weight in weights]
    assert nonzero_counts == [2, 2]
    assert 0.4 < metrics["sparsity"] < 0.55
