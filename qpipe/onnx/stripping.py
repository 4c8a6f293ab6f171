"""Removes the large tensors from a test case or a file so that it can be shared, and refills them with noise.

The format is that of pytorch-pfn-extras: a stripped tensor's external `location` holds its mean and variance as JSON.
"""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from qpipe._utils.errors import QpipeError
from qpipe.onnx import files

MODEL_FILE_NAME = "model.onnx"
METADATA_FILE_NAME = "meta.json"
# Smaller tensors are kept, since shapes and axes are among them. A higher limit would reveal more weights.
_MAX_KEPT_ELEMENT_COUNT = 100
# A stripped file of a few bytes can declare any shape, so filling it needs a limit.
_MAX_TENSOR_BYTES = 2**35
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data", "external_data")
_FOUR_BIT_RANGES = {"int4": (-8, 7), "uint4": (0, 15)}  # np.iinfo does not know these types


class _Constraint(Enum):
    """What the operator that reads a tensor requires of its values."""

    NONE = auto()
    POSITIVE = auto()
    INDEX = auto()


# By operator: the index of its constrained input, and the constraint.
_CONSTRAINED_INPUTS = {
    "BatchNormalization": (4, _Constraint.POSITIVE),
    "DequantizeLinear": (1, _Constraint.POSITIVE),
    "QuantizeLinear": (1, _Constraint.POSITIVE),
    "Gather": (1, _Constraint.INDEX),
    "GatherElements": (1, _Constraint.INDEX),
    "GatherND": (1, _Constraint.INDEX),
    "ScatterElements": (1, _Constraint.INDEX),
    "ScatterND": (1, _Constraint.INDEX),
}

_TensorTransform = Callable[[TensorProto, _Constraint], None]


def strip(path: str | Path, to: str | Path) -> None:
    """Copy a test case or an ONNX file, with only the mean and the variance of each large tensor.

    Args:
        path: A test case's directory, or an ONNX file.
        to: The path of the copy, which must not exist.
    """
    _copy_transformed(Path(path), Path(to), _strip_tensor, is_stripped=True)


def unstrip(path: str | Path, to: str | Path | None = None, seed: int = 0) -> None:
    """Fill the stripped tensors of a test case or an ONNX file with noise on which the model runs.

    Args:
        path: A test case's directory, or an ONNX file.
        to: The path of the filled copy. Without it, `path` is modified in place.
        seed: The seed of the noise.
    """
    fill_tensor = partial(_fill_tensor, np.random.default_rng(seed))
    _copy_transformed(Path(path), Path(to or path), fill_tensor, is_stripped=False)


def read_testcase_metadata(directory: Path) -> dict[str, Any]:
    """Return the contents of a test case's `meta.json`, or nothing if it has none."""
    path = directory / METADATA_FILE_NAME
    return json.loads(path.read_bytes()) if path.exists() else {}


def _copy_transformed(source: Path, destination: Path, transform: _TensorTransform, is_stripped: bool) -> None:
    if not (source.is_file() or (source / MODEL_FILE_NAME).is_file()):
        raise QpipeError(f"'{source}' is neither an ONNX file nor a directory with a {MODEL_FILE_NAME}.")
    if destination.exists() and (is_stripped or not destination.samefile(source)):
        raise QpipeError(f"'{destination}' exists, and its contents would be lost. Set `to` to a new path.")
    if source.is_dir() and source.resolve() in destination.resolve().parents:
        raise QpipeError(f"'{destination}' is inside '{source}'. Set `to` to a path outside it.")

    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=f".{destination.name}.") as temporary_directory:
        # copytree copies the mode of its source, and only the owner can read a temporary directory.
        staging_directory = Path(temporary_directory, "staged")
        staging_directory.mkdir()
        if source.is_file():
            _transform_model(source, staging_directory / destination.name, transform)
            files.move_model(staging_directory / destination.name, destination)
        else:
            _transform_testcase(source, staging_directory, transform, is_stripped)
            shutil.copytree(staging_directory, destination, dirs_exist_ok=True, copy_function=shutil.move)


def _transform_testcase(source: Path, destination: Path, transform: _TensorTransform, is_stripped: bool) -> None:
    # Only the files of the layout are copied, since any other file might hold the weights.
    for tensor_path in sorted(source.glob("test_data_set_*/*.pb")):
        tensor = onnx.load_tensor(tensor_path)
        transform(tensor, _Constraint.NONE)
        output_path = destination / tensor_path.relative_to(source)
        output_path.parent.mkdir(exist_ok=True)
        onnx.save_tensor(tensor, output_path)
    _transform_model(source / MODEL_FILE_NAME, destination / MODEL_FILE_NAME, transform)
    metadata = read_testcase_metadata(source)
    metadata["strip_large_tensor_data"] = is_stripped
    (destination / METADATA_FILE_NAME).write_text(json.dumps(metadata, indent=2))


def _transform_model(source: Path, destination: Path, transform: _TensorTransform) -> None:
    model = files.load_without_weights(source)
    graphs = list(_iterate_graphs(model.graph))
    named_tensors = [(tensor.name, tensor) for graph in graphs for tensor in graph.initializer]
    constraints = {}
    for node in (node for graph in graphs for node in graph.node):
        named_tensors += [(node.output[0], attribute.t) for attribute in node.attribute if attribute.HasField("t")]
        if node.op_type in _CONSTRAINED_INPUTS:
            input_index, constraint = _CONSTRAINED_INPUTS[node.op_type]
            constraints[node.input[input_index]] = constraint

    for name, tensor in named_tensors:
        if tensor.data_location == TensorProto.EXTERNAL and _read_moments(tensor) is None:
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(source.parent))
            tensor.data_location = TensorProto.DEFAULT
            del tensor.external_data[:]
        transform(tensor, constraints.get(name, _Constraint.NONE))
    is_large = sum(len(tensor.raw_data) for _, tensor in named_tensors) > files.MAX_INLINE_WEIGHT_BYTES
    weights_name = files.get_weights_path(destination).name
    onnx.save(model, destination, "protobuf", save_as_external_data=is_large, location=weights_name)


def _iterate_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield `graph` and, recursively, the subgraphs in its nodes' attributes."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            subgraphs = [attribute.g] if attribute.HasField("g") else attribute.graphs
            for subgraph in subgraphs:
                yield from _iterate_graphs(subgraph)


def _read_moments(tensor: TensorProto) -> tuple[float, float] | None:
    """Return the mean and the variance of a stripped tensor, or None for any other."""
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    record = json.loads(location) if location.startswith("{") else {}
    return (record["average"], record["variance"]) if record.get("type") == "stripped" else None


def _strip_tensor(tensor: TensorProto, constraint: _Constraint) -> None:
    is_small = np.prod(tensor.dims) <= _MAX_KEPT_ELEMENT_COUNT
    if is_small or tensor.data_type == TensorProto.STRING or _read_moments(tensor):
        return
    array = numpy_helper.to_array(tensor)
    values = array.astype(np.float64)
    finite_values = values[np.isfinite(values)]
    record = {
        "type": "stripped",
        "average": finite_values.mean() if finite_values.size else 0,
        "variance": finite_values.var() if finite_values.size else 0,
    }
    _clear_data(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=json.dumps(record))
    tensor.external_data.add(key="length", value=str(array.nbytes))


def _fill_tensor(random: np.random.Generator, tensor: TensorProto, constraint: _Constraint) -> None:
    moments = _read_moments(tensor)
    if moments is None:
        return
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    shape = tuple(tensor.dims)
    if np.prod(shape, dtype=float) * dtype.itemsize > _MAX_TENSOR_BYTES:
        raise QpipeError(f"The stripped tensor '{tensor.name}' declares more than {_MAX_TENSOR_BYTES >> 30} GB.")
    mean, variance = moments
    values = _draw_values(random, shape, dtype, mean, variance**0.5, constraint)
    _clear_data(tensor)
    tensor.data_location = TensorProto.DEFAULT
    tensor.raw_data = numpy_helper.from_array(values.astype(dtype)).raw_data


def _draw_values(
    random: np.random.Generator,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    mean: float,
    standard_deviation: float,
    constraint: _Constraint,
) -> NDArray[Any]:
    noise = random.standard_normal(shape, np.float32)
    if constraint is _Constraint.INDEX or dtype == np.int64:
        return np.zeros(shape)  # the only index that is always valid
    if constraint is _Constraint.POSITIVE and mean > 0:
        # A log-normal distribution with the same moments.
        log_variance = np.log1p((standard_deviation / mean) ** 2)
        return np.asarray(mean * np.exp(noise * log_variance**0.5 - log_variance / 2))
    if dtype == np.bool_:
        return random.random(shape) < mean
    if "int" in dtype.name:
        low, high = _FOUR_BIT_RANGES.get(dtype.name) or (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return (mean + standard_deviation * noise.astype(np.float64)).round().clip(low, high)
    return mean + standard_deviation * noise


def _clear_data(tensor: TensorProto) -> None:
    for field in _DATA_FIELDS:
        tensor.ClearField(field)
