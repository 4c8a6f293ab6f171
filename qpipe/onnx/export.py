"""`export`: writes a model as an ONNX file, which is run and compared with the model before it is published."""

import tempfile
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from torch import Tensor, nn

from qpipe._utils.errors import QpipeError
from qpipe.hardware.runtimes import Session, open_session
from qpipe.ir.layers import compute_weight_sparsity
from qpipe.ir.model import Model, require_model
from qpipe.ir.signature import InputSpec, ModelSignature
from qpipe.ir.structure import create_sample_inputs, flatten_batch, resize_batch
from qpipe.onnx import checks, files
from qpipe.onnx.drop_in import apply_export_defaults, find_drop_in_form
from qpipe.onnx.embedding import Embedding
from qpipe.onnx.lowering import lower_skeleton
from qpipe.onnx.regions import select_float_nodes, simulate_float_nodes
from qpipe.onnx.settings import ExportSettings
from qpipe.onnx.skeleton import create_skeletons
from qpipe.targets.runtime import require_float32
from qpipe.targets.simplify import simplify_model
from qpipe.targets.target import DEFAULT_TARGET, Target, get_target

_CHECK_BATCH_SIZE = 3
_MAX_REPORTED_VIOLATION_COUNT = 5


def export(
    model: nn.Module,
    path: str | Path,
    inputs: Any = None,
    target: str = DEFAULT_TARGET,
    *,
    metadata: Mapping[str, Any] | None = None,
    **settings: Any,
) -> dict[str, float]:
    """Write `model` as an ONNX file. Nothing at `path` is replaced unless the file computes what the model does.

    Args:
        model: A captured model, which may be pruned or quantized.
        path: The file to write.
        inputs: A batch to check the file on. Random inputs are used without it.
        target: The runtime to optimize a float model for. A quantized model records its own.
        metadata: Further entries for the file's metadata. Strings are stored as they are, other values as JSON.
        **settings: The fields of ExportSettings.

    Returns:
        The file's `size_mb` and `opset`, and its relative `output_error` against the model.
    """
    source = require_model(model, "export")
    export_settings = apply_export_defaults(source, ExportSettings.parse(settings))
    metadata_entries = files.serialize_metadata(metadata or {})
    path = Path(path)
    if path.is_dir():
        raise QpipeError(f"'{path}' is a directory. Give the path of the file to write.")
    export_target = get_target(source.history.target or target)
    reference = prepare_for_export(source, export_settings)
    user_inputs = None if inputs is None else flatten_batch(source.signature, inputs)
    batches = _create_check_batches(reference.signature, user_inputs)

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as staging_directory:
        exporter = _Exporter(reference, export_settings, export_target, Path(staging_directory))
        staged_path = Path(staging_directory, path.name)
        opset = exporter.write_file(staged_path, metadata_entries)
        with require_float32():
            output_error = exporter.check_file(staged_path, batches)
        files.move_model(staged_path, path)

    metrics = {"size_mb": files.get_size_mb(path), "output_error": output_error, "opset": opset}
    if source.history.sparse:
        metrics["sparsity"] = compute_weight_sparsity(reference)
    if source.history.target:
        integer_layer_names = {node.name for node in reference.graph.nodes if node.meta.get("integer")}
        metrics["layers_faster_in_float"] = len(integer_layer_names & exporter.float_names)
    return metrics


class _Exporter:
    """The state of one export: the translated graph, and the nodes that were measured to be faster in float."""

    def __init__(self, reference: Model, settings: ExportSettings, target: Target, staging_directory: Path) -> None:
        self._reference = reference
        self._settings = settings
        self._target = target
        self._staging_directory = staging_directory
        self._is_quantized = bool(reference.history.target)
        self._simplified = reference
        if not self._is_quantized:  # quantization has simplified its model already
            self._simplified = reference.copy()
            simplify_model(self._simplified, target)
        self._network_skeleton, self._file_skeleton = create_skeletons(self._simplified, settings, target)

        self.float_names: Set[str] = frozenset()
        if settings.float_where_slower and self._is_quantized and not target.fallback_runtime:
            self.float_names = select_float_nodes(self._simplified, self._open_network)

    def write_file(self, path: Path, metadata: Mapping[str, str]) -> int:
        """Write the file, check that it is valid ONNX within the target's limits, and return its opset."""
        onnx_model = lower_skeleton(self._file_skeleton, self.float_names)
        violations = self._target.find_violations(onnx_model)
        if violations:
            details = "; ".join(violations[:_MAX_REPORTED_VIOLATION_COUNT])
            raise QpipeError(f"The ONNX file breaks the rules of target={self._target.name}: {details}.")
        drop_in_form = find_drop_in_form(self._reference, self._settings)
        if drop_in_form:
            drop_in_form.adjust_graph(onnx_model.graph, self._file_skeleton.signature)
            metadata = {**drop_in_form.create_metadata(self._file_skeleton.signature), **metadata}
        files.write_model(onnx_model, self._file_skeleton.signature, path, metadata, self._reference.history.target)
        onnx.checker.check_model(path, full_check=True)
        return onnx_model.opset_imports[""]

    def check_file(self, path: Path, batches: checks.Batches) -> float:
        """Compare the file at `path` with the model, and return the network's largest relative error."""
        tolerance = checks.get_tolerance(self._is_quantized, self._settings.fp16)

        def diagnose_mismatch(inputs: Sequence[Tensor]) -> str:
            network = lower_skeleton(self._network_skeleton, self.float_names)
            simulation = simulate_float_nodes(self._simplified, self.float_names)
            return checks.describe_first_mismatch(network, self._open_graph, simulation, inputs, tolerance)

        session = open_session(self._target.runtime, path)
        embedding = Embedding(self._reference.signature, self._settings)
        network_session = self._open_network(self.float_names) if embedding.has_steps else session
        reference = simulate_float_nodes(self._reference, self.float_names)
        output_error = checks.check_network(network_session, reference, batches, tolerance, diagnose_mismatch)
        if embedding.has_steps:
            checks.check_embedding(session, network_session, embedding, batches, tolerance)
        return output_error

    def _open_network(self, float_names: Set[str]) -> Session:
        return self._open_graph(lower_skeleton(self._network_skeleton, float_names))

    def _open_graph(self, onnx_model: ir.Model) -> Session:
        path = Path(tempfile.mkdtemp(dir=self._staging_directory), "trial.onnx")
        files.write_model(onnx_model, self._reference.signature, path)
        return open_session(self._target.runtime, path)


def prepare_for_export(source: Model, settings: ExportSettings) -> Model:
    """Return a copy of `source` on the CPU, with the outputs and the input sizes that the file will have."""
    settings = apply_export_defaults(source, settings)
    model = source.copy_for_deployment().cpu()
    signature = model.signature
    captured_shape = signature.inputs[0].shape
    if settings.batch and not signature.dynamic_batch and settings.batch != captured_shape[0]:
        raise QpipeError(
            f"batch={settings.batch}: the model only works at the batch size that it was captured with "
            f"({captured_shape[0]})."
        )
    has_dynamic_size = any(spec.free for spec in signature.inputs)
    if settings.size not in (None, captured_shape[2:]) and not has_dynamic_size:
        raise QpipeError(f"size={settings.size}: the model has a fixed size. Capture it with dynamic_size=True.")

    preprocessing = signature.preprocessing
    if preprocessing and isinstance(settings.size, tuple):
        preprocessing = preprocessing.model_copy(update={"size": settings.size})
    inputs = [_fix_input_sizes(spec, settings) for spec in signature.inputs]
    model.signature = signature.replace(inputs=inputs, preprocessing=preprocessing)
    return model


def _fix_input_sizes(spec: InputSpec, settings: ExportSettings) -> InputSpec:
    if isinstance(settings.batch, int):
        shape = tuple(settings.batch if size is None else size for size in spec.shape)
        spec = spec.model_copy(update={"shape": shape})
    if spec.free and settings.size != "dynamic":
        image_size = settings.size or spec.shape[2:]
        spec = spec.model_copy(update={"shape": (*spec.shape[:2], *image_size), "free": ()})
    return spec


def _create_check_batches(signature: ModelSignature, user_inputs: list[Tensor] | None) -> list[list[Tensor]]:
    """Return inputs with two values of each dynamic size. The user's come first, if they have the file's size."""
    first_batch = create_sample_inputs(signature, _CHECK_BATCH_SIZE)
    if user_inputs and [tensor.shape[1:] for tensor in user_inputs] == [tensor.shape[1:] for tensor in first_batch]:
        for index, (spec, tensor) in enumerate(zip(signature.inputs, user_inputs, strict=True)):
            has_fixed_batch = None not in spec.shape and tensor.dim() > 0
            tensor = tensor.cpu()
            first_batch[index] = resize_batch(tensor, len(first_batch[index])) if has_fixed_batch else tensor

    batches = [first_batch]
    if signature.dynamic_batch:
        pairs = zip(signature.inputs, first_batch, strict=True)
        batches.append([tensor[:1] if None in spec.shape else tensor for spec, tensor in pairs])
    if any(spec.free for spec in signature.inputs):
        batches.append(create_sample_inputs(signature, 1, resized=True))
    return batches
