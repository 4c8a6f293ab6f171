"""The value and the direction of an objective."""

import pytest

from qpipe import QpipeError
from qpipe.report import objective
from tests.report.summaries import write_run

METRICS = {
    "map": 0.5,
    "map50": 0.8,
    "drop": 0.01,
    "drop_high": 0.02,
    "baseline_map": 0.51,
    "latency_ms": 3.0,
    "selection_map": 0.6,
    "selection_map50": 0.9,
    "selection_drop": 0.04,
}
NAMES = ["accuracy", "validate.map", "validate.map50", "validate.drop", "latency"]


def test_a_trial_is_measured_on_training_images_and_a_single_run_on_validation_images(tmp_path):
    assert objective.measure_objective(NAMES, write_run(tmp_path, METRICS, trial="")) == [0.6, 0.6, 0.9, 0.04, 3.0]
    assert objective.measure_objective(NAMES, write_run(tmp_path, METRICS)) == [0.5, 0.5, 0.8, 0.01, 3.0]


@pytest.mark.parametrize("name", ["accuracy", "validate.map", "validate.drop_high", "validate.baseline_map"])
def test_a_trial_never_falls_back_to_a_validation_score(tmp_path, name):
    metrics = {key: value for key, value in METRICS.items() if not key.startswith("selection_")}
    with pytest.raises(QpipeError, match="that a sweep may tune on"):
        objective.measure_objective(name, write_run(tmp_path, metrics, trial=""))


def test_accuracy_is_the_gated_metric(tmp_path):
    assert objective.measure_objective("accuracy", write_run(tmp_path, METRICS, {"metric": "map50"}, trial="")) == 0.9


def test_accuracy_without_labels_is_one_minus_the_output_error(tmp_path):
    metrics = {"output_error": 0.5, "selection_output_error": 0.25}
    assert objective.measure_objective("accuracy", write_run(tmp_path, metrics, {"metric": None}, trial="")) == 0.75


@pytest.mark.parametrize(
    "name", ["accuracy", "validate.miou", "validate.selection_psnr", "export.simulated_map", "validate.speedup_low"]
)
def test_scores_and_speedups_are_maximized(name):
    assert objective.get_direction(name) == "maximize"


@pytest.mark.parametrize("name", ["latency", "size", "validate.drop", "validate.output_error", "speedup.macs"])
def test_costs_and_errors_are_minimized(name):
    assert objective.get_direction(name) == "minimize"
