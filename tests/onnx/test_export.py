"""Opsets, shapes, precision and the equivalence check of `qpipe.export`."""

import math
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import qpipe
from qpipe.hardware.runtimes import open_session, run_tensors
from qpipe.onnx import files, translation
from qpipe.tasks.loading import create_loader
from tests.helpers import (
    Net,
    capture_module,
    create_block,
    create_chain,
    create_classifier,
    create_images,
    flatten_tensors,
    quantize_module,
)
from tests.onnx.helpers import (
    MODEL_PATH,
    RUNTIMES,
    create_feature_pyramid,
    create_transformer,
    export_and_open,
    measure_error,
    read_weight_dtypes,
)


def read_opset():
    (opset_import,) = onnx.load(MODEL_PATH).opset_import
    return opset_import.version


def read_input_shape():
    dimensions = onnx.load(MODEL_PATH).graph.input[0].type.tensor_type.shape.dim
    return [dimension.dim_param or dimension.dim_value for dimension in dimensions]


@pytest.mark.parametrize("opset", [13, 17, 21, 23])
def test_the_opset_is_exact_and_both_runtimes_run_it(opset, detector, int8_detector, shapes):
    photos = next(iter(create_loader(shapes.val, detector.signature, 3))).inputs[0]
    gated = create_chain(
        create_block(3, 8, activation=nn.Hardswish), create_block(8, 8, activation=nn.Mish), nn.GroupNorm(2, 8)
    )
    cases = [
        (detector, photos, 1e-4),
        (int8_detector, photos, 0.1),
        (capture_module(create_transformer()), create_images(3), 1e-4),
        (quantize_module(create_feature_pyramid()), create_images(3), 0.02),
        (capture_module(gated), create_images(3), 1e-4),
    ]
    for model, inputs, tolerance in cases:
        export_and_open(model, opset=opset)
        assert read_opset() == opset
        for runtime in RUNTIMES:
            assert measure_error(model.copy_for_deployment(), open_session(runtime, MODEL_PATH), inputs) < tolerance


@pytest.mark.parametrize(("create_module", "expected_opset"), [(create_classifier, 13), (create_transformer, 17)])
def test_the_default_opset_is_the_lowest_that_decomposes_no_operator(create_module, expected_opset):
    export_and_open(capture_module(create_module()))
    assert read_opset() == expected_opset


def test_an_opset_that_is_too_low_names_the_minimum():
    def forward(module, x):
        return functional.grid_sample(x, module.flow(x).permute(0, 2, 3, 1), align_corners=True)

    module = Net(forward, flow=create_block(3, 2))
    with pytest.raises(qpipe.QpipeError, match="GridSample operator needs 16"):
        export_and_open(capture_module(module), opset=15)
    assert measure_error(module, export_and_open(capture_module(module), opset=16), create_images()) < 1e-4


def test_another_process_writes_the_same_bytes_and_prints_nothing():
    qpipe.save(quantize_module(create_feature_pyramid()), "int8")
    qpipe.export(qpipe.load("int8"), MODEL_PATH)
    program = "import qpipe; qpipe.export(qpipe.load('int8'), 'other/name.onnx')"
    process = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True)
    assert Path("other/name.onnx").read_bytes() == MODEL_PATH.read_bytes()
    assert process.stdout + process.stderr == ""


def test_keyword_inputs_nested_outputs_and_unused_inputs():
    class Nested(nn.Module):
        def forward(self, ignored, x, *, counts):
            return {"x": x * counts[:, None], "pair": (x, x.sum(1) / counts), "constant": torch.ones(2)}

    example = {"ignored": torch.zeros(2, 1), "x": torch.randn(2, 5), "counts": torch.tensor([1, 4])}
    model = qpipe.capture(Nested(), example)
    for runtime in RUNTIMES:
        outputs = run_tensors(export_and_open(model, runtime), list(example.values()))
        torch.testing.assert_close(outputs, flatten_tensors(Nested()(**example)))
    graph = onnx.load(MODEL_PATH).graph
    assert [value.name for value in graph.input] == ["ignored", "x", "counts"]
    assert [value.name for value in graph.output] == ["x_out", "pair_0", "pair_1", "constant"]


def test_batch_and_size_are_dynamic_or_fixed_on_request():
    module = create_classifier()
    model = qpipe.quantize(qpipe.capture(module, create_images(), dynamic_size=True), [create_images(16)])
    assert measure_error(model, export_and_open(model, size="dynamic"), torch.randn(5, 3, 40, 24)) < 0.02
    assert read_input_shape() == ["batch", 3, "height", "width"]
    assert measure_error(model, export_and_open(model, batch=4, size=(32, 8)), torch.randn(4, 3, 32, 8)) < 0.02
    assert read_input_shape() == [4, 3, 32, 8]
    with pytest.raises(qpipe.QpipeError, match="dynamic_size=True"):
        export_and_open(capture_module(module), size="dynamic")


@pytest.mark.parametrize("create_module", [create_feature_pyramid, create_transformer])
def test_fp16_halves_the_weights_and_keeps_float32_inputs_and_outputs(create_module):
    module = create_module()
    assert 0 < measure_error(module, export_and_open(capture_module(module), fp16=True), create_images()) < 0.01
    assert read_weight_dtypes() == {"float16"}


def test_fp16_converts_the_float_layers_of_an_int8_model():
    model = quantize_module(create_classifier(), exclude=["down"])
    assert measure_error(model, export_and_open(model, fp16=True), create_images()) < 0.02
    assert read_weight_dtypes() == {"float16", "int8"}


def test_weights_above_the_size_limit_are_external(monkeypatch):
    module = create_classifier()
    with monkeypatch.context() as patch:
        patch.setattr(files, "MAX_INLINE_WEIGHT_BYTES", 1000)
        size_mb = qpipe.export(capture_module(module), Path("original") / MODEL_PATH)["size_mb"]
    directory = Path("original").rename("moved")
    path = directory / MODEL_PATH
    assert sorted(file.name for file in directory.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert path.stat().st_size < size_mb * 1e6 / 10
    for runtime in RUNTIMES:
        assert measure_error(module, open_session(runtime, path), create_images()) < 1e-4
    # The stale weights file does not count towards a later export's size.
    assert qpipe.export(capture_module(module), path)["size_mb"] == pytest.approx(size_mb, rel=0.2)


def test_scalars_that_are_read_from_constant_tensors():
    def forward(module, x):
        coordinates = torch.arange(16.0, device=x.device)
        rows, columns = torch.meshgrid(coordinates, coordinates, indexing="ij")
        return module.body(x) + x.new_full((16, 16), module.strides[1]) * (rows + columns)

    module = Net(forward, body=create_block(3, 4), strides=torch.tensor([8.0, 16.0]))
    assert measure_error(module, export_and_open(capture_module(module)), create_images()) < 1e-5


@pytest.mark.parametrize("wrong_operator", ["Sigmoid", "Sqrt"], ids=["finite", "nan"])
def test_a_mismatch_names_the_first_layer_that_differs(wrong_operator, monkeypatch):
    def translate_wrongly(builder, node, arguments):
        return builder.add_node(wrong_operator, arguments[0])

    monkeypatch.setitem(translation.RULES, torch.ops.aten.tanh.default, translate_wrongly)
    module = create_chain(create_block(3, 8), create_block(8, 8, activation=nn.Tanh), nn.Conv2d(8, 8, 1))
    with pytest.raises(qpipe.QpipeError, match=r"They first differ at 'body\.1\.2' \(tanh\)"):
        export_and_open(capture_module(module))


def test_a_model_with_nan_outputs_is_not_written():
    model = capture_module(create_chain(create_block(3, 8), nn.Conv2d(8, 4, 1)))
    model.get_parameter("body.1.bias").data[0] = math.nan
    with pytest.raises(qpipe.QpipeError, match="output 'output' has NaN values"):
        export_and_open(model)
    assert list(Path().iterdir()) == []
