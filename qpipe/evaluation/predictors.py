"""ONNX files and PyTorch models behind one interface, so that both are scored by the same code."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from torch import Tensor, nn

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Sample
from qpipe.hardware.runtimes import open_session, run_tensors
from qpipe.ir.capture import capture
from qpipe.ir.model import Model, unwrap_parallel_module
from qpipe.ir.signature import ModelSignature
from qpipe.onnx.files import get_size_mb, read_signature, read_target
from qpipe.targets.target import DEFAULT_TARGET


class Predictor(ABC):
    """Computes flat outputs from flat inputs.

    Attributes:
        signature: Its inputs and deployed outputs.
        target: The target that it was quantized for, or None if it is a float model.
    """

    signature: ModelSignature
    target: str | None

    @abstractmethod
    def predict(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the outputs for `inputs`, on the CPU."""


class OnnxFile(Predictor):
    """A file that qpipe exported, run by the runtime of `runtime_target`, or else of the file's own target."""

    def __init__(self, path: Path, runtime_target: str | None = None, threads: int | None = None) -> None:
        if not path.is_file():
            raise QpipeError(f"'{path}' is not an ONNX file. Load a saved model with qpipe.load first.")
        self.path = path
        self.size_mb = get_size_mb(path)
        self.signature = read_signature(path)
        self.target = read_target(path)
        self.session = open_session(runtime_target or self.target or DEFAULT_TARGET, path, threads)

    def predict(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return run_tensors(self.session, inputs)

    def has_same_graph(self, other: OnnxFile) -> bool:
        """Return whether both files hold the same nodes and weights, whatever their metadata."""
        return onnx.load(self.path, "protobuf").graph == onnx.load(other.path, "protobuf").graph


class TorchModel(Predictor):
    """A captured model in eval mode, on its own device. A quantized one is simulated."""

    def __init__(self, model: Model) -> None:
        self.model = model.copy(share_tensors=True)  # the caller's model keeps its mode
        self.target = model.history.target
        deployed_outputs = [output for output in model.signature.outputs if output.deployed]
        self.signature = model.signature.replace(outputs=deployed_outputs)

    def predict(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = self.model.run([tensor.to(self.model.device) for tensor in inputs])
        outputs = zip(self.model.signature.outputs, tensors, strict=True)
        return [tensor.cpu() for output, tensor in outputs if output.deployed]


type Evaluable = nn.Module | str | Path | Predictor


def open_predictor(subject: Evaluable, first_batch: Any, target: str | None, threads: int | None) -> Predictor:
    """Return the predictor of a model, a module or a path.

    Args:
        subject: A captured model, a module that can be captured, or the path of an ONNX file.
        first_batch: The loader's first batch, with which a plain module is captured.
        target: Whose runtime runs a file. None stands for the file's own target.
        threads: The runtime's thread count.
    """
    if isinstance(subject, Predictor):
        return subject
    if isinstance(subject, str | Path):
        return OnnxFile(Path(subject), target, threads)
    module = unwrap_parallel_module(subject)
    if isinstance(module, Model):
        return TorchModel(module)
    if not isinstance(module, nn.Module):
        raise QpipeError(f"Expected a module or the path of an ONNX file, not {type(subject).__name__}.")
    if isinstance(first_batch, Sample):
        raise QpipeError("A plain module does not say how images become its input. Use qpipe.capture and describe.")
    return TorchModel(capture(module, _select_arguments(module, first_batch)))


def share_description(source: Predictor, destination: Predictor) -> None:
    """Give `destination` the task, roles and classes of `source`, if it has no task and the same raw outputs."""
    described = source.signature
    signature = destination.signature
    if signature.task or not described.task or described.suppression:
        return
    if len(signature.outputs) == len(described.outputs):
        destination.signature = signature.replace(
            task=described.task,
            task_options=described.task_options,
            outputs=described.outputs,
            classes=described.classes,
            preprocessing=signature.preprocessing or described.preprocessing,
        )


def _select_arguments(module: nn.Module, user_batch: Any) -> Any:
    """Return the part of `user_batch` that the module's `forward` takes, on the module's device."""
    parameters = inspect.signature(module.forward).parameters
    device = next((parameter.device for parameter in module.parameters()), "cpu")

    def move_value(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(user_batch, Mapping):
        arguments = {name: move_value(value) for name, value in user_batch.items() if name in parameters}
        return arguments or (user_batch,)
    if not isinstance(user_batch, tuple | list):
        return (move_value(user_batch),)
    # Optional parameters are left out, so that labels are not passed as one of them.
    required_count = sum(
        parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        for parameter in parameters.values()
    )
    return tuple(move_value(value) for value in user_batch[: max(1, required_count)])
