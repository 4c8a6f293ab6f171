"""qpipe: turn a trained PyTorch model into a smaller, faster ONNX file."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# These libraries read their switches when imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

if TYPE_CHECKING:
    from qpipe import onnx as onnx
    from qpipe._utils.errors import ConfigError as ConfigError
    from qpipe._utils.errors import QpipeError as QpipeError
    from qpipe._utils.settings import Settings as Settings
    from qpipe.cli.run import run as run
    from qpipe.data.labels import BoxLabel as BoxLabel
    from qpipe.data.labels import ClassLabel as ClassLabel
    from qpipe.data.labels import ImageLabel as ImageLabel
    from qpipe.data.labels import MaskLabel as MaskLabel
    from qpipe.evaluation.evaluate import evaluate_model as evaluate_model
    from qpipe.hardware.hardware import Hardware as Hardware
    from qpipe.hardware.registry import register_hardware as register_hardware
    from qpipe.ir.capture import capture as capture
    from qpipe.ir.model import Model as Model
    from qpipe.ir.storage import load as load
    from qpipe.ir.storage import save as save
    from qpipe.onnx.export import export as export
    from qpipe.passes.rewrite import rewrite as rewrite
    from qpipe.pipeline.registry import Reads as Reads
    from qpipe.pipeline.registry import stage as stage
    from qpipe.pipeline.result import Result as Result
    from qpipe.pruning.prune import prune as prune
    from qpipe.pruning.restoration import restore_module as restore_module
    from qpipe.pruning.speedup import speedup as speedup
    from qpipe.quantization.quantize import quantize as quantize
    from qpipe.sources.description import describe as describe
    from qpipe.sources.registry import register_source as register_source
    from qpipe.sources.source import Source as Source
    from qpipe.stages.context import Context as Context
    from qpipe.targets.registry import register_target as register_target
    from qpipe.targets.target import Target as Target
    from qpipe.tasks.metrics import register_metric as register_metric
    from qpipe.tasks.registry import register_task as register_task
    from qpipe.tasks.task import Metric as Metric
    from qpipe.tasks.task import Task as Task
    from qpipe.training.api import train_model as train_model

# Each is imported on first use, so that a run that is cached throughout never loads torch.
_MODULE_BY_NAME = {
    "BoxLabel": "data.labels",
    "ClassLabel": "data.labels",
    "ConfigError": "_utils.errors",
    "Context": "stages.context",
    "Hardware": "hardware.hardware",
    "ImageLabel": "data.labels",
    "MaskLabel": "data.labels",
    "Metric": "tasks.task",
    "Model": "ir.model",
    "QpipeError": "_utils.errors",
    "Reads": "pipeline.registry",
    "Result": "pipeline.result",
    "Settings": "_utils.settings",
    "Source": "sources.source",
    "Target": "targets.target",
    "Task": "tasks.task",
    "capture": "ir.capture",
    "describe": "sources.description",
    "evaluate_model": "evaluation.evaluate",
    "export": "onnx.export",
    "load": "ir.storage",
    "prune": "pruning.prune",
    "quantize": "quantization.quantize",
    "register_hardware": "hardware.registry",
    "register_metric": "tasks.metrics",
    "register_source": "sources.registry",
    "register_target": "targets.registry",
    "register_task": "tasks.registry",
    "restore_module": "pruning.restoration",
    "rewrite": "passes.rewrite",
    "run": "cli.run",
    "save": "ir.storage",
    "speedup": "pruning.speedup",
    "stage": "pipeline.registry",
    "train_model": "training.api",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name == "onnx":
        return import_module("qpipe.onnx")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'qpipe' has no attribute '{name}'")
    return getattr(import_module(f"qpipe.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return ["onnx", *__all__]
