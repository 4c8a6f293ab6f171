"""Opens ONNX files on the current hardware, and runs them on tensors."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qpipe._utils.cpus import get_timing_thread_count
from qpipe.hardware.hardware import Session
from qpipe.hardware.registry import get_hardware
from qpipe.targets.runtime import Arrays, Kernel
from qpipe.targets.target import get_target

__all__ = ["Arrays", "Kernel", "Session", "convert_to_arrays", "open_session", "run_tensors"]


def open_session(runtime: str, model: str | Path, threads: int | None = None) -> Session:
    """Return a session for an ONNX file on the current hardware, which loads the file on first use.

    Args:
        runtime: The name of the target whose runtime executes the file.
        model: The path of the file.
        threads: The runtime's thread count. None uses `get_timing_thread_count`.
    """
    thread_count = threads or get_timing_thread_count()
    return Session(get_hardware(), get_target(runtime).runtime, Path(model).absolute(), thread_count)


def convert_to_arrays(tensors: Sequence[Tensor]) -> Arrays:
    """Return `tensors` as contiguous NumPy arrays."""
    return [tensor.detach().cpu().contiguous().numpy() for tensor in tensors]


def run_tensors(session: Session, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the session's outputs for `inputs`. They are copies, since a runtime may reuse its buffers."""
    return [torch.from_numpy(np.array(output)) for output in session.run(convert_to_arrays(inputs))]
