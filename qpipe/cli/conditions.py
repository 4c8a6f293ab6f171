"""States the conditions under which a run's latencies were measured."""

from collections.abc import Mapping
from typing import Any

from qpipe._utils.cpus import get_timing_thread_count
from qpipe.cli.config import Config
from qpipe.hardware.registry import get_hardware
from qpipe.targets.target import get_target


def describe_timings(config: Config, summary: Mapping[str, Any]) -> list[str]:
    """Return a line with the input size, runtime and thread count for each `validate` node that timed a file."""
    lines = []
    for node in config.nodes:
        if node.stage.name != "validate" or "latency_ms" not in summary["stages"][node.name]["metrics"]:
            continue
        sizes = []
        for input_name in node.inputs.values():
            metrics = summary["stages"][input_name]["metrics"]
            if "height" in metrics:
                sizes.append(f"{metrics['height']:.0f}x{metrics['width']:.0f}")
        size_phrase = f" at {' against '.join(dict.fromkeys(sizes))} pixels" if sizes else ""
        runtime = get_target(config.run.target).runtime
        runtime_phrase = f"{runtime} {get_hardware().get_runtime_version(runtime)}".strip()
        thread_count = dict(node.settings)["threads"] or get_timing_thread_count()
        lines.append(
            f"{node.name}: timed{size_phrase} on {runtime_phrase} with its default precision and "
            f"{thread_count} thread{'s' if thread_count > 1 else ''}"
        )
    return lines
