"""Times a file beside its baseline."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from qpipe.evaluation.predictors import OnnxFile
from qpipe.hardware.runtimes import Arrays, Kernel, convert_to_arrays
from qpipe.hardware.timing import Interval, compare_latencies
from qpipe.ir.signature import ModelSignature
from qpipe.ir.structure import resize_batch
from qpipe.tasks.user_batches import get_fixed_batch_size


@dataclass(frozen=True)
class Speed:
    """The timing's metrics, and the runtime's profile of the file."""

    metrics: dict[str, float]
    kernels: list[Kernel]


def measure_speed(
    files: Sequence[OnnxFile],
    example_inputs: Sequence[Sequence[Tensor]],
    *,
    batch_size: int,
    min_seconds: float,
    timeout_seconds: float,
) -> Speed:
    """Time a file, and its baseline if there is one, until the interval is narrow or the timeout passes.

    Args:
        files: The file, and optionally its baseline.
        example_inputs: A batch for each file.
        batch_size: The batch size to time at. A fixed batch size of the file wins, and then holds for the baseline.
        min_seconds: The minimum duration.
        timeout_seconds: The duration after which the timing stops even if it has not converged.
    """
    batch_size = get_fixed_batch_size(files[0].signature) or batch_size
    inputs = [
        create_timing_inputs(file.signature, tensors, batch_size)
        for file, tensors in zip(files, example_inputs, strict=True)
    ]
    sessions = [file.session for file in files]
    comparison = compare_latencies(sessions, inputs, min_seconds=min_seconds, timeout_seconds=timeout_seconds)
    metrics = _name_interval("latency_ms", comparison.get_latency(0))
    if len(files) > 1:
        # A baseline with another fixed batch size is compared on the time for the same number of examples.
        scale = batch_size / (get_fixed_batch_size(files[1].signature) or batch_size)
        metrics["baseline_latency_ms"] = scale * comparison.latencies_ms[1]
        metrics.update(_name_interval("speedup", comparison.get_speedup(0, 1), scale))
    if not comparison.converged:
        metrics["timing_unconverged"] = 1

    kernels = sessions[0].profile(inputs[0])
    is_integer = [kernel.is_integer for kernel in kernels if kernel.is_integer is not None]
    metrics["integer_share"] = sum(is_integer) / max(1, len(is_integer))
    return Speed(metrics, kernels)


def create_timing_inputs(signature: ModelSignature, inputs: Sequence[Tensor], batch_size: int) -> Arrays:
    """Return a batch's `inputs` with each dynamic batch axis cut or repeated to `batch_size`."""
    pairs = zip(signature.inputs, inputs, strict=True)
    return convert_to_arrays(
        [resize_batch(tensor, batch_size) if None in spec.shape else tensor for spec, tensor in pairs]
    )


def _name_interval(name: str, interval: Interval, scale: float = 1.0) -> dict[str, float]:
    return {name: scale * interval.estimate, f"{name}_low": scale * interval.low, f"{name}_high": scale * interval.high}
