"""OpenVINO's limits and defaults, and timing trials that a runtime refuses."""

import numpy as np
import pytest
from torch import nn

import qpipe
from qpipe._utils.errors import QpipeError
from qpipe.hardware.runtimes import convert_to_arrays
from qpipe.targets.openvino import OpenVinoTarget
from qpipe.targets.runtime import require_float32
from tests.helpers import Net, capture_module, create_block, create_classifier, create_images, quantize_module
from tests.onnx.helpers import MODEL_PATH


def test_float_pointwise_convolution_may_read_a_split(monkeypatch):
    def forward(module, x):
        left, right = module.stem(x).split([16, 16], 1)
        return left + module.pointwise(right)

    def select_every_node(model, _):
        return {node.name for node in model.graph.nodes}

    module = Net(forward, stem=create_block(3, 32, activation=nn.SiLU), pointwise=create_block(16, 16, 1))
    monkeypatch.setattr("qpipe.onnx.export.select_float_nodes", select_every_node)
    metrics = qpipe.export(quantize_module(module, target="openvino"), MODEL_PATH)
    assert metrics["layers_faster_in_float"] == 2


def test_variant_that_the_runtime_refuses_is_no_candidate(monkeypatch):
    model = quantize_module(create_classifier(), target="openvino")
    load_model = OpenVinoTarget.load_model

    def refuse_trial_files(target, path, thread_count):
        if path.name != MODEL_PATH.name:
            raise RuntimeError("unsupported graph")
        return load_model(target, path, thread_count)

    monkeypatch.setattr(OpenVinoTarget, "load_model", refuse_trial_files)
    assert qpipe.export(model, MODEL_PATH)["layers_faster_in_float"] == 0
    with pytest.raises(QpipeError, match="openvino cannot run it: unsupported graph"):
        qpipe.export(model, "other.onnx")


def test_file_runs_on_the_default_precision_unless_float32_is_required():
    import openvino

    qpipe.export(capture_module(create_classifier()), MODEL_PATH, target="openvino", batch=1)
    inputs = convert_to_arrays([create_images(1)])
    runtime = OpenVinoTarget().load_model(MODEL_PATH, 1)

    def run_with_config(config):
        return openvino.Core().compile_model(MODEL_PATH, "CPU", {"INFERENCE_NUM_THREADS": 1, **config})(inputs)[0]

    assert np.array_equal(runtime.run(inputs)[0], run_with_config({}))
    with require_float32():
        assert np.array_equal(runtime.run(inputs)[0], run_with_config({"INFERENCE_PRECISION_HINT": "f32"}))
