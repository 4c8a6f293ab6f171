"""ONNX Runtime's quantizer and NNCF, each in the configurations that a careful user would try."""

import contextlib
import io

import nncf
import onnx
import onnxruntime
import torch
from nncf.quantization.advanced_parameters import AdvancedQuantizationParameters, OverflowFix
from onnxruntime import quantization
from onnxruntime.quantization.shape_inference import quant_pre_process

onnxruntime.set_default_logger_severity(3)  # errors only
nncf.disable_logging()

OPSET = 18
LAYER_OPERATORS = ["Conv", "Gemm", "MatMul"]
# Without VNNI, products with 8-bit weights saturate.
NEEDS_REDUCED_RANGE = not torch.cpu.get_capabilities().get("avx512_vnni")
MAX_PERCENTILE_IMAGE_COUNT = 32  # ONNX Runtime's percentile calibration keeps every activation in memory


def preprocess_file(path):
    """Apply ONNX Runtime's pre-processing for quantization to the file at `path`, in place."""
    quant_pre_process(path, path, skip_symbolic_shape=True)


def export_float_file(module, images, path):
    """Export `module` to `path` in the form that suits the peers best: pre-processed, with the shape of `images`."""
    torch.onnx.export(
        module, (images,), path, input_names=["images"], opset_version=OPSET, external_data=False, verbose=False
    )
    preprocess_file(path)


def find_tail_node_names(graph):
    """Return the names of the nodes after the last learned layers of `graph`, which a user would keep in float."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    biased_values = set()
    for node in graph.node:
        if node.op_type == "Add" and any(name in initializers for name in node.input):
            biased_values.update(node.input)

    def is_learned_layer(node):
        if node.op_type not in LAYER_OPERATORS or node.input[1] not in initializers:
            return False
        has_bias = len(node.input) > 2 or node.output[0] in biased_values
        # Without a bias, a MatMul or a convolution with one filter is a fixed decoding step.
        return has_bias or (node.op_type != "MatMul" and initializers[node.input[1]].dims[0] > 1)

    values_before_layers = set()
    tail_names = []
    for node in reversed(graph.node):
        if is_learned_layer(node) or values_before_layers.intersection(node.output):
            values_before_layers.update(node.input)
        else:
            tail_names.append(node.name)
    return tail_names


class ImageReader(quantization.CalibrationDataReader):
    """Feeds `images` to ONNX Runtime's calibration, as the input `input_name`."""

    def __init__(self, input_name, images):
        self._feeds = ({input_name: image.numpy()} for image in images)

    def get_next(self):
        return next(self._feeds, None)


def quantize_with_onnxruntime(
    float_path, output_path, images, *, reduce_range, is_transformer=False, method="Percentile"
):
    """Quantize a file with `quantize_static`: per-channel weights, uint8 activations and a float tail.

    Args:
        float_path: The file to quantize.
        output_path: The file to write, which may be `float_path`.
        images: The calibration data, as batches of one image.
        reduce_range: Whether weights have 7 bits, which prevents saturation.
        is_transformer: Whether to quantize only convolutions and matrix products.
        method: The name of a CalibrationMethod.
    """
    graph = onnx.load(float_path).graph
    if method == "Percentile":
        images = images[:MAX_PERCENTILE_IMAGE_COUNT]
    with contextlib.redirect_stdout(io.StringIO()):
        quantization.quantize_static(
            float_path,
            output_path,
            ImageReader(graph.input[0].name, images),
            per_channel=True,
            reduce_range=reduce_range,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod[method],
            nodes_to_exclude=find_tail_node_names(graph),
            op_types_to_quantize=list(LAYER_OPERATORS) if is_transformer else None,
            extra_options={"CalibTensorRangeSymmetric": False},
        )


def quantize_with_nncf(float_path, output_path, images, *, reduce_range, is_transformer=False):
    """Quantize a file with NNCF: its mixed preset and a float tail.

    Args:
        float_path: The file to quantize.
        output_path: The file to write, which may be `float_path`.
        images: The calibration data, as batches of one image.
        reduce_range: Whether every layer gets NNCF's overflow fix, which is 7-bit weights.
        is_transformer: Whether to use NNCF's transformer mode.
    """
    float_model = onnx.load(float_path)
    input_name = float_model.graph.input[0].name
    overflow_fix = OverflowFix.ENABLE if reduce_range else None
    with contextlib.redirect_stdout(io.StringIO()):
        quantized_model = nncf.quantize(
            float_model,
            nncf.Dataset(images, lambda image: {input_name: image.numpy()}),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(images),
            ignored_scope=nncf.IgnoredScope(names=find_tail_node_names(float_model.graph), validate=False),
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
            advanced_parameters=AdvancedQuantizationParameters(overflow_fix=overflow_fix),
        )
    onnx.save(quantized_model, output_path)


QUANTIZERS = {"quantize_static": quantize_with_onnxruntime, "NNCF": quantize_with_nncf}
