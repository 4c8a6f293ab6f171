"""`export_testcase`: writes a file with inputs and their expected outputs, in the layout of ONNX's backend tests."""

import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from qpipe._utils.errors import QpipeError
from qpipe.hardware.runtimes import open_session, run_tensors
from qpipe.ir.capture import capture
from qpipe.ir.model import Model, unwrap_parallel_module
from qpipe.ir.structure import flatten_batch
from qpipe.onnx import files, stripping
from qpipe.onnx.embedding import Embedding
from qpipe.onnx.export import export, prepare_for_export
from qpipe.onnx.settings import ExportSettings
from qpipe.onnx.stripping import METADATA_FILE_NAME, MODEL_FILE_NAME
from qpipe.targets.target import DEFAULT_TARGET

# Named tensors by the prefix of their files, such as "input".
_DataSet = dict[str, list[tuple[str, Tensor]]]


def export_testcase(
    model: nn.Module,
    inputs: Any,
    folder: str | Path,
    *,
    gradients: bool | Tensor | Sequence[Tensor] = False,
    strip: bool = False,
    target: str = DEFAULT_TARGET,
    metadata: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Path:
    """Write a test case, or add a data set to an existing one of the same model.

    Args:
        model: A captured model or any module.
        inputs: The inputs of the data set.
        folder: The directory of the test case.
        gradients: Adds the parameters' gradients, for these output gradients, or for ones if it is True.
        strip: Whether large tensors are replaced by their mean and variance.
        target: The runtime to optimize a float model for.
        metadata: JSON data to store in `meta.json`.
        **settings: The fields of ExportSettings.

    Returns:
        The directory of the new data set.
    """
    module = unwrap_parallel_module(model)
    directory = Path(folder)
    export_settings = ExportSettings.parse(settings)
    if gradients is not False and export_settings.nms:
        raise QpipeError("`gradients` cannot be combined with `nms`, since detections have no gradients.")
    testcase_metadata = _create_metadata(directory, strip, metadata)
    captured = module if isinstance(module, Model) else capture(module, inputs, dynamic_size=bool(export_settings.size))
    deployed = prepare_for_export(captured, export_settings)
    embedding = Embedding(deployed.signature, export_settings)
    file_inputs = [tensor.detach().cpu() for tensor in flatten_batch(embedding.signature, inputs)]
    if export_settings.preprocess and file_inputs[0].dtype != torch.uint8:
        raise QpipeError(f"With preprocess=True, `inputs` must be torch.uint8 pixels, not {file_inputs[0].dtype}.")
    network_inputs = embedding.preprocess_inputs(*file_inputs)

    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent, prefix=f".{directory.name}.") as temporary_directory:
        staging_directory = Path(temporary_directory, "staged")
        model_path = staging_directory / MODEL_FILE_NAME
        export(captured, model_path, None if export_settings.preprocess else inputs, target, **settings)
        if deployed.history.target or export_settings.fp16 or export_settings.nms:
            # PyTorch rounds and breaks ties differently, and export has just compared the file with it.
            outputs = run_tensors(open_session(DEFAULT_TARGET, model_path), file_inputs)
        else:
            with torch.no_grad():
                outputs = deployed.run(network_inputs)

        used_input_names = _remove_unused_inputs(model_path)
        named_inputs = zip((spec.name for spec in embedding.signature.inputs), file_inputs, strict=True)
        named_outputs = zip((spec.name for spec in embedding.signature.outputs), outputs, strict=True)
        data_set: _DataSet = {
            "input": [(name, tensor) for name, tensor in named_inputs if name in used_input_names],
            "output": list(named_outputs),
        }
        if gradients is not False:
            data_set.update(_compute_gradients(module, deployed, network_inputs, gradients))
        data_set_name = _find_unused_data_set_name(directory)
        _write_data_set(data_set, staging_directory / data_set_name)
        (staging_directory / METADATA_FILE_NAME).write_text(json.dumps(testcase_metadata, indent=2))

        if strip:
            stripped_directory = Path(temporary_directory, "stripped")
            stripping.strip(staging_directory, stripped_directory)
            staging_directory = stripped_directory
        _merge_testcase(staging_directory, directory)
    return directory / data_set_name


def _create_metadata(directory: Path, is_stripped: bool, user_metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the contents of `meta.json`, with the keys of pytorch-pfn-extras."""
    metadata = stripping.read_testcase_metadata(directory)
    metadata.update(
        generated_at=datetime.now(UTC).isoformat(timespec="seconds"),
        output_directory=directory.resolve().name,
        exporter="qpipe",
        strip_large_tensor_data=is_stripped,
    )
    if user_metadata:
        try:
            metadata["user_meta"] = json.loads(json.dumps(dict(user_metadata)))
        except (TypeError, ValueError) as error:
            raise QpipeError(f"`metadata` must be JSON data. {error}.") from None
    return metadata


def _remove_unused_inputs(path: Path) -> set[str]:
    """Remove the inputs that no node reads from the ONNX file `path`, and return the names of the others."""
    model = files.load_without_weights(path)
    used_names = {name for node in model.graph.node for name in node.input}
    unused_inputs = [value for value in model.graph.input if value.name not in used_names]
    for value in unused_inputs:
        model.graph.input.remove(value)
    path.write_bytes(model.SerializeToString())
    return {value.name for value in model.graph.input}


def _compute_gradients(
    module: nn.Module, model: Model, inputs: Sequence[Tensor], gradients: bool | Tensor | Sequence[Tensor]
) -> _DataSet:
    """Return the output gradients, and the gradient of each parameter of `module`, of which `model` is a copy."""
    with torch.enable_grad():
        pairs = zip(model.signature.outputs, model.requires_grad_().run(inputs), strict=True)
        outputs = {spec.name: tensor for spec, tensor in pairs if tensor.requires_grad and not spec.exposed}
        if isinstance(gradients, bool):
            output_gradients = [torch.ones_like(output) for output in outputs.values()]
        elif isinstance(gradients, Tensor):
            output_gradients = [gradients.cpu()]
        else:
            output_gradients = [gradient.cpu() for gradient in gradients]
        expected_shapes = [list(output.shape) for output in outputs.values()]
        if [list(gradient.shape) for gradient in output_gradients] != expected_shapes:
            raise QpipeError(f"`gradients` must hold one tensor for each output, of the shapes {expected_shapes}.")
        torch.autograd.backward(list(outputs.values()), output_gradients)

    # A tied parameter has several names, of which the captured model keeps one.
    gradients_by_name = {name: parameter.grad for name, parameter in model.named_parameters()}
    gradients_by_parameter = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        gradient = gradients_by_name.get(name)
        if gradient is not None:
            gradients_by_parameter[parameter] = gradient
    parameter_gradients = [
        (name, gradients_by_parameter.get(parameter, torch.zeros_like(parameter, device="cpu")))
        for name, parameter in module.named_parameters()
    ]
    return {"gradient_input": list(zip(outputs, output_gradients, strict=True)), "gradient": parameter_gradients}


def _find_unused_data_set_name(directory: Path) -> str:
    names = (f"test_data_set_{index}" for index in count())
    return next(name for name in names if not (directory / name).exists())


def _write_data_set(data_set: _DataSet, directory: Path) -> None:
    directory.mkdir()
    for prefix, named_tensors in data_set.items():
        for index, (name, tensor) in enumerate(named_tensors):
            tensor_proto = onnx.numpy_helper.from_array(tensor.detach().numpy(), name)
            onnx.save_tensor(tensor_proto, directory / f"{prefix}_{index}.pb")


def _merge_testcase(source: Path, destination: Path) -> None:
    """Move the files of `source` into `destination`, unless that holds a different graph."""
    if (destination / MODEL_FILE_NAME).exists():
        # The files' metadata may differ, since it holds the range of the inputs that the model was captured with.
        existing_graph = files.load_without_weights(destination / MODEL_FILE_NAME).graph
        if existing_graph != files.load_without_weights(source / MODEL_FILE_NAME).graph:
            raise QpipeError(
                f"'{destination}' holds a test case of another model or other settings. Choose a new directory."
            )
    shutil.copytree(source, destination, dirs_exist_ok=True, copy_function=shutil.move)
