"""The base class of targets. A target knows which graphs one runtime runs fast."""

from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from qpipe._utils.errors import QpipeError
from qpipe.targets import registry
from qpipe.targets.runtime import Runtime

if TYPE_CHECKING:
    import onnx_ir as ir

    from qpipe.ir.model import Model
    from qpipe.ir.onnx_builder import OnnxBuilder

type GraphPass = Callable[[Model], None]

DEFAULT_TARGET = "onnxruntime"


class Target:
    """Quantizer placement, rewrites, operator limits and the binding for one runtime.

    Subclass this class or a built-in target, and decorate the subclass with `register_target`. Its module should
    import torch, onnx and the runtime only inside methods, so that a cached run never loads them.
    """

    name: ClassVar[str]

    # Activations are int8 and symmetric, rather than uint8 with a zero point.
    signed: ClassVar[bool] = False
    # An integer operator is fused only if its output is quantized too.
    quantized_outputs: ClassVar[bool] = False
    # The kinds of layer that have an integer kernel. The others only store int8 weights.
    integer_layers: ClassVar[frozenset[str]] = frozenset({"convolution", "linear"})
    # The other ATen operators that have an integer kernel.
    integer_operators: ClassVar[frozenset[str]] = frozenset()
    # The integer kernels use the NHWC layout, and read four channels at a time.
    channels_last: ClassVar[bool] = False
    # The file holds biases as int32.
    integer_bias: ClassVar[bool] = False
    # The file may run on x86 without VNNI, where the sum of two uint8 by int8 products saturates.
    saturating_pairs: ClassVar[bool] = False
    # The bit widths that the runtime accepts.
    bits: ClassVar[frozenset[int]] = frozenset({8})
    # The kernels run multiples of this channel count without padding.
    alignment: ClassVar[int] = 16

    # The target whose runtime computes this one's outputs, if it has no binding. Its files are then never timed.
    fallback_runtime: ClassVar[str | None] = None
    # The Python distribution that holds the runtime, if there is one. Its version is in the key of each measurement.
    distribution: ClassVar[str | None] = None

    @property
    def runtime(self) -> str:
        """The name of the target that runs this target's files."""
        return self.fallback_runtime or self.name

    def get_graph_passes(self) -> list[GraphPass]:
        """Return exact passes over a float model, which run after those that every target shares."""
        return []

    def rewrite_onnx(self, builder: OnnxBuilder) -> None:
        """Rewrite the lowered ONNX graph `builder.graph` in place, without changing its outputs."""

    def find_violations(self, model: ir.Model) -> list[str]:
        """Return one message for each part of the finished ONNX `model` that the runtime would refuse."""
        return []

    def load_model(self, path: Path, thread_count: int) -> Runtime:
        """Load the ONNX file at `path` into the runtime, in this process."""
        raise QpipeError(f"Target '{self.name}' must implement load_model, or set fallback_runtime.")

    def write_native_model(self, path: Path, directory: Path) -> bool:
        """Convert the ONNX file at `path` to the runtime's own format in `directory`. Return False if it has none."""
        return False

    def get_runtime_version(self) -> str:
        """Return the version of the runtime on this machine, or raise QpipeError if it is not installed."""
        if self.distribution is None:
            return ""
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            raise QpipeError(f"target={self.name} needs the package `{self.distribution}`. Install it.") from None


def get_target(name: str) -> Target:
    """Return the target registered as `name`, or raise QpipeError with the nearest name."""
    return registry.TARGETS.get_plugin(name)()
