import pytest

from qpipe.tasks import metrics


@pytest.fixture(autouse=True)
def _isolate_user_metrics(monkeypatch):
    monkeypatch.setattr(metrics, "_USER_METRICS", {})
