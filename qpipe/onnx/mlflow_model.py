"""An exported file as an MLflow model, which `mlflow.pyfunc.load_model` and `mlflow.models.predict` run."""

import contextlib
import platform
import shutil
import tempfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.types import Schema

_REQUIRED_DISTRIBUTIONS = ("mlflow", "numpy", "onnx", "onnxruntime")
_REQUIREMENTS_FILE = "requirements.txt"
_PYTHON_ENVIRONMENT_FILE = "python_env.yaml"
_CONDA_ENVIRONMENT_FILE = "conda.yaml"


def log_model(
    path: str | Path,
    name: str = "model",
    *,
    register: str | None = None,
    run_id: str | None = None,
    client: MlflowClient | None = None,
) -> str:
    """Log an ONNX file as an MLflow model, byte for byte, and return the model's URI.

    Args:
        path: The ONNX file. External weights beside it are logged too.
        name: The name of the logged model.
        register: The name of a registered model, of which this becomes a new version.
        run_id: The run to log to: by default MLflow's active run, or a new one.
        client: The store's client: by default that of MLflow's current tracking URI.
    """
    import mlflow

    client = client or mlflow.MlflowClient()
    run = client.get_run(run_id) if run_id else mlflow.active_run() or mlflow.start_run()
    logged_model = client.create_logged_model(run.info.experiment_id, name, run.info.run_id)
    try:
        with tempfile.TemporaryDirectory() as model_directory:
            _write_model_directory(Path(path), Path(model_directory), run.info.run_id, logged_model.model_id)
            client.log_model_artifacts(logged_model.model_id, model_directory)
    except BaseException:
        with contextlib.suppress(Exception):  # otherwise the model stays PENDING
            client.finalize_logged_model(logged_model.model_id, "FAILED")
        raise
    client.finalize_logged_model(logged_model.model_id, "READY")
    client.log_outputs(run.info.run_id, [mlflow.entities.LoggedModelOutput(logged_model.model_id, 0)])
    if register:
        register_model(logged_model.model_uri, register, client, run.info.run_id)
    return str(logged_model.model_uri)


def register_model(model_uri: str, name: str, client: MlflowClient, run_id: str) -> str:
    """Make a logged model a new version of the registered model `name`, and return the version's URI.

    Args:
        model_uri: What `log_model` returned.
        name: The registered model, which is created if it does not exist.
        client: The store's client.
        run_id: The run that logged the model.
    """
    from mlflow.exceptions import MlflowException

    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    version = client.create_model_version(name, model_uri, run_id, model_id=model_uri.removeprefix("models:/"))
    return f"models:/{name}/{version.version}"


def _write_model_directory(path: Path, directory: Path, run_id: str, model_id: str) -> None:
    """MLflow's own writer would serialize the graph again, and the logged file must be the one that was validated."""
    import onnx
    from mlflow import pyfunc
    from mlflow.models import Model, ModelSignature

    graph = onnx.load(path, "protobuf", load_external_data=False).graph
    file_names = {path.name}
    for tensor in graph.initializer:
        file_names.update(Path(entry.value).name for entry in tensor.external_data if entry.key == "location")
    for file_name in file_names:
        shutil.copyfile(path.with_name(file_name), directory / file_name)
    signature = ModelSignature(_create_schema(graph.input), _create_schema(graph.output))
    model = Model(signature=signature, run_id=run_id, model_id=model_id)
    pyfunc.add_to_model(
        model, "mlflow.onnx", data=path.name, conda_env=_CONDA_ENVIRONMENT_FILE, python_env=_PYTHON_ENVIRONMENT_FILE
    )
    model.add_flavor("onnx", onnx_version=onnx.__version__, data=path.name, providers=["CPUExecutionProvider"])
    model.save(str(directory / "MLmodel"))
    _write_environment_files(directory)


def _create_schema(values: Iterable[Any]) -> Schema:
    from mlflow.types import Schema, TensorSpec
    from onnx.helper import tensor_dtype_to_np_dtype

    specs: list[Any] = []
    for value in values:
        tensor_type = value.type.tensor_type
        shape = [dimension.dim_value or -1 for dimension in tensor_type.shape.dim]
        specs.append(TensorSpec(tensor_dtype_to_np_dtype(tensor_type.elem_type), shape, value.name))
    return Schema(specs)


def _write_environment_files(directory: Path) -> None:
    """Pin the versions that the file was validated with, for each of MLflow's environment managers."""
    requirements = [_pin_requirement(name) for name in _REQUIRED_DISTRIBUTIONS]
    python_version = platform.python_version()
    python_environment = {
        "python": python_version,
        "build_dependencies": ["pip"],
        "dependencies": [f"-r {_REQUIREMENTS_FILE}"],
    }
    conda_environment = {
        "name": "mlflow-env",
        "channels": ["conda-forge"],
        "dependencies": [f"python={python_version}", "pip", {"pip": requirements}],
    }
    (directory / _REQUIREMENTS_FILE).write_text("\n".join(requirements) + "\n")
    (directory / _PYTHON_ENVIRONMENT_FILE).write_text(yaml.safe_dump(python_environment, sort_keys=False))
    (directory / _CONDA_ENVIRONMENT_FILE).write_text(yaml.safe_dump(conda_environment, sort_keys=False))


def _pin_requirement(name: str) -> str:
    try:
        return f"{name}=={metadata.version(name).partition('+')[0]}"
    except metadata.PackageNotFoundError:  # installed under another name, such as onnxruntime-gpu
        return name
