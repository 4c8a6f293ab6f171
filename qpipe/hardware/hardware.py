"""The base class of hardware plug-ins. A hardware plug-in runs and times ONNX files."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from qpipe._utils import timing_lock
from qpipe._utils.settings import Settings
from qpipe.hardware.timing_loop import Turn
from qpipe.targets.runtime import Arrays, Kernel

DEFAULT_HARDWARE = "local"


class HardwareSettings(Settings):
    """The settings that every hardware has. A plug-in adds its own in a subclass."""

    name: str = Field(default=DEFAULT_HARDWARE, description="The hardware plug-in that runs and times ONNX files.")


class Hardware(ABC):
    """A machine that runs ONNX files.

    Subclass this class or a built-in hardware, and decorate the subclass with `register_hardware`.
    """

    name: ClassVar[str]
    settings_type: ClassVar[type[HardwareSettings]] = HardwareSettings

    def __init__(self, settings: HardwareSettings) -> None:
        self.settings = settings

    @abstractmethod
    def run_model(self, session: Session, inputs: Arrays) -> Arrays:
        """Return the outputs of the session's file for `inputs`."""

    @abstractmethod
    def benchmark_models(
        self, sessions: Sequence[Session], inputs: Sequence[Arrays], seconds: float
    ) -> list[list[Turn]]:
        """Time the sessions' files in rotation, each on its own inputs. `timing_loop.time_rounds` is such a loop.

        Args:
            sessions: The files to time.
            inputs: The inputs of each session.
            seconds: The time after which no further round starts.

        Returns:
            At least one round. A round holds one turn for each session, in order.
        """

    @abstractmethod
    def profile_model(self, session: Session, inputs: Arrays) -> list[Kernel]:
        """Return the kernels that the session's runtime executes for `inputs`, with their durations."""

    @abstractmethod
    def get_fingerprint(self) -> Any:
        """Return JSON data that differs whenever timings may differ. It is part of the cache keys."""

    def get_runtime_version(self, runtime: str) -> str:
        """Return the version of the target `runtime` on this hardware, or raise QpipeError if it is missing there."""
        return ""

    def close(self) -> None:  # noqa: B027
        """Release connections and temporary files. `use_hardware` calls this when its block ends."""


@dataclass(frozen=True, eq=False)
class Session:
    """One ONNX file on one hardware. It is hashed by identity, so a plug-in can key its own state by it."""

    hardware: Hardware
    runtime: str  # the name of the target whose runtime executes the file
    path: Path
    thread_count: int

    def run(self, inputs: Arrays) -> Arrays:
        """Return the file's outputs for `inputs`."""
        return self.hardware.run_model(self, inputs)

    def profile(self, inputs: Arrays) -> list[Kernel]:
        """Return the kernels of the runtime's optimized graph, with their durations."""
        with timing_lock.acquire_timing_lock():
            return self.hardware.profile_model(self, inputs)
