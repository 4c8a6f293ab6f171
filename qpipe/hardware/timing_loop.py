"""The timing loop, which runs on the hardware under test.

It imports only the standard library, so that a plug-in can send this file to a machine that has no qpipe.
"""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

# After another file has run, a small file needs more than three runs to reach its steady speed. Longer turns would
# interleave the files less finely.
_MIN_RUN_COUNT = 3
_MIN_TURN_SECONDS = 0.03
# Waking a thread on an idle CPU counts as run-queue delay too. It takes tens of microseconds, whereas waiting for
# another process's time slice takes milliseconds.
_WAKEUP_SECONDS = 1e-4
# Without scheduler counters, a median this far above the fastest run means contention. A lower ratio would discard
# the turns of very fast files on idle hosts.
_MAX_MEDIAN_TO_MIN_RATIO = 1.25
_STEAL_COLUMN = 8
_TICK_SECONDS = 0.01


class Turn(NamedTuple):
    """Consecutive runs of one file."""

    latency_ms: float  # the median run
    elapsed_seconds: float  # the whole turn, with its warm-up run
    disturbance_ms: float = 0.0  # an upper bound on the part of latency_ms that other processes caused


class SchedulerCounters(NamedTuple):
    """Linux's cumulative counts of the time that this process was ready to run, but did not."""

    run_queue_seconds: dict[str, float]  # by thread, less _WAKEUP_SECONDS for each time slice
    steal_seconds: dict[str, float]  # by CPU; the time that the hypervisor gave to other guests


def time_rounds(functions: Sequence[Callable[[], object]], seconds: float) -> list[list[Turn]]:
    """Give each function one turn a round, so that drift affects them alike, until `seconds` have passed."""
    deadline = time.perf_counter() + seconds
    rounds: list[list[Turn]] = []
    while not rounds or time.perf_counter() < deadline:
        rounds.append([_time_turn(function) for function in functions])
    return rounds


def _time_turn(function: Callable[[], object]) -> Turn:
    turn_start = time.perf_counter()
    function()  # warms the CPU caches
    counters_before = _read_scheduler_counters()
    cpu_start = time.process_time()
    durations: list[float] = []
    deadline = time.perf_counter() + _MIN_TURN_SECONDS
    while len(durations) < _MIN_RUN_COUNT or time.perf_counter() < deadline:
        run_start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - run_start)
    cpu_seconds = time.process_time() - cpu_start
    counters_after = _read_scheduler_counters()

    median = statistics.median(durations)
    if counters_after.run_queue_seconds:
        # The runs lost at most the time for which any thread waited. If only a few runs took that loss, their mean
        # without it is near the median, and so the turn still counts as undisturbed.
        delay = _compute_delay(counters_before, counters_after)
        lower_bound = (sum(durations) - delay) / len(durations)
    else:
        # A run that used less CPU time than wall time was waiting.
        lower_bound = cpu_seconds / len(durations)
        if median > _MAX_MEDIAN_TO_MIN_RATIO * min(durations):
            lower_bound = min(lower_bound, *durations)
    disturbance = min(max(median - lower_bound, 0), median)
    return Turn(1000 * median, time.perf_counter() - turn_start, 1000 * disturbance)


def _compute_delay(before: SchedulerCounters, after: SchedulerCounters) -> float:
    """Return the seconds for which this process's threads waited for a CPU between two readings."""
    run_queue_delay = sum(
        max(seconds - before.run_queue_seconds.get(thread, 0), 0) for thread, seconds in after.run_queue_seconds.items()
    )
    steal_times = [seconds - before.steal_seconds.get(cpu, seconds) for cpu, seconds in after.steal_seconds.items()]
    # Steal time is counted in ticks, so one tick may be only rounding.
    return run_queue_delay + max(max(steal_times, default=0) - _TICK_SECONDS, 0)


def _read_scheduler_counters() -> SchedulerCounters:
    """Return empty counters where the operating system has none."""
    counters = SchedulerCounters({}, {})
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError, ValueError):  # the thread may have ended
            _, delay_ns, slice_count = map(int, path.read_bytes().split())
            if slice_count:
                counters.run_queue_seconds[path.parent.name] = delay_ns / 1e9 - slice_count * _WAKEUP_SECONDS
    if counters.run_queue_seconds:
        usable_cpus = {f"cpu{index}" for index in os.sched_getaffinity(0)}
        with contextlib.suppress(OSError):
            for line in Path("/proc/stat").read_text().splitlines():
                if line.partition(" ")[0] in usable_cpus:
                    columns = line.split()
                    counters.steal_seconds[columns[0]] = int(columns[_STEAL_COLUMN]) * _TICK_SECONDS
    return counters
