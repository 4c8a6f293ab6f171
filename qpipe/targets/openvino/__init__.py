"""OpenVINO's CPU plug-in."""

from pathlib import Path
from typing import TYPE_CHECKING

from qpipe.targets.registry import register_target
from qpipe.targets.runtime import Runtime
from qpipe.targets.target import Target

if TYPE_CHECKING:
    from qpipe.ir.onnx_builder import OnnxBuilder


@register_target("openvino")
class OpenVinoTarget(Target):
    """Runs a layer in integers if its inputs are quantized, and fuses the activation that follows it."""

    integer_layers = frozenset({"convolution", "transposed", "linear"})
    integer_operators = frozenset({"add", "mul", "avg_pool2d", "adaptive_avg_pool2d"})
    saturating_pairs = True
    bits = frozenset({4, 8, 16})
    distribution = "openvino"

    def rewrite_onnx(self, builder: OnnxBuilder) -> None:
        from qpipe.targets.openvino.pointwise_weights import fold_pointwise_weights

        fold_pointwise_weights(builder)

    def load_model(self, path: Path, thread_count: int) -> Runtime:
        self.get_runtime_version()  # raises if OpenVINO is not installed
        from qpipe.targets.openvino.runtime import OpenVinoRuntime

        return OpenVinoRuntime(path, thread_count)

    def write_native_model(self, path: Path, directory: Path) -> bool:
        from qpipe.targets.openvino.runtime import convert_model

        directory.mkdir(exist_ok=True)
        convert_model(path, directory / f"{path.stem}.xml")
        return True
