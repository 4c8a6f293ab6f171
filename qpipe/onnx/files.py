"""Writes a lowered graph with its metadata, and reads the metadata back."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from qpipe._utils.errors import QpipeError
from qpipe.ir.migrations import split_version_1_contract
from qpipe.ir.signature import ModelSignature

SIGNATURE_KEY = "qpipe.contract"
TARGET_KEY = "qpipe.target"  # only a quantized file has it
MAX_INLINE_WEIGHT_BYTES = 2**31 - 2**24  # bytes of weights: protobuf's limit, less space for the graph
_NODE_METADATA_IR_VERSION = 10


def get_weights_path(path: Path) -> Path:
    """Return the path of the external weights of the ONNX file `path`. Only a very large model has them."""
    return path.with_name(f"{path.name}.data")


def serialize_metadata(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Return `metadata` with strings as they are, other values as JSON, and no entry whose value is None."""
    entries = {}
    for key, value in metadata.items():
        if not isinstance(key, str) or key in (SIGNATURE_KEY, TARGET_KEY):
            raise QpipeError(f"metadata: a key must be a string other than {SIGNATURE_KEY} and {TARGET_KEY}: {key!r}.")
        if value is None:
            continue
        try:
            entries[key] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        except (TypeError, ValueError) as error:
            raise QpipeError(f"metadata: the value of '{key}' must be a string or JSON data. {error}.") from None
    return entries


def write_model(
    model: ir.Model,
    signature: ModelSignature,
    path: Path,
    metadata: Mapping[str, Any] | None = None,
    target: str | None = None,
) -> None:
    """Write an ONNX file. The same arguments give the same bytes.

    Args:
        model: The lowered graph, which is modified.
        signature: The file's signature.
        path: The file to write.
        metadata: Further metadata entries; see `serialize_metadata`.
        target: The target that the model was quantized for, or None for a float model.
    """
    _remove_tracing_details(model)
    model.producer_name = "qpipe"
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", model.opset_imports[""])])
    if any(node.metadata_props for node in model.graph):
        model.ir_version = max(model.ir_version, _NODE_METADATA_IR_VERSION)

    model.metadata_props[SIGNATURE_KEY] = signature.model_dump_json()
    if target:
        model.metadata_props[TARGET_KEY] = target
    preprocessing = signature.preprocessing.model_dump() if signature.preprocessing else None
    model.metadata_props.update(serialize_metadata({"classes": signature.classes, "preprocessing": preprocessing}))
    model.metadata_props.update(serialize_metadata(metadata or {}))

    tensors = [value.const_value for value in model.graph.initializers.values()]
    byte_count = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    external_data_name = get_weights_path(path).name if byte_count > MAX_INLINE_WEIGHT_BYTES else None
    ir.save(model, path, "protobuf", external_data_name)


def move_model(source: Path, destination: Path) -> None:
    """Move an ONNX file, with its external weights if it has any, to a path of the same name."""
    if get_weights_path(source).exists():
        get_weights_path(source).replace(get_weights_path(destination))
    source.replace(destination)


def get_size_mb(path: Path) -> float:
    """Return the megabytes of an ONNX file, with its external weights."""
    byte_count = path.stat().st_size
    weights_path = get_weights_path(path)
    # The weights file may be left from an earlier, larger model.
    if weights_path.exists() and any(tensor.external_data for tensor in load_without_weights(path).graph.initializer):
        byte_count += weights_path.stat().st_size
    return byte_count / 1e6


def load_without_weights(path: Path) -> onnx.ModelProto:
    """Return the contents of an ONNX file of any extension, without loading its external weights."""
    return onnx.load(path, "protobuf", load_external_data=False)


def read_signature(path: Path) -> ModelSignature:
    """Return the signature of a file that qpipe exported."""
    signature, _ = _read_signature_and_target(path)
    return ModelSignature.parse(signature)


def read_target(path: Path) -> str | None:
    """Return the target that a file was quantized for, or None for a float file."""
    _, target = _read_signature_and_target(path)
    return target


def _read_signature_and_target(path: Path) -> tuple[dict[str, Any], str | None]:
    metadata = {entry.key: entry.value for entry in load_without_weights(path).metadata_props}
    if SIGNATURE_KEY not in metadata:
        raise QpipeError(f"'{path}' has no '{SIGNATURE_KEY}' metadata, so qpipe did not export it.")
    document = json.loads(metadata[SIGNATURE_KEY])
    if "target" in document:  # format version 1 holds the history too
        signature, history = split_version_1_contract(document)
        return signature, history["target"]
    return document, metadata.get(TARGET_KEY)


def _remove_tracing_details(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        exporter_keys = [key for key in node.metadata_props if key.startswith("pkg.")]
        for key in exporter_keys:
            del node.metadata_props[key]
        for value in node.outputs:
            # Runtimes infer intermediate types and shapes, and one that a rewrite left stale would mislead them.
            if not value.is_graph_output():
                value.type = None
                value.shape = None
