"""The fingerprint of the current hardware, and the cache of measurements taken on it."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from qpipe.hardware.registry import get_hardware


def get_machine_fingerprint() -> list[Any]:
    """Return JSON data that identifies the current hardware, as far as timings depend on it."""
    hardware = get_hardware()
    return [hardware.name, hardware.get_fingerprint()]


def get_cached_measurement(runtime: str, cache_key: Any, measure: Callable[[], Any]) -> Any:
    """Return the first result of `measure` for this hardware, runtime version and `cache_key`.

    Args:
        runtime: The name of the target whose runtime is measured.
        cache_key: JSON data that identifies the measurement.
        measure: Takes the measurement, and returns JSON data.
    """
    runtime_version = get_hardware().get_runtime_version(runtime)
    full_key = json.dumps([get_machine_fingerprint(), runtime, runtime_version, cache_key])
    path = user_cache_path("qpipe") / f"{hashlib.sha256(full_key.encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    measurement = measure()
    # If the cache directory is read-only, the only cost is to measure again.
    with contextlib.suppress(OSError), FileLock(path.with_name("lock")):
        # Another process may have stored its result meanwhile, and both must use the same one.
        with contextlib.suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        path.write_text(json.dumps(measurement))
    return measurement
