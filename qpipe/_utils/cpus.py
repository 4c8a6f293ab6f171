"""How many CPUs this process may use, and how it divides them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_TIMING_THREADS_VARIABLE = "QPIPE_TIMING_THREADS"
# Loading is about a tenth of a training step on a CPU. More workers only pay beside a GPU, and contend for the GIL.
_CPUS_PER_WORKER = 4
_MAX_WORKER_COUNT = 8

_job_count = ContextVar("job_count", default=1)
_worker_count = ContextVar[int | None]("worker_count", default=None)


def count_usable_cpus(only_physical_cores: bool = False) -> int:
    """Return the CPUs that the affinity mask and the container's quota allow, or PYTHON_CPU_COUNT if it is set."""
    if "PYTHON_CPU_COUNT" in os.environ:
        return os.process_cpu_count() or 1
    import joblib

    return int(min(joblib.cpu_count(), joblib.cpu_count(only_physical_cores=only_physical_cores)))


def get_cpu_count() -> int:
    """Return this process's part of the usable CPUs, beside parallel sweep jobs and torchrun ranks."""
    process_count = _job_count.get() * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, count_usable_cpus() // process_count)


def get_worker_count() -> int:
    """Return the number of threads that prepare batches: `data.workers`, or else by this process's CPUs."""
    worker_count = _worker_count.get()
    if worker_count is not None:
        return worker_count
    return min(get_cpu_count() // _CPUS_PER_WORKER, _MAX_WORKER_COUNT)


def get_timing_thread_count() -> int:
    """Return the threads that a file is timed with: the usable physical cores, up to the user's OMP_NUM_THREADS."""
    if _TIMING_THREADS_VARIABLE in os.environ:
        return int(os.environ[_TIMING_THREADS_VARIABLE])
    core_count = count_usable_cpus(only_physical_cores=True)
    thread_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    is_torchrun_default = thread_limit == "1" and "TORCHELASTIC_RUN_ID" in os.environ
    if not thread_limit.isdecimal() or is_torchrun_default:
        return core_count
    return min(core_count, int(thread_limit) or core_count)


def export_timing_thread_count() -> None:
    """Pass the thread count on to child processes, whose OMP_NUM_THREADS a sweep's launcher sets for its own use."""
    os.environ[_TIMING_THREADS_VARIABLE] = str(get_timing_thread_count())


@contextmanager
def share_cpus(job_count: int) -> Iterator[None]:
    """Within the block, count this process as one of `job_count` that run in parallel."""
    with _job_count.set(job_count):
        yield


@contextmanager
def use_workers(worker_count: int | None) -> Iterator[None]:
    """Within the block, loaders use `worker_count` threads. None chooses by the CPU count."""
    with _worker_count.set(worker_count):
        yield
