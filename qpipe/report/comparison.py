"""Selects the trial that a sweep ships.

The trials are put in an order that no validation image has influenced, and their verdicts are read in that order up to
the first failure. Shipping the best of all trials that passed would instead favour one that passed by chance. This is
the fixed-sequence test along a Pareto front of Laufer-Goldshtein et al. 2023, "Efficiently Controlling Multiple Risks
with Pareto Testing".
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import takewhile
from pathlib import Path

from qpipe.report.objective import is_score
from qpipe.report.scores import Score


class TrialStatus(StrEnum):
    """How a trial ended. The values are what the console, the page and MLflow show."""

    PASSED = "passed"
    MISSED_GATE = "missed its gate"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


@dataclass(frozen=True, eq=False)
class TrialResult:
    """One trial, as far as it was measured.

    Attributes:
        number: The trial's directory, relative to the sweep directory.
        name: The overrides in which the trial differs from the others.
        missed_only_accuracy_gates: Whether each gate that the trial missed is decided on validation images.
        selection_score: The gated metric on training images, by which trials are ordered.
        validation_score: The gated metric on validation images, which is only shown.
        objective_values: The value of each objective, by its name.
        file: The ONNX file that the trial would ship.
        run_id: The trial's MLflow run.
    """

    number: str
    name: str
    status: TrialStatus
    missed_only_accuracy_gates: bool = False
    selection_score: Score | None = None
    validation_score: Score | None = None
    latency_ms: float | None = None
    size_mb: float | None = None
    objective_values: Mapping[str, float] = field(default_factory=dict)
    errors: Sequence[str] = ()
    file: Path | None = None
    run_id: str | None = None

    @property
    def accuracy(self) -> float | None:
        """The selection score in the form that is always maximized."""
        return self.selection_score.accuracy if self.selection_score else None


@dataclass(frozen=True)
class Selection:
    """The outcome of a sweep.

    Attributes:
        headline: One line that says what to ship.
        reason: Why that trial was selected, or why none was.
        best_trial: The trial to ship.
        front: The trials on the Pareto front, in the order in which their verdicts are read.
    """

    headline: str
    reason: str
    best_trial: TrialResult | None = None
    front: Sequence[TrialResult] = ()


def select_trial(trials: Sequence[TrialResult], directions: Mapping[str, str]) -> Selection:
    """Return the trial to ship, with the reason.

    Args:
        trials: Every trial of a sweep that has completed, in the order in which they were launched.
        directions: "maximize" or "minimize" for each objective, by its name. The first objective that is not a score
            is traded against the selection score. Without objectives, latency is.
    """
    candidates = [trial for trial in trials if trial.status == TrialStatus.PASSED or trial.missed_only_accuracy_gates]
    if not candidates:
        return Selection("No trial met its gates", "Every trial failed or missed a gate, so there is nothing to ship.")

    objective_name = _choose_objective(candidates, directions)
    sign = -1 if directions.get(objective_name) == "maximize" else 1
    costs = {trial: _get_cost(trial, objective_name, sign) for trial in candidates}
    front = _find_front(costs)
    passed_trials = list(takewhile(lambda trial: trial.status == TrialStatus.PASSED, front))
    reason = _explain_selection(front, len(passed_trials), objective_name)
    if passed_trials:
        best_trial = passed_trials[-1]
        return Selection(f"Ship trial {best_trial.number}", reason, best_trial, front)
    has_passed_trial = any(trial.status == TrialStatus.PASSED for trial in trials)
    return Selection("No trial can be shipped" if has_passed_trial else "No trial met its gates", reason, None, front)


def _choose_objective(trials: Sequence[TrialResult], directions: Mapping[str, str]) -> str:
    """Return the name of the objective that is traded against the selection score."""
    if not directions:
        # Latency is not measured for a target whose runtime is absent.
        return "latency" if any(trial.latency_ms is not None for trial in trials) else "size"
    first_name = next(iter(directions))
    if all(trial.selection_score is None for trial in trials):
        return first_name
    return next((name for name in directions if not is_score(name)), first_name)


def _get_cost(trial: TrialResult, objective_name: str, sign: int) -> float:
    """Return the trial's value of the objective, signed so that lower is better."""
    values = {"latency": trial.latency_ms, "size": trial.size_mb, **trial.objective_values}
    value = values.get(objective_name)
    return math.inf if value is None else sign * value


def _find_front(costs: Mapping[TrialResult, float]) -> list[TrialResult]:
    """Return the trials that no trial of higher accuracy matches in cost, the most accurate first.

    Trials of equal accuracy all stay, the most costly first. Scores on training images are often tied at their
    maximum, and the cheapest of such trials must not be the only one whose verdict is read.
    """

    def get_accuracy(trial: TrialResult) -> float:
        return -math.inf if trial.accuracy is None else trial.accuracy

    def get_sort_key(trial: TrialResult) -> tuple[float, ...]:
        return (get_accuracy(trial), costs[trial], trial.latency_ms or 0, trial.size_mb or 0)

    front: list[TrialResult] = []
    last_more_accurate: TrialResult | None = None  # the cheapest of the more accurate trials
    # Reversing a stable sort puts the earliest of identical trials last, so that it is the one shipped.
    for trial in sorted(costs, key=get_sort_key)[::-1]:
        if front and get_accuracy(front[-1]) > get_accuracy(trial):
            last_more_accurate = front[-1]
        if last_more_accurate is None or costs[trial] < costs[last_more_accurate]:
            front.append(trial)
    return front


def _explain_selection(front: Sequence[TrialResult], passed_count: int, objective_name: str) -> str:
    """Return why the trial at index `passed_count - 1` of `front` is shipped, or why none is."""
    if passed_count == len(front) and all(trial.selection_score is None for trial in front):
        if all(_get_cost(trial, objective_name, 1) == math.inf for trial in front):
            return "No trial has a score or a cost to compare, so this is the first that passed."
        return f"Of the trials that passed, this one is the best by {objective_name}."

    numbers = ", ".join(trial.number for trial in front)
    order = f"From the highest selection score to the best {objective_name}, the Pareto front is: {numbers}."
    if passed_count == len(front):
        return f"{order} Every trial on it passed validation, so the last one is shipped."
    failed_number = front[passed_count].number
    if passed_count:
        return f"{order} Trial {failed_number} is the first to miss its accuracy gate, so the one before it is shipped."
    return (
        f"{order} Its first trial, {failed_number}, missed its accuracy gate, so nothing is shipped. Any other trial "
        "that passed scores no higher on training images, and may have passed by chance. Add milder settings to the "
        "sweep, or relax the gate."
    )
