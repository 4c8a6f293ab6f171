"""Times several files together on their hardware."""

from collections.abc import Sequence

from qpipe._utils import timing_lock
from qpipe.hardware.comparison import Interval, LatencyComparison
from qpipe.hardware.hardware import Hardware, Session
from qpipe.hardware.timing_loop import Turn
from qpipe.targets.runtime import Arrays

__all__ = ["Interval", "LatencyComparison", "compare_latencies", "measure_latencies"]

_MIN_ROUND_COUNT = 3
# Each extension adds this fraction of the time so far. Checking more often would stop on more chance agreements.
_EXTENSION_FRACTION = 0.5


def compare_latencies(
    sessions: Sequence[Session], inputs: Sequence[Arrays], *, min_seconds: float, timeout_seconds: float
) -> LatencyComparison:
    """Time files in rotation, until each one's ratio to the first has a narrow interval or the timeout passes.

    Args:
        sessions: The files, all on one hardware.
        inputs: The inputs of each session.
        min_seconds: The shortest time to measure for. Slowdowns of the host that last longer cannot be detected.
        timeout_seconds: The time after which no further round starts, once three rounds are complete.

    Returns:
        The latencies and speedups with their 95% intervals. If other processes disturbed nearly every turn, the
        intervals cover what that may have caused, and `converged` is False.
    """
    hardware = _load_models(sessions, inputs)
    with timing_lock.acquire_timing_lock():
        rounds = _collect_rounds(hardware, sessions, inputs, min(min_seconds, timeout_seconds), _MIN_ROUND_COUNT)
        while True:
            comparison = LatencyComparison(rounds)
            elapsed_seconds = sum(turn.elapsed_seconds for turns in rounds for turn in turns)
            if elapsed_seconds >= timeout_seconds or comparison.converged:
                return comparison
            extension_seconds = min(_EXTENSION_FRACTION * elapsed_seconds, timeout_seconds - elapsed_seconds)
            rounds += hardware.benchmark_models(sessions, inputs, extension_seconds)


def measure_latencies(
    sessions: Sequence[Session], inputs: Sequence[Arrays], seconds: float, rounds: int = _MIN_ROUND_COUNT
) -> list[float]:
    """Time files in rotation for a fixed duration, and return the milliseconds of one run of each.

    Args:
        sessions: The files, all on one hardware.
        inputs: The inputs of each session.
        seconds: The time to measure for.
        rounds: The smallest number of turns that each file gets.
    """
    hardware = _load_models(sessions, inputs)
    with timing_lock.acquire_timing_lock():
        return LatencyComparison(_collect_rounds(hardware, sessions, inputs, seconds, rounds)).latencies_ms


def _load_models(sessions: Sequence[Session], inputs: Sequence[Arrays]) -> Hardware:
    """Run each file once, so that loading it is not timed, and return the hardware that the sessions share."""
    if len({id(session.hardware) for session in sessions}) != 1:
        raise ValueError("`sessions` must hold at least one session, and all must be open on the same hardware.")
    for session, arrays in zip(sessions, inputs, strict=True):
        session.run(arrays)
    return sessions[0].hardware


def _collect_rounds(
    hardware: Hardware, sessions: Sequence[Session], inputs: Sequence[Arrays], seconds: float, min_round_count: int
) -> list[list[Turn]]:
    rounds = hardware.benchmark_models(sessions, inputs, seconds)
    while len(rounds) < min_round_count:
        rounds += hardware.benchmark_models(sessions, inputs, 0)
    return rounds
