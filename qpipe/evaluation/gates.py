"""The limits that a file must meet, and the verdict on its measurements."""

import math
from dataclasses import dataclass
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from qpipe._utils.settings import Settings
from qpipe.evaluation.result import Evaluation

_ROUNDING_TOLERANCE = 1e-9  # a drop of exactly one image in a hundred meets max_drop=0.01
# What `max_drop=auto` allows without labels. Most int8 files stay within half of it, and broken ones are far beyond.
_AUTO_MAX_ERROR = 0.1
_MAX_COMPRESSED_SIZE_RATIO = 0.95  # files nearer in size may differ only in metadata


@dataclass(frozen=True)
class MissedGate:
    """A reason to fail. The kind is `accuracy` if it depends on the validation examples."""

    kind: Literal["accuracy", "speed", "other"]
    message: str


class Gates(Settings):
    """The limits of `validate`."""

    max_drop: NonNegativeFloat | Literal["auto"] | None = Field(
        default=None,
        description="Fails if the metric is worse than the baseline's by more; `auto` is the metric's own default.",
    )
    max_error: NonNegativeFloat | None = Field(
        default=None, description="Fails on a larger relative error of the outputs, with or without labels."
    )
    max_unlabelled_error: NonNegativeFloat | None = Field(
        default=None, description="The default of `max_error` for data without labels, where it replaces `max_drop`."
    )
    min_speedup: NonNegativeFloat | None = Field(
        default=None,
        description="Fails on a lower speedup; by default 1 for a quantized or smaller file, and 0 turns it off.",
    )
    max_latency_ms: PositiveFloat | None = Field(default=None, description="Fails on a higher latency.")
    max_size_mb: PositiveFloat | None = Field(default=None, description="Fails on a larger file.")

    def get_error_limit(self, has_labels: bool) -> tuple[str, float] | None:
        """Return the setting that limits `output_error`, with its value."""
        if self.max_error is not None:
            return "max_error", self.max_error
        if has_labels:
            return None
        if self.max_unlabelled_error is not None:
            return "max_unlabelled_error", self.max_unlabelled_error
        if self.max_drop is not None:
            return "max_drop", _AUTO_MAX_ERROR if self.max_drop == "auto" else self.max_drop
        return None

    def find_missed_gates(self, evaluation: Evaluation, *, is_newly_quantized: bool) -> list[MissedGate]:
        """Return the limits that `evaluation` misses.

        Args:
            evaluation: The file's measurements.
            is_newly_quantized: Whether the file is quantized and its baseline is not.
        """
        missed_gates = []
        if not evaluation.has_non_finite_outputs:
            missed_gates += [MissedGate("accuracy", message) for message in self._check_accuracy(evaluation)]
        missed_gates += [MissedGate("speed", message) for message in self._check_speed(evaluation, is_newly_quantized)]
        if self.max_size_mb is not None and evaluation["size_mb"] > self.max_size_mb:
            missed_gates.append(
                MissedGate("other", _describe_miss(evaluation, "size_mb", "max_size_mb", self.max_size_mb))
            )
        return missed_gates

    def _check_accuracy(self, evaluation: Evaluation) -> list[str]:
        messages = []
        metric = evaluation.metric
        if metric and self.max_drop is not None:
            max_drop = metric.default_max_drop if self.max_drop == "auto" else self.max_drop
            if not evaluation["drop"] <= max_drop + _ROUNDING_TOLERANCE:
                baseline_score = evaluation[f"baseline_{metric.name}"]
                messages.append(
                    f"drop is {evaluation['drop']:.4g}, which misses max_drop={max_drop:g}: "
                    f"{metric.name} went from {baseline_score:.4g} to {evaluation[metric.name]:.4g}."
                )
        error_limit = self.get_error_limit(has_labels=bool(metric))
        if error_limit:
            setting, limit = error_limit
            error = evaluation.get("output_error", math.inf)
            if math.isinf(error):
                messages.append(
                    f"{setting} cannot be measured, since the outputs of the file and of its baseline differ in shape. "
                    "Export both at one input size, or gate on max_drop with labels."
                )
            elif not error <= limit + _ROUNDING_TOLERANCE:
                messages.append(_describe_miss(evaluation, "output_error", setting, limit))
        return messages

    def _check_speed(self, evaluation: Evaluation, is_newly_quantized: bool) -> list[str]:
        """Compare each limit with the unfavourable end of the interval."""
        messages = []
        if "speedup" in evaluation:
            is_smaller = evaluation["size_mb"] < _MAX_COMPRESSED_SIZE_RATIO * evaluation["baseline_size_mb"]
            default_min_speedup = 1.0 if is_newly_quantized or is_smaller else 0.0
            min_speedup = default_min_speedup if self.min_speedup is None else self.min_speedup
            if not evaluation["speedup_low"] >= min_speedup:
                message = _describe_speed_miss(evaluation, "speedup", "min_speedup", min_speedup)
                if self.min_speedup is None:
                    message += (
                        " A quantized or smaller file must be faster than its baseline: see the report's layer "
                        "timings, or set min_speedup=0 if only the size matters."
                    )
                messages.append(message)
        if self.max_latency_ms is not None and not evaluation["latency_ms_high"] <= self.max_latency_ms:
            messages.append(_describe_speed_miss(evaluation, "latency_ms", "max_latency_ms", self.max_latency_ms))
        return messages


def _describe_miss(evaluation: Evaluation, name: str, setting: str, limit: float) -> str:
    return f"{name} is {evaluation[name]:.4g}, which misses {setting}={limit:g}."


def _describe_speed_miss(evaluation: Evaluation, name: str, setting: str, limit: float) -> str:
    low = evaluation[f"{name}_low"]
    high = evaluation[f"{name}_high"]
    message = (
        f"{name} is {evaluation[name]:.4g} (95% interval {low:.4g} to {high:.4g}), which misses {setting}={limit:g}."
    )
    if not low <= limit <= high:
        return message
    if evaluation.get("timing_unconverged"):
        return f"{message} The machine was too busy to tell: run again when it is idle, or raise timeout_seconds."
    return f"{message} The limit lies inside the interval, and the whole interval must meet it."
