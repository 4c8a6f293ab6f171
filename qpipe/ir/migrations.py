"""Upgrades the `graph.json` document of an earlier format version, one version at a time."""

from collections.abc import Callable
from typing import Any

from qpipe._utils.errors import QpipeError

FORMAT_VERSION = 2

Document = dict[str, Any]

_VERSION_1_HISTORY_KEYS = ("trained", "new_layers", "float_training", "masks", "sparse", "pending_pruning", "target")
_VERSION_1_TRAINING_ROLES = ("class_logits", "side_logits", "anchors", "unused")
_VERSION_1_OPERATOR_NAMES = {
    "qpipe.activation_grid": "qpipe.compute_activation_grid",
    "qpipe.on_grid": "qpipe.mark_on_grid",
    "qpipe.weight_scale": "qpipe.compute_weight_scale",
}


def migrate_document(document: Document, path: object) -> Document:
    """Return `document` in the current format. `path` names the saved model in errors."""
    while (version := document["format_version"]) != FORMAT_VERSION:
        if version not in _MIGRATIONS:
            raise QpipeError(
                f"'{path}' has format version {version}, and this qpipe reads versions up to {FORMAT_VERSION}. "
                "Upgrade qpipe."
            )
        document = _MIGRATIONS[version](document)
    return document


def split_version_1_contract(contract: Document) -> tuple[Document, Document]:
    """Split the one record of version 1, which its ONNX files hold too, into a signature and a history."""
    history = {key: value for key, value in contract.items() if key in _VERSION_1_HISTORY_KEYS}
    signature = {key: value for key, value in contract.items() if key not in history}
    signature["outputs"] = [
        {**output, "deployed": output.get("role") not in _VERSION_1_TRAINING_ROLES} for output in contract["outputs"]
    ]
    return signature, history


def _migrate_version_1(document: Document) -> Document:
    signature, history = split_version_1_contract(document["contract"])
    nodes = []
    for node in document["nodes"]:
        if node["op"] == "call_function":
            node = {**node, "target": _VERSION_1_OPERATOR_NAMES.get(node["target"], node["target"])}
        nodes.append(node)
    return {
        "format_version": 2,
        "signature": signature,
        "history": history,
        "parameters": document["parameters"],
        "nodes": nodes,
    }


_MIGRATIONS: dict[int, Callable[[Document], Document]] = {1: _migrate_version_1}
