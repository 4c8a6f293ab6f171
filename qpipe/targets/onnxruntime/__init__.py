"""ONNX Runtime's CPU provider."""

from pathlib import Path
from typing import TYPE_CHECKING

from qpipe.targets.registry import register_target
from qpipe.targets.runtime import Runtime
from qpipe.targets.target import GraphPass, Target

if TYPE_CHECKING:
    from qpipe.ir.onnx_builder import OnnxBuilder


@register_target("onnxruntime")
class OnnxRuntimeTarget(Target):
    """Fuses each DequantizeLinear, operator, QuantizeLinear sequence into an NHWC integer kernel."""

    quantized_outputs = True
    integer_layers = frozenset({"convolution", "linear"})
    integer_operators = frozenset({"add", "mul", "leaky_relu", "sigmoid", "avg_pool2d", "adaptive_avg_pool2d"})
    channels_last = True
    integer_bias = True
    saturating_pairs = True
    bits = frozenset({4, 8, 16})

    def get_graph_passes(self) -> list[GraphPass]:
        from qpipe.passes.softmax import move_softmax_last
        from qpipe.passes.splits import split_convolutions

        # Splitting channels, and a softmax over an inner axis, are slow in this runtime.
        return [split_convolutions, move_softmax_last]

    def rewrite_onnx(self, builder: OnnxBuilder) -> None:
        from qpipe.targets.onnxruntime.channels_last import rewrite_for_channels_last

        rewrite_for_channels_last(builder)

    def load_model(self, path: Path, thread_count: int) -> Runtime:
        from qpipe.targets.onnxruntime.runtime import OnnxRuntime

        return OnnxRuntime(path, thread_count)

    def get_runtime_version(self) -> str:
        # Several distributions provide the module, such as onnxruntime-gpu.
        import onnxruntime

        return str(onnxruntime.__version__)
