"""Stages as a user would write them, cheap enough to test the pipeline with."""

import json
import time
from pathlib import Path
from typing import Annotated

import qpipe
from qpipe._utils import timing_lock
from qpipe._utils.progress import track_progress

_MAX_TICK_COUNT = 3000


class CountSettings(qpipe.Settings):
    input: Annotated[str, qpipe.Reads()] = "model"
    add: int = 1
    fail: bool = False
    seconds: float = 0
    note: str = ""


@qpipe.stage("count", produces="number")
def add_number(settings: CountSettings, context: qpipe.Context) -> qpipe.Result:
    _log_call(settings.add)
    time.sleep(settings.seconds)
    if settings.fail:
        raise ValueError(f"refusing to add {settings.add} {settings.note}".strip())
    total = context.inputs["input"].metrics.get("total", 0) + settings.add
    context.log(1, {"loss": 0.5})
    context.log(2, {"loss": 0.25})
    (context.folder / "model.onnx").write_text(str(total))
    return qpipe.Result({"total": total, "mAP@0.5": 1}, {"onnx": context.folder / "model.onnx"})


class GateSettings(qpipe.Settings):
    limit: int


@qpipe.stage("gate")
def check_gate(settings: GateSettings, context: qpipe.Context) -> qpipe.Result:
    _log_call("gate")
    if settings.limit < 0:
        raise ValueError("a negative limit")
    failure = "too low" if settings.limit < 2 else None
    return qpipe.Result({"top1": settings.limit / 10}, failure=failure, conclusive=True)


class BusySettings(qpipe.Settings):
    timed: bool


@qpipe.stage("busy")
def work_or_time(settings: BusySettings, context: qpipe.Context) -> None:
    """One trial works in small steps, while the other takes a timing between them."""
    if settings.timed:
        while not Path("ticks.json").exists():
            time.sleep(0.01)
        with timing_lock.acquire_timing_lock():
            start_time = time.time()
            time.sleep(0.5)
            Path("timing.json").write_text(json.dumps([start_time, time.time()]))
        return
    tick_times = []
    for _ in track_progress(range(_MAX_TICK_COUNT), "working", _MAX_TICK_COUNT):
        is_timing_done = Path("timing.json").exists()
        tick_times.append(time.time())
        Path("ticks.json").write_text(json.dumps(tick_times))
        time.sleep(0.02)
        if is_timing_done:
            break


def _log_call(value: object) -> None:
    with Path("calls.log").open("a") as log:
        log.write(f"{value}\n")
