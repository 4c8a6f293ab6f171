"""A Chrome trace of a few training steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

TRACE_NAME = "trace.json"
_TRACED_STEP_COUNT = 5  # each step adds megabytes to the trace


@contextmanager
def profile_steps(trace_path: Path | None, steps_per_epoch: int, step_count: int) -> Iterator[Callable[[], None]]:
    """Yield the function to call after each step. It does nothing without `trace_path`, or if that file exists.

    The trace spans the end of the first epoch, when kernels are already compiled and evaluation shows too.
    """
    if trace_path is None or trace_path.exists():
        yield lambda: None
        return
    skipped_step_count = max(min(1, step_count - 1), steps_per_epoch + 1 - _TRACED_STEP_COUNT)
    warmup_step_count = min(1, skipped_step_count)
    schedule = torch.profiler.schedule(
        wait=skipped_step_count - warmup_step_count, warmup=warmup_step_count, active=_TRACED_STEP_COUNT, repeat=1
    )

    def write_trace(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(str(trace_path))

    with torch.profiler.profile(schedule=schedule, on_trace_ready=write_trace) as profiler:
        yield profiler.step
