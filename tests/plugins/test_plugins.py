"""A task, a source, a target and a hardware from outside the package, and the rule that makes them possible."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

import qpipe
from qpipe.data import demo

PACKAGE = Path(qpipe.__file__).parent
MODULES = ("counting_task", "counter_source", "convolution_target", "logged_hardware")


def test_one_recipe_uses_four_plugins(monkeypatch):
    demo.write_box_dataset(Path("shapes"), train=64, val=24)
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parent}:{PACKAGE.parent}")
    overrides = [f"plugins=[{','.join(MODULES)}]", "model=counter", "target=convolution_only", "hardware=logged"]
    overrides += ["model.width=8", "data=yolo", "data.root=shapes", "stages.float.lr=0.05", "tracking=none"]
    overrides += ["stages.validate.min_speedup=0", "stages.validate.seconds=0.01", "hydra.run.dir=run"]
    # In a process of its own, so that the other tests see only the built-in plug-ins.
    process = subprocess.run([sys.executable, "-m", "qpipe", "+recipe=ptq", *overrides], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr

    summary = json.loads(Path("run/summary.json").read_text())
    metrics = summary["stages"]["validate"]["metrics"]
    assert summary["model"]["metrics"]["parameters"] == 8 * 48 + 8 + 8 + 1
    assert metrics["count_error"] < 1.2
    assert metrics["drop"] == pytest.approx(metrics["count_error"] - metrics["baseline_count_error"])
    assert metrics["integer_share"] == 0.5
    assert {"convolution_only export", "convolution_only baseline"} <= set(Path("timed.log").read_text().splitlines())
    assert "count error" in Path("run/report.html").read_text()


@pytest.mark.parametrize("kind", ["tasks", "targets", "hardware"])
def test_no_code_outside_a_plugin_compares_with_its_name(kind):
    directories = [path.parent for path in PACKAGE.glob(f"{kind}/*/__init__.py")]
    assert directories
    for path in PACKAGE.rglob("*.py"):
        foreign_names = {directory.name for directory in directories if not path.is_relative_to(directory)}
        for branch in ast.walk(ast.parse(path.read_text())):
            if isinstance(branch, ast.Compare | ast.MatchValue | ast.Dict | ast.Subscript):
                constants = {node.value for node in ast.walk(branch) if isinstance(node, ast.Constant)}
                assert not constants & foreign_names, f"{path}, line {branch.lineno}"


def test_dir_lists_the_api():
    assert {"capture", "train_model", "evaluate_model", "restore_module", "register_task", "onnx"} <= set(dir(qpipe))
    for name in dir(qpipe):
        assert getattr(qpipe, name).__doc__, name
