"""Targets that are defined outside the package."""

import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from torch import nn

import qpipe
from qpipe.hardware.machine import get_cached_measurement
from qpipe.hardware.runtimes import open_session
from qpipe.targets.onnxruntime import OnnxRuntimeTarget
from qpipe.targets.registry import TARGETS, register_target
from qpipe.targets.runtime import Runtime
from qpipe.targets.target import Target, get_target
from tests.helpers import (
    capture_module,
    count_products,
    create_block,
    create_chain,
    create_classifier,
    create_images,
    quantize_module,
)
from tests.onnx.helpers import MODEL_PATH, measure_error


@pytest.fixture(autouse=True)
def _restore_registry(monkeypatch):
    monkeypatch.setattr(TARGETS, "_plugins", TARGETS.get_plugins())


def test_a_subclass_of_a_built_in_target_changes_the_placement():
    @register_target("convolutions_only")
    class ConvolutionsOnly(OnnxRuntimeTarget):
        integer_layers = frozenset({"convolution"})

    module = create_classifier()
    qpipe.export(quantize_module(module, target="convolutions_only"), MODEL_PATH, float_where_slower=False)
    session = open_session("convolutions_only", MODEL_PATH)
    assert count_products(session) == (5, 1)
    assert measure_error(module, session, create_images()) < 0.08


def test_a_new_target_has_its_own_runtime_rewrite_and_limits():
    class ReferenceRuntime(Runtime):
        def run(self, inputs):
            evaluator = ReferenceEvaluator(str(self.path))
            return evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True)))

    @register_target("no_relu")
    class NoRelu(Target):
        def load_model(self, path, thread_count):
            return ReferenceRuntime(path, thread_count)

        def rewrite_onnx(self, builder):
            for node in [node for node in builder.graph if node.op_type == "Relu"]:
                builder.anchor = node
                builder.replace_anchor(builder.add_node("Max", node.inputs[0], builder.add_constant(0)))

        def find_violations(self, model):
            return [f"{node.op_type} is unsupported" for node in model.graph if node.op_type in ("Relu", "Tanh")]

    metrics = qpipe.export(capture_module(create_chain(create_block(3, 4))), MODEL_PATH, target="no_relu")
    assert metrics["output_error"] < 1e-4
    assert [node.op_type for node in onnx.load(MODEL_PATH).graph.node][:2] == ["Conv", "Max"]
    with pytest.raises(qpipe.QpipeError, match="target=no_relu: Tanh is unsupported"):
        qpipe.export(capture_module(create_chain(create_block(3, 4, activation=nn.Tanh))), MODEL_PATH, target="no_relu")


def test_measurements_are_cached_by_the_runtime_version():
    @register_target("not_a_distribution")
    class Versioned(Target):
        pass

    assert get_cached_measurement("not_a_distribution", ["key"], lambda: 1) == 1
    assert get_cached_measurement("not_a_distribution", ["key"], lambda: 2) == 1
    Versioned.get_runtime_version = lambda target: "2.0"
    assert get_cached_measurement("not_a_distribution", ["key"], lambda: 3) == 3


def test_a_missing_runtime_or_binding_is_named():
    @register_target("incomplete")
    class Incomplete(Target):
        distribution = "qpipe-test-runtime"

    with pytest.raises(qpipe.QpipeError, match="target=incomplete needs the package `qpipe-test-runtime`"):
        get_target("incomplete").get_runtime_version()
    with pytest.raises(qpipe.QpipeError, match="must implement load_model"):
        open_session("incomplete", MODEL_PATH).run([])


def test_an_unknown_target_suggests_the_nearest():
    with pytest.raises(qpipe.QpipeError, match="Did you mean 'openvino'"):
        get_target("openvin")
