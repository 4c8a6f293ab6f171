"""Run directories with the summary of an `export` and a `validate` node."""

import json


def write_run(run_directory, metrics, review=None, **summary_values):
    """Write a summary whose `validate` node has `metrics`, with that node's review, and return the summary."""
    review_path = run_directory / "validate" / "review.json"
    review_path.parent.mkdir(parents=True, exist_ok=True)
    review_path.write_text(json.dumps(review or {}))
    node = {"status": "ran", "seconds": 0.0, "metrics": {}, "files": {}}
    passed = summary_values.get("status", "passed") == "passed"
    export = {"uses": "export", "inputs": {"input": "model"}, "files": {"onnx": "/moved/export/model.onnx"}}
    validate = {
        "uses": "validate",
        "inputs": {"input": "export"},
        "status": "ran" if passed else "failed",
        "metrics": metrics,
        "files": {"review": str(review_path)},
    }
    summary = {
        "status": "passed",
        "mlflow_run_id": None,
        "model": node | {"uses": "model", "inputs": {}},
        "stages": {"export": node | export, "validate": node | validate},
        **summary_values,
    }
    (run_directory / "summary.json").write_text(json.dumps(summary))
    return summary
