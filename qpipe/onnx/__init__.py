"""ONNX export, test cases, and the functions that a `forward` method calls to annotate its exported graph."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qpipe.ir.annotations import annotate as annotate
    from qpipe.ir.annotations import as_output as as_output
    from qpipe.ir.annotations import grad as grad
    from qpipe.onnx.mlflow_model import log_model as log_model
    from qpipe.onnx.stripping import strip as strip
    from qpipe.onnx.stripping import unstrip as unstrip
    from qpipe.onnx.testcase import export_testcase as export_testcase

# Each is imported on first use, so that importing the settings does not load torch.
_MODULES_BY_NAME = {
    "annotate": "qpipe.ir.annotations",
    "as_output": "qpipe.ir.annotations",
    "export_testcase": "qpipe.onnx.testcase",
    "grad": "qpipe.ir.annotations",
    "log_model": "qpipe.onnx.mlflow_model",
    "strip": "qpipe.onnx.stripping",
    "unstrip": "qpipe.onnx.stripping",
}
__all__ = list(_MODULES_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'qpipe.onnx' has no attribute '{name}'")
    return getattr(import_module(_MODULES_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__
