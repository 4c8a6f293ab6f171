"""What a run's page calls its figures."""

import re

import pytest

from qpipe.report import scores
from qpipe.report.run_page import write_report
from qpipe.tasks.task import Metric
from tests.report.summaries import write_run


def render_page(run_directory, summary):
    write_report(summary, run_directory, run_directory / "report.html")
    return (run_directory / "report.html").read_text()


def test_the_page_shows_the_gated_metric_and_the_interval_of_the_speedup(tmp_path):
    metrics = {"map": 0.5, "map50": 0.8, "baseline_map50": 0.81, "drop": 0.01}
    metrics |= {"latency_ms": 2.0, "speedup": 2.5, "speedup_low": 2.4, "speedup_high": 2.6}
    page = render_page(tmp_path, write_run(tmp_path, metrics, {"metric": "map50"}))
    assert "0.800 mAP50</b>baseline 0.810" in page
    assert "95% interval 2.40 to 2.60" in page


@pytest.mark.parametrize("drop", [{}, {"drop": 0.03}], ids=["current", "release 0.2.0"])
def test_an_output_error_is_not_called_a_drop(tmp_path, drop):
    page = render_page(tmp_path, write_run(tmp_path, {"output_error": 0.03, **drop}))
    assert "0.030 output error" in page
    assert "drop" not in page


def test_a_run_whose_review_names_no_metric_shows_its_tasks_first(tmp_path):
    page = render_page(tmp_path, write_run(tmp_path, {"map50": 0.8, "map": 0.5, "speedup": 2.0, "latency_ms": 1.0}))
    assert "0.500 mAP</b>" in page


@pytest.mark.parametrize(("higher_is_better", "expected_marks"), [(True, []), (False, ["+0.500"])])
def test_the_marked_step_follows_the_direction_of_the_metric(tmp_path, monkeypatch, higher_is_better, expected_marks):
    monkeypatch.setattr(scores, "get_metrics", lambda: {"depth": Metric("depth", "depth", higher_is_better)})
    summary = write_run(tmp_path, {"depth": 2.5}, {"metric": "depth", "history": [{}, {"size_mb": 1.0}]})
    summary["model"]["metrics"] = {"depth": 2.0}
    assert re.findall(r'worst">([^<]*)', render_page(tmp_path, summary)) == expected_marks


def test_an_overlay_is_drawn_over_its_image(tmp_path):
    side = {"title": "int8", "caption": "", "boxes": [], "overlay": "UE5H"}
    review = {"metric": "miou", "samples": [{"width": 8, "height": 8, "jpeg": "SlBH", "sides": [side]}]}
    page = render_page(tmp_path, write_run(tmp_path, {"miou": 0.7}, review))
    assert page.index("data:image/jpeg;base64,SlBH") < page.index("data:image/png;base64,UE5H")
    assert "0.700 mIoU" in page
