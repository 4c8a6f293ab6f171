"""The timing loop and its statistics, on a simulated host with a fake clock."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from qpipe.hardware import timing_loop
from qpipe.hardware.hardware import HardwareSettings, Session
from qpipe.hardware.local import LocalHardware
from qpipe.hardware.timing import compare_latencies, measure_latencies
from qpipe.hardware.timing_loop import SchedulerCounters, time_rounds

TIME_SLICE_SECONDS = 0.004


class SimulatedHost(LocalHardware):
    """Runs files whose input is their undisturbed latency in milliseconds.

    Args:
        get_slowdown: Gets the time and a file's latency, and returns a factor that no counter shows.
        is_contended: Gets the time, and returns whether other processes compete for the CPU then.
        noise: The standard deviation of the logarithm of a run's duration.
    """

    def __init__(self, get_slowdown=lambda now, latency_ms: 1, is_contended=lambda now: False, noise=0.03, seed=0):
        super().__init__(HardwareSettings())
        self.now = 0.0
        self._run_queue_seconds = 0.0
        self._get_slowdown = get_slowdown
        self._is_contended = is_contended
        self._noise = noise
        self._random = np.random.default_rng(seed)

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.now - self._run_queue_seconds

    def read_counters(self):
        return SchedulerCounters({"thread": self._run_queue_seconds}, {})

    def run_model(self, session, latency_ms):
        seconds = latency_ms / 1000 * self._get_slowdown(self.now, latency_ms) * self._random.lognormal(0, self._noise)
        if self._is_contended(self.now):
            # Each time that a slice expires, three other processes get theirs. Most short runs escape that.
            expiry_count = int(seconds / TIME_SLICE_SECONDS + self._random.random())
            delay = 3 * TIME_SLICE_SECONDS * expiry_count
            self._run_queue_seconds += delay
            seconds += delay
        self.now += seconds

    def benchmark_models(self, sessions, inputs, seconds):
        return time_rounds([partial(self.run_model, None, latency_ms) for latency_ms in inputs], seconds)


@pytest.fixture
def open_sessions(monkeypatch):
    def open_sessions(host, count):
        monkeypatch.setattr(timing_loop, "time", host)
        monkeypatch.setattr(timing_loop, "_read_scheduler_counters", host.read_counters)
        return [Session(host, "simulated", Path(), 1) for _ in range(count)]

    return open_sessions


@pytest.fixture
def compare_on(open_sessions):
    def compare_on(host, latencies_ms=(10, 2), timeout_seconds=30):
        sessions = open_sessions(host, len(latencies_ms))
        return compare_latencies(sessions, latencies_ms, min_seconds=2, timeout_seconds=timeout_seconds)

    return compare_on


def test_an_idle_host_converges_in_the_minimum_time(compare_on):
    host = SimulatedHost()
    comparison = compare_on(host, (10, 2, 4))
    assert comparison.converged
    assert 2 <= host.now < 2.2
    assert comparison.latencies_ms == pytest.approx([10, 2, 4], rel=0.02)
    assert comparison.get_speedup(1, 2).estimate == pytest.approx(2, rel=0.02)
    assert comparison.get_speedup(1, 1) == (1, 1, 1)


def test_intervals_cover_the_true_ratio(compare_on):
    speedups = [compare_on(SimulatedHost(noise=0.1, seed=seed)).get_speedup(1, 0) for seed in range(20)]
    assert sum(speedup.low <= 5 <= speedup.high for speedup in speedups) >= 17


@pytest.mark.parametrize("burst_factor", [0.75, 1.4])
def test_ten_measurements_agree_despite_bursts_that_change_the_ratio(burst_factor, compare_on):
    def get_slowdown(phase, now, latency_ms):
        is_in_burst = (now + phase) % 5 < 1.3
        return burst_factor if is_in_burst and latency_ms == 10 else 1

    hosts = [SimulatedHost(partial(get_slowdown, seed / 2), seed=seed) for seed in range(10)]
    estimates = [compare_on(host).get_speedup(1, 0).estimate for host in hosts]
    assert max(estimates) / min(estimates) < 1.05
    assert max(host.now for host in hosts) > 3


def test_constant_contention_gives_a_wide_interval_instead_of_a_wrong_ratio(compare_on):
    host = SimulatedHost(is_contended=lambda now: True)
    comparison = compare_on(host, (3, 1.5), timeout_seconds=5)
    speedup = comparison.get_speedup(1, 0)
    assert not comparison.converged
    assert 5 <= host.now < 5.3
    # The ratio of the plain medians is about 10.
    assert speedup.low < 2 < speedup.high


def test_disturbed_turns_are_discarded(compare_on, open_sessions):
    def is_contended(now):
        return now % 2 < 1.6

    comparison = compare_on(SimulatedHost(is_contended=is_contended), (3, 1.5))
    assert comparison.converged
    assert comparison.get_speedup(1, 0).estimate == pytest.approx(2, rel=0.03)
    sessions = open_sessions(SimulatedHost(is_contended=is_contended), 2)
    assert measure_latencies(sessions, (3, 1.5), 2) == pytest.approx([3, 1.5], rel=0.03)


@pytest.mark.parametrize("is_contended", [False, True])
def test_contention_is_detected_without_scheduler_counters(is_contended, compare_on):
    host = SimulatedHost(is_contended=lambda now: is_contended)
    host.read_counters = lambda: SchedulerCounters({}, {})
    comparison = compare_on(host, (3, 1.5), timeout_seconds=5)
    speedup = comparison.get_speedup(1, 0)
    assert comparison.converged != is_contended
    assert 0.99 * speedup.low < 2 < 1.01 * speedup.high


def test_files_that_are_slower_than_the_timeout_still_get_an_interval(compare_on):
    comparison = compare_on(SimulatedHost(), (3000, 1000), timeout_seconds=2)
    speedup = comparison.get_speedup(1, 0)
    assert not comparison.converged
    assert 2.5 < speedup.low < speedup.estimate < speedup.high < 3.5


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's scheduler statistics")
def test_linux_reports_the_counters():
    counters = timing_loop._read_scheduler_counters()
    assert counters.run_queue_seconds
    assert counters.steal_seconds
