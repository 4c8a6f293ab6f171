"""Times the files of a sweep's trials together.

The trials' own latencies are not comparable: they were measured at different times, beside different work, or come
from the cache.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from qpipe._utils import timing_lock
from qpipe._utils.cpus import get_timing_thread_count
from qpipe._utils.progress import console
from qpipe.hardware.machine import get_cached_measurement
from qpipe.hardware.registry import get_hardware, parse_hardware_settings, use_hardware
from qpipe.pipeline.fingerprints import compute_digest
from qpipe.stages.validate import Validate

# The files that are loaded at once. Larger groups need fewer timings, but more memory: a session holds a few times its
# file's size, and its activations.
_MAX_GROUP_SIZE_MB = 500
_MAX_GROUP_FILE_COUNT = 16
# `validate` spends its `seconds` on this many files, so the same time for each file gives the same precision.
_FILES_PER_VALIDATION = 2
# An interval that is still wide after this many times the minimum duration shows a busy machine, not a short timing.
_TIMEOUT_FACTOR = 5


@dataclass(frozen=True)
class TimingRequest:
    """One file, and how its trial timed it. Requests that are equal are timed once."""

    digest: str
    target: str
    thread_count: int
    batch_size: int
    hardware: str  # the settings, as JSON
    path: Path = field(compare=False)
    size_mb: float = field(compare=False)
    min_seconds: float = field(compare=False)


@dataclass(frozen=True)
class SweepTiming:
    """Comparable latencies, by trial number."""

    latencies_ms: dict[str, float]
    converged: bool


class _NotConvergedError(Exception):
    """Carries the latencies of a timing that must not be cached."""


def create_timing_request(config: Mapping[str, Any], validation_name: str, path: Path, size_mb: float) -> TimingRequest:
    """Return the request to time the file at `path` as the node `validation_name` of a trial's `config` did."""
    node_values = config["stages"][validation_name]
    settings = Validate.parse({name: value for name, value in node_values.items() if name != "uses"})
    return TimingRequest(
        digest=compute_digest(sorted(path.parent.glob(f"{path.name}*"))),  # with its external weights
        target=config["target"],
        thread_count=settings.threads or get_timing_thread_count(),
        batch_size=settings.batch_size,
        hardware=json.dumps(config["hardware"], sort_keys=True),
        path=path,
        size_mb=size_mb,
        min_seconds=settings.seconds / _FILES_PER_VALIDATION,
    )


def time_trials(requests: Mapping[str, TimingRequest], cache_directory: Path) -> SweepTiming:
    """Return the latency of each trial's file. The result is empty if there are not two files to compare.

    Args:
        requests: What to time, by trial number.
        cache_directory: Other runs that use this cache pause during the timing.
    """
    distinct_requests = list(dict.fromkeys(requests.values()))
    if len(distinct_requests) < 2:
        return SweepTiming({}, converged=True)

    latencies_ms: dict[TimingRequest, float] = {}
    converged = True
    for hardware in dict.fromkeys(request.hardware for request in distinct_requests):
        settings = parse_hardware_settings(json.loads(hardware))
        with use_hardware(settings), timing_lock.register_process(cache_directory / "locks"):
            for group in split_into_groups([request for request in distinct_requests if request.hardware == hardware]):
                group_latencies, group_converged = _get_group_latencies(group)
                converged = converged and group_converged
                # Groups are joined by each file's ratio to the reference file, which took turns with it.
                reference_latency = latencies_ms.get(group[0], group_latencies[0])
                for request, latency in zip(group, group_latencies, strict=True):
                    latencies_ms[request] = reference_latency * (latency / group_latencies[0])
    return SweepTiming({number: latencies_ms[request] for number, request in requests.items()}, converged)


def split_into_groups(requests: Sequence[TimingRequest]) -> Iterator[list[TimingRequest]]:
    """Yield groups that fit in memory. Each starts with the same reference file, which is the smallest."""
    reference, *others = sorted(requests, key=lambda request: (request.size_mb, request.digest))
    group = [reference]
    for request in others:
        size_mb = sum(member.size_mb for member in group) + request.size_mb
        if len(group) == _MAX_GROUP_FILE_COUNT or (len(group) > 1 and size_mb > _MAX_GROUP_SIZE_MB):
            yield group
            group = [reference]
        group.append(request)
    yield group


def _get_group_latencies(group: Sequence[TimingRequest]) -> tuple[list[float], bool]:
    """Return the latencies and whether they converged. The same group is not timed again once it has converged."""
    cache_key: list[Any] = ["sweep"]
    for request in group:
        runtime_version = get_hardware().get_runtime_version(request.target)
        cache_key.append([request.digest, request.target, runtime_version, request.thread_count, request.batch_size])
    try:
        return get_cached_measurement(group[0].target, cache_key, partial(_time_group, group)), True
    except _NotConvergedError as error:
        return error.args[0], False


def _time_group(group: Sequence[TimingRequest]) -> list[float]:
    from qpipe.hardware.runtimes import convert_to_arrays, open_session
    from qpipe.hardware.timing import compare_latencies
    from qpipe.ir.structure import create_sample_inputs
    from qpipe.onnx.files import read_signature

    console.print(f"Timing {len(group)} files together")
    sessions = [open_session(request.target, request.path, request.thread_count) for request in group]
    inputs = [
        convert_to_arrays(create_sample_inputs(read_signature(request.path), request.batch_size)) for request in group
    ]
    min_seconds = sum(request.min_seconds for request in group)
    comparison = compare_latencies(
        sessions, inputs, min_seconds=min_seconds, timeout_seconds=_TIMEOUT_FACTOR * min_seconds
    )
    if not comparison.converged:
        raise _NotConvergedError(comparison.latencies_ms)
    return comparison.latencies_ms
