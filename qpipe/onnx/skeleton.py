"""Translates a model into a skeleton: an ONNX graph at its final opset, with markers instead of quantizers."""

from dataclasses import dataclass

import onnx_ir as ir
import torch

from qpipe.ir.model import Model
from qpipe.ir.signature import InputSpec, ModelSignature
from qpipe.onnx.embedding import Embedding
from qpipe.onnx.half import insert_half_casts, select_half_nodes
from qpipe.onnx.markers import Marker, insert_markers
from qpipe.onnx.opsets import convert_opset
from qpipe.onnx.settings import BIT_WIDTH_OPSET_REQUIREMENTS, ExportSettings
from qpipe.onnx.symbolic import DISTINCT_EXAMPLE_SIZE, Dimension
from qpipe.onnx.translation import translate_graph
from qpipe.targets.target import DEFAULT_TARGET, Target, get_target


@dataclass
class Skeleton:
    """An ONNX graph that `lower_skeleton` turns into a file."""

    model: ir.Model
    markers: list[Marker]
    signature: ModelSignature
    target: Target


def create_skeletons(
    source: Model, settings: ExportSettings, target: Target | None = None
) -> tuple[Skeleton, Skeleton]:
    """Return the skeleton of the network alone, and the one with the steps that `settings` embeds.

    Args:
        source: A model from `prepare_for_export`, which is not modified.
        settings: The form of the file.
        target: By default the target that `source` was quantized for, or DEFAULT_TARGET for a float model.
    """
    target = target or get_target(source.history.target or DEFAULT_TARGET)
    signature = source.signature
    embedding = Embedding(signature, settings)

    model = source.copy(share_tensors=True)
    # Selecting runs the model, which is impossible once it has markers.
    is_half_by_name = select_half_nodes(model) if settings.fp16 else {}
    markers = insert_markers(model)
    insert_half_casts(model, is_half_by_name)
    input_types = {spec.name: (_get_dimensions(spec), getattr(torch, spec.dtype)) for spec in signature.inputs}
    network = translate_graph(model, input_types, [spec.name for spec in signature.outputs])

    requirements = BIT_WIDTH_OPSET_REQUIREMENTS if any(marker.bits in (4, 16) for marker in markers) else {}
    embedded_network = network
    if embedding.has_steps:
        embedded_network = network.clone()
        embedding.add_steps(embedded_network)
        convert_opset(embedded_network, settings.opset, requirements)
    convert_opset(network, settings.opset, requirements)
    return (
        Skeleton(network, markers, signature, target),
        Skeleton(embedded_network, markers, embedding.signature, target),
    )


def _get_dimensions(spec: InputSpec) -> list[Dimension]:
    names_by_axis = dict(zip(spec.free, ("height", "width"), strict=False))
    dimensions: list[Dimension] = []
    for axis, size in enumerate(spec.shape):
        if size is None:
            dimensions.append(("batch", DISTINCT_EXAMPLE_SIZE))
        elif axis in names_by_axis:
            dimensions.append((names_by_axis[axis], size))
        else:
            dimensions.append(size)
    return dimensions
