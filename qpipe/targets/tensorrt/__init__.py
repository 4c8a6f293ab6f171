"""TensorRT, in its explicit quantization mode."""

from typing import TYPE_CHECKING

from qpipe.targets.registry import register_target
from qpipe.targets.target import DEFAULT_TARGET, Target

if TYPE_CHECKING:
    import onnx_ir as ir


@register_target("tensorrt")
class TensorRtTarget(Target):
    """Accepts only symmetric int8. It has no binding, so its files are scored but never timed."""

    signed = True
    integer_layers = frozenset({"convolution", "transposed", "linear", "attention"})
    integer_operators = frozenset({"add", "avg_pool2d", "adaptive_avg_pool2d"})
    alignment = 32
    fallback_runtime = DEFAULT_TARGET

    def find_violations(self, model: ir.Model) -> list[str]:
        from qpipe.targets.tensorrt import rules

        return rules.find_violations(model)
