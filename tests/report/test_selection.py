"""The order in which a sweep reads its trials' verdicts."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from qpipe.report.comparison import TrialResult, TrialStatus, select_trial
from qpipe.report.scores import Score
from qpipe.tasks.task import Metric

MIOU = Metric("miou", "mIoU")
RMSE = Metric("rmse", "RMSE", higher_is_better=False)


def create_trials(*rows, metric=MIOU):
    """Each row holds a selection score, a latency, and whether the trial met its accuracy gate."""
    return [
        TrialResult(
            number=str(index),
            name="",
            status=TrialStatus.PASSED if passed else TrialStatus.MISSED_GATE,
            missed_only_accuracy_gates=not passed,
            selection_score=Score(metric, score),
            latency_ms=latency_ms,
            objective_values={"accuracy": Score(metric, score).accuracy, "size": -latency_ms},
        )
        for index, (score, latency_ms, passed) in enumerate(rows)
    ]


def get_numbers(trials):
    return [trial.number for trial in trials]


def test_a_trial_that_passes_after_the_first_failure_is_not_shipped():
    trials = create_trials((0.9, 5, True), (0.8, 4, True), (0.7, 3, False), (0.6, 2, True), (0.5, 6, True))
    selection = select_trial(trials, {})
    assert get_numbers(selection.front) == ["0", "1", "2", "3"]
    assert selection.headline == "Ship trial 1"
    assert "Trial 2 is the first to miss its accuracy gate" in selection.reason


def test_nothing_is_shipped_if_the_most_accurate_trial_fails():
    selection = select_trial(create_trials((0.9, 5, False), (0.8, 4, True)), {})
    assert selection.best_trial is None
    assert selection.headline == "No trial can be shipped"
    assert "may have passed by chance" in selection.reason


def test_a_trial_that_failed_or_missed_another_gate_is_left_out():
    crashed, too_large, *others = create_trials((0.95, 1, False), (0.9, 2, False), (0.8, 4, True), (0.7, 3, True))
    crashed = replace(crashed, status=TrialStatus.FAILED, missed_only_accuracy_gates=False)
    too_large = replace(too_large, missed_only_accuracy_gates=False)
    assert select_trial([crashed, too_large, *others], {}).headline == "Ship trial 3"
    assert select_trial([crashed, too_large], {}).headline == "No trial met its gates"


def test_trials_with_tied_scores_are_read_from_the_slowest():
    selection = select_trial(create_trials((1.0, 2, False), (1.0, 5, True), (1.0, 3, True), (1.0, 3, True)), {})
    assert get_numbers(selection.front) == ["1", "3", "2", "0"]
    assert selection.headline == "Ship trial 2"


def test_the_objective_decides_what_is_traded_against_the_score():
    trials = create_trials((0.8, 5, True), (0.9, 4, True), (0.7, 3, True))
    assert select_trial(trials, {"accuracy": "maximize"}).headline == "Ship trial 1"
    assert select_trial(trials, {"accuracy": "maximize", "latency": "minimize"}).headline == "Ship trial 2"
    assert select_trial(trials, {"accuracy": "maximize", "size": "minimize"}).headline == "Ship trial 0"


def test_the_lowest_value_of_a_lower_is_better_metric_is_the_most_accurate():
    trials = create_trials((3.0, 4, True), (2.0, 5, True), (4.0, 6, True), metric=RMSE)
    assert get_numbers(select_trial(trials, {}).front) == ["1", "0"]
    assert select_trial(trials, {"accuracy": "maximize"}).headline == "Ship trial 1"


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 5), st.booleans()), min_size=1, max_size=8))
def test_verdicts_never_change_the_order_and_every_earlier_trial_has_passed(rows):
    trials = create_trials(*rows)
    selection = select_trial(trials, {})
    flipped_trials = create_trials(*((score, latency_ms, not passed) for score, latency_ms, passed in rows))
    assert get_numbers(selection.front) == get_numbers(select_trial(flipped_trials, {}).front)

    for trial in trials:
        is_dominated = any(other.accuracy > trial.accuracy and other.latency_ms <= trial.latency_ms for other in trials)
        assert (trial in selection.front) != is_dominated
    passed = [trial.status == TrialStatus.PASSED for trial in selection.front]
    passed_count = [*passed, False].index(False)
    assert selection.best_trial is (selection.front[passed_count - 1] if passed_count else None)
