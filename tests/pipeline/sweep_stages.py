"""A stage and a task for the tests of sweeps."""

import os
import signal
import sys
from pathlib import Path

import qpipe
from qpipe._utils.cpus import get_cpu_count
from qpipe.tasks.registry import register_task
from qpipe.tasks.task import Metric, Task


@register_task("depth_estimation")
class DepthEstimation(Task):
    metrics = (Metric("delta1", "delta 1"), Metric("rmse", "RMSE", higher_is_better=False, maximum=None))


class ProbeSettings(qpipe.Settings):
    value: int = 0
    note: str = ""


@qpipe.stage("probe")
def probe_process(settings: ProbeSettings, context: qpipe.Context) -> qpipe.Result:
    """Report on the trial's process. A negative `value` kills it, as the kernel does when memory runs out."""
    if settings.value < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    with Path("processes.log").open("a") as log:
        log.write(f"{os.getpid()}\n")
    metrics = {"cpu_count": get_cpu_count(), "has_torch": "torch" in sys.modules}
    return qpipe.Result(metrics | {"delta1": settings.value, "rmse": settings.value})
