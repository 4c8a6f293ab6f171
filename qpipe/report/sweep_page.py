"""Writes a sweep's page: which trial to ship and why, a plot of score against latency, and a table of the trials."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qpipe.report.comparison import Selection, TrialResult, TrialStatus
from qpipe.report.pages import write_page

_PAGE_FILE = "sweep.html"
_PLOT_FILE = "pareto.png"


def write_sweep_page(
    trials: Sequence[TrialResult], selection: Selection, notes: Sequence[str], sweep_directory: Path
) -> list[Path]:
    """Write the page and its plot, and return the paths that were written.

    Args:
        trials: Every trial that was started.
        selection: The sweep's outcome. Without a front, there is no plot.
        notes: Sentences to show below the outcome.
        sweep_directory: Where the files are written.
    """
    page_path = sweep_directory / _PAGE_FILE
    plot_path = sweep_directory / _PLOT_FILE
    encoded_plot = None
    if _get_points(selection.front):
        _draw_plot(trials, selection, plot_path)
        encoded_plot = base64.b64encode(plot_path.read_bytes()).decode()
    write_page("sweep.html", page_path, trials=trials, selection=selection, notes=notes, plot=encoded_plot)
    return [page_path, plot_path] if encoded_plot else [page_path]


def remove_sweep_page(sweep_directory: Path) -> None:
    """Delete the page and the plot of an earlier sweep in `sweep_directory`."""
    for name in (_PAGE_FILE, _PLOT_FILE):
        (sweep_directory / name).unlink(missing_ok=True)


def _get_points(trials: Sequence[TrialResult]) -> dict[TrialResult, tuple[float, float]]:
    """Return the latency and the selection score of each trial that has both."""
    return {
        trial: (trial.latency_ms, trial.selection_score.value)
        for trial in trials
        if trial.latency_ms is not None and trial.selection_score is not None
    }


def _draw_plot(trials: Sequence[TrialResult], selection: Selection, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="latency (ms)")
    titles = sorted({trial.selection_score.metric.title for trial in trials if trial.selection_score})
    axes.set_ylabel(f"selection score ({', '.join(titles)})", parse_math=False)
    front_points = sorted(_get_points(selection.front).values())
    axes.step(*zip(*front_points, strict=True), where="post", color="#0b62a4", label="Pareto front")

    def draw_markers(group: Sequence[TrialResult], label: str, **style: Any) -> None:
        if points := _get_points(group):
            axes.scatter(*zip(*points.values(), strict=True), label=label, zorder=3, **style)

    passed_trials = [trial for trial in trials if trial.status == TrialStatus.PASSED]
    other_trials = [trial for trial in trials if trial.status != TrialStatus.PASSED]
    draw_markers(passed_trials, "passed", color="#17753b")
    draw_markers(other_trials, "did not pass", color="#b3261e", marker="x")
    if selection.best_trial:
        draw_markers([selection.best_trial], "shipped", color="#e0a100", marker="*", s=220)
    for trial, point in _get_points(trials).items():
        axes.annotate(trial.number, point, (6, 6), textcoords="offset points", fontsize=8, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=130)
