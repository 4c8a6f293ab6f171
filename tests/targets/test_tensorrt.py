"""TensorRT's rules for explicit quantization."""

import onnx_ir as ir
import pytest

import qpipe
from qpipe.targets.target import get_target
from tests.helpers import quantize_module
from tests.onnx.helpers import MODEL_PATH, create_feature_pyramid, create_transformer, create_upsampler


@pytest.mark.parametrize("create_module", [create_feature_pyramid, create_transformer, create_upsampler])
def test_a_tensorrt_file_follows_the_rules(create_module):
    qpipe.export(quantize_module(create_module(), target="tensorrt"), MODEL_PATH)
    assert get_target("tensorrt").find_violations(ir.load(MODEL_PATH)) == []


def test_the_file_of_another_target_breaks_them():
    qpipe.export(quantize_module(create_upsampler()), MODEL_PATH, float_where_slower=False)
    assert "zero point" in get_target("tensorrt").find_violations(ir.load(MODEL_PATH))[0]
