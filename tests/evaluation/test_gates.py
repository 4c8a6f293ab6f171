"""Each limit of `validate`, on given measurements."""

import pytest

import qpipe
from qpipe.evaluation.gates import Gates
from qpipe.evaluation.result import Evaluation
from qpipe.stages.validate import Validate
from qpipe.tasks.task import Metric

METRICS = {
    "output_error": 0.15,
    "size_mb": 4,
    "baseline_size_mb": 4,
    "speedup": 2,
    "speedup_low": 1.9,
    "speedup_high": 2.1,
    "latency_ms": 10,
    "latency_ms_low": 9,
    "latency_ms_high": 11,
}
SLOWER = {"speedup": 0.8, "speedup_low": 0.7, "speedup_high": 0.9}


def describe_misses(limits, *, has_labels=True, is_newly_quantized=False, **metrics):
    evaluation = Evaluation()
    evaluation.update(METRICS)
    if has_labels:
        evaluation.metric = Metric("psnr", "PSNR", default_max_drop=0.2)
        evaluation.update(psnr=29.9, baseline_psnr=30, drop=0.1)
    evaluation.update(metrics)
    missed_gates = Gates(**limits).find_missed_gates(evaluation, is_newly_quantized=is_newly_quantized)
    return " ".join(f"{gate.kind}: {gate.message}" for gate in missed_gates)


@pytest.mark.parametrize(
    ("setting", "met_limit", "missed_limit", "kind"),
    [
        ("max_drop", 0.1, 0.09, "accuracy"),
        ("max_error", 0.15, 0.14, "accuracy"),
        ("max_size_mb", 4, 3.9, "other"),
        ("min_speedup", 1.9, 1.95, "speed"),
        ("max_latency_ms", 11, 10.5, "speed"),
    ],
)
def test_each_gate_fails_just_past_its_limit(setting, met_limit, missed_limit, kind):
    assert describe_misses({setting: met_limit}) == ""
    message = describe_misses({setting: missed_limit})
    assert message.startswith(kind)
    assert f"misses {setting}={missed_limit}" in message


def test_auto_is_the_metrics_own_limit():
    assert describe_misses({"max_drop": "auto"}) == ""
    assert "misses max_drop=0.2" in describe_misses({"max_drop": "auto"}, drop=0.3)


def test_max_unlabelled_error_applies_only_without_labels():
    limits = {"max_drop": 0.5, "max_unlabelled_error": 0.1}
    assert describe_misses(limits) == ""
    assert "output_error is 0.15, which misses max_unlabelled_error" in describe_misses(limits, has_labels=False)
    assert describe_misses({**limits, "max_error": 0.2}, has_labels=False) == ""


@pytest.mark.parametrize("max_drop", [0.1, "auto"])
def test_max_drop_alone_limits_the_error_without_labels(max_drop):
    assert "output_error is 0.15, which misses max_drop=0.1" in describe_misses(
        {"max_drop": max_drop}, has_labels=False
    )


def test_an_error_that_cannot_be_measured_fails():
    assert "differ in shape" in describe_misses({"max_error": 1}, output_error=float("inf"))


def test_a_quantized_or_smaller_file_must_be_faster_by_default():
    assert "misses min_speedup=1" in describe_misses({}, is_newly_quantized=True, **SLOWER)
    assert "misses min_speedup=1" in describe_misses({}, size_mb=2, **SLOWER)
    assert describe_misses({"min_speedup": 0}, is_newly_quantized=True, **SLOWER) == ""
    assert describe_misses({}, **SLOWER) == ""


def test_a_busy_machine_is_named_only_if_it_leaves_the_verdict_open():
    assert "too busy" in describe_misses({"min_speedup": 2}, timing_unconverged=1)
    assert "too busy" not in describe_misses({"min_speedup": 3}, timing_unconverged=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_unlabelled_error": 0.1}, "need `against`"),
        ({"input": "export", "against": "export"}, "are both 'export'"),
        ({"seconds": 0, "max_latency_ms": 1}, "need a timing"),
        ({"seconds": 0, "against": "baseline"}, "min_speedup=0"),
        ({"timeout_seconds": 1}, "less than seconds=2"),
    ],
)
def test_settings_that_cannot_be_measured_are_refused(settings, message):
    with pytest.raises(qpipe.ConfigError, match=message):
        Validate.parse(settings)
