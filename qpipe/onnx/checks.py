"""Proves that a file computes what its model does, and finds the first layer at which they differ."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx

from qpipe._utils.errors import QpipeError
from qpipe.hardware.runtimes import Session, run_tensors
from qpipe.ir.equivalence import FLOAT_TOLERANCE, assert_equivalent, compute_relative_error
from qpipe.ir.model import Model
from qpipe.ir.operators import get_module_name, get_operator_name
from qpipe.ir.signature import ModelSignature
from qpipe.onnx.embedding import Embedding, compute_unmatched_fraction
from qpipe.tasks.registry import get_comparable_outputs

_HALF_TOLERANCE = 0.03
# Two int8 implementations round a few values differently, and deep layers amplify that up to the rounding noise.
_INTEGER_TOLERANCE = 0.25
# Rounding can move an IoU or a score across its threshold, so a few detections may differ.
_MAX_UNMATCHED_FRACTION = 0.1
_IGNORED_UNMATCHED_COUNT = 1

Batches = Sequence[Sequence[Tensor]]


def get_tolerance(is_quantized: bool, is_half: bool) -> float:
    """Return the largest relative error that a file of this precision may have against its model."""
    if is_quantized:
        return _INTEGER_TOLERANCE
    return _HALF_TOLERANCE if is_half else FLOAT_TOLERANCE


def check_network(
    session: Session, model: Model, batches: Batches, tolerance: float, diagnose: Callable[[Sequence[Tensor]], str]
) -> float:
    """Raise QpipeError unless the file of `session` computes what `model` does, and return the largest error.

    Args:
        session: The file, without embedded steps.
        model: The reference.
        batches: The inputs to compare them on.
        tolerance: The largest relative error that passes.
        diagnose: Gets the inputs that failed, and returns a sentence that locates the difference.
    """

    def run_model(inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = model.run(inputs)
        for spec, output in zip(model.signature.outputs, outputs, strict=True):
            if output.isnan().any():
                raise QpipeError(
                    f"The model's output '{spec.name}' has NaN values, so the ONNX file cannot be checked and was not "
                    "written. Check the model's weights. From Python, pass a real batch as `inputs`."
                )
        return outputs

    return assert_equivalent(
        run_model,
        partial(_run_file, session),
        batches,
        failure="The ONNX file was not written, because it does not compute what the model does",
        tolerance=tolerance,
        measure=partial(_measure_output_error, model.signature),
        diagnose=diagnose,
    )


def check_embedding(
    session: Session, network_session: Session, embedding: Embedding, batches: Batches, tolerance: float
) -> None:
    """Raise QpipeError unless the embedded steps compute what PyTorch's do around the same network.

    Args:
        session: The file with its embedded steps.
        network_session: The same file without them.
        embedding: The steps.
        batches: Inputs of the network.
        tolerance: The largest relative error that passes, unless the outputs are detections.
    """
    signature = embedding.signature

    def run_reference(inputs: Sequence[Tensor]) -> list[Tensor]:
        network_outputs = run_tensors(network_session, embedding.preprocess_inputs(*inputs))
        return embedding.postprocess_outputs(*network_outputs)

    for batch in batches:
        if signature.suppression:
            measure = partial(_measure_detection_error, signature, len(batch[0]))
        else:
            measure = partial(_measure_output_error, signature)
        assert_equivalent(
            run_reference,
            partial(_run_file, session),
            [embedding.convert_to_file_inputs(batch)],
            failure="The ONNX file was not written, because its `preprocess` or `nms` differs from PyTorch's",
            tolerance=_MAX_UNMATCHED_FRACTION if signature.suppression else tolerance,
            measure=measure,
        )


@torch.no_grad()
def describe_first_mismatch(
    network: ir.Model,
    open_graph: Callable[[ir.Model], Session],
    model: Model,
    inputs: Sequence[Tensor],
    tolerance: float,
) -> str:
    """Return a sentence that names the first node at which `network` differs from `model`. It modifies `network`."""
    node_names = {node.name for node in model.graph.nodes if node.op == "call_function"}
    intermediate_values = [
        value for node in network.graph for value in node.outputs if value.name in node_names and _can_expose(value)
    ]
    network.graph.outputs.extend(intermediate_values)
    output_names = [node.name for node in model.outputs] + [value.name for value in intermediate_values]
    actual_values = dict(zip(output_names, run_tensors(open_graph(network), inputs), strict=True))
    errors: dict[fx.Node, float] = {}

    def record_error(node: fx.Node, value: Any) -> None:
        if node.name in actual_values and isinstance(value, Tensor):
            errors[node] = compute_relative_error([value], [actual_values[node.name]])

    model.run(inputs, record_error)
    for node, error in errors.items():
        if error > tolerance:
            is_quantizer = get_operator_name(node) in ("fake_quantize", "mark_on_grid")
            layer = node.all_input_nodes[0] if is_quantizer else node
            operator = get_operator_name(layer) or "input"
            return f"They first differ at '{get_module_name(layer)}' ({operator}), with an error of {error:.2g}."
    return "No single layer exceeds the limit: small errors accumulate."


def _run_file(session: Session, inputs: Sequence[Tensor]) -> list[Tensor]:
    try:
        return run_tensors(session, inputs)
    except QpipeError:
        raise
    except Exception as error:  # runtimes share no exception class
        raise QpipeError(f"The ONNX file was not written, because {session.runtime} cannot run it: {error}") from error


def _can_expose(value: ir.Value) -> bool:
    # Exposing the input of a QuantizeLinear node would undo the fusion that may cause the mismatch.
    is_quantized_next = any(consumer.op_type == "QuantizeLinear" for consumer in value.consumers())
    return isinstance(value.type, ir.TensorType) and not value.is_graph_output() and not is_quantized_next


def _measure_output_error(signature: ModelSignature, expected: Sequence[Tensor], actual: Sequence[Tensor]) -> float:
    if _has_nan(expected) or _has_nan(actual):
        return math.inf
    return compute_relative_error(
        get_comparable_outputs(signature, expected), get_comparable_outputs(signature, actual)
    )


def _measure_detection_error(
    signature: ModelSignature, image_count: int, expected: Sequence[Tensor], actual: Sequence[Tensor]
) -> float:
    if _has_nan(expected) or _has_nan(actual):
        return math.inf
    return compute_unmatched_fraction((signature, expected), (signature, actual), image_count, _IGNORED_UNMATCHED_COUNT)


def _has_nan(tensors: Sequence[Tensor]) -> bool:
    return any(tensor.isnan().any() for tensor in tensors)
