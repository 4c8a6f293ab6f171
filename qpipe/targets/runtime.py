"""The interface to the library that executes a target's ONNX files. It needs only NumPy."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

Arrays = Sequence[NDArray[Any]]

# More runs give a steadier time for each kernel, but latency pruning profiles eight files.
PROFILED_RUN_COUNT = 5

_IS_FLOAT32_REQUIRED = ContextVar("is_float32_required", default=False)


@contextmanager
def require_float32() -> Iterator[None]:
    """Within the block, runtimes do not lower the precision of float32 layers. Equivalence checks need this.

    Scores and timings are taken outside it, on the defaults that an application gets.
    """
    token = _IS_FLOAT32_REQUIRED.set(True)
    try:
        yield
    finally:
        _IS_FLOAT32_REQUIRED.reset(token)


def is_float32_required() -> bool:
    """Return whether the caller is inside `require_float32`."""
    return _IS_FLOAT32_REQUIRED.get()


@dataclass(frozen=True)
class Kernel:
    """One node of the graph that a runtime executes after its own optimizations."""

    name: str
    operator: str
    milliseconds: float
    is_integer: bool | None  # whether a convolution or matrix product computes in integers; None for others


class Runtime(ABC):
    """One ONNX file, loaded into a runtime in this process."""

    def __init__(self, path: Path, thread_count: int) -> None:
        self.path = path
        self.thread_count = thread_count

    @abstractmethod
    def run(self, inputs: Arrays) -> Arrays:
        """Return the file's outputs for `inputs`, both in the order of the file."""

    def profile(self, inputs: Arrays) -> list[Kernel]:
        """Return the kernels that run for `inputs`, or none if the runtime has no profiler."""
        return []
