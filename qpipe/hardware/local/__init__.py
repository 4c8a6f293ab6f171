"""The machine that qpipe itself runs on."""

import platform
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from qpipe._utils.cpus import get_timing_thread_count
from qpipe.hardware.hardware import Hardware, HardwareSettings, Session
from qpipe.hardware.registry import register_hardware
from qpipe.hardware.timing_loop import Turn, time_rounds
from qpipe.targets.runtime import Arrays, Kernel, Runtime
from qpipe.targets.target import get_target

_CPU_INFO_PATH = Path("/proc/cpuinfo")
_CPU_MODEL_KEYS = ("model name", "flags", "Features", "CPU part")


@register_hardware("local")
class LocalHardware(Hardware):
    """Runs files in this process."""

    def __init__(self, settings: HardwareSettings) -> None:
        super().__init__(settings)
        self._runtimes = WeakKeyDictionary[Session, Runtime]()

    def run_model(self, session: Session, inputs: Arrays) -> Arrays:
        return self._get_runtime(session).run(inputs)

    def benchmark_models(
        self, sessions: Sequence[Session], inputs: Sequence[Arrays], seconds: float
    ) -> list[list[Turn]]:
        functions = [
            partial(self._get_runtime(session).run, arrays) for session, arrays in zip(sessions, inputs, strict=True)
        ]
        return time_rounds(functions, seconds)

    def profile_model(self, session: Session, inputs: Arrays) -> list[Kernel]:
        return self._get_runtime(session).profile(inputs)

    def get_fingerprint(self) -> Any:
        lines = _CPU_INFO_PATH.read_text().splitlines() if _CPU_INFO_PATH.exists() else []
        cpu_model = sorted({line for line in lines if line.startswith(_CPU_MODEL_KEYS)})
        return [platform.node(), platform.machine(), cpu_model, get_timing_thread_count()]

    def get_runtime_version(self, runtime: str) -> str:
        return get_target(runtime).get_runtime_version()

    def _get_runtime(self, session: Session) -> Runtime:
        if session not in self._runtimes:
            self._runtimes[session] = get_target(session.runtime).load_model(session.path, session.thread_count)
        return self._runtimes[session]
