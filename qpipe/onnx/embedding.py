"""Embeds preprocessing before the network, and decoding and non-maximum suppression after it."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx

from qpipe._utils.errors import QpipeError
from qpipe.data.transforms import normalize_pixels
from qpipe.ir.kernels import nms  # noqa: F401  (registers the operator)
from qpipe.ir.onnx_builder import OnnxBuilder
from qpipe.ir.signature import ModelSignature, OutputSpec, Suppression
from qpipe.onnx.settings import ExportSettings
from qpipe.onnx.symbolic import DISTINCT_EXAMPLE_SIZE, Dimension
from qpipe.onnx.translation import RULES, translate_graph
from qpipe.tasks.registry import get_task, map_outputs_by_role


class Embedding:
    """The steps that the settings add around a network, as PyTorch functions and as ONNX nodes.

    Attributes:
        signature: The signature of the file, with those steps.
    """

    def __init__(self, network_signature: ModelSignature, settings: ExportSettings) -> None:
        self._network_signature = network_signature
        self._settings = settings
        self._preprocessing = network_signature.preprocessing if settings.preprocess else None
        self.signature = network_signature
        if settings.preprocess:
            self.signature = _add_pixel_input(self.signature)
        if settings.nms:
            self.signature = _add_detection_outputs(self.signature, settings.nms, settings)

    @property
    def has_steps(self) -> bool:
        return bool(self._settings.preprocess or self._settings.nms)

    def preprocess_inputs(self, *inputs: Tensor) -> list[Tensor]:
        """Return the network's inputs for the file's `inputs`."""
        if self._preprocessing is None:
            return list(inputs)
        return [normalize_pixels(inputs[0], self._preprocessing)]

    def convert_to_file_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the file's inputs that come nearest to giving the network `inputs`."""
        if self._preprocessing is None:
            return list(inputs)
        mean = torch.tensor(self._preprocessing.mean)[:, None, None]
        std = torch.tensor(self._preprocessing.std)[:, None, None]
        pixels = (255 * (inputs[0] * std + mean)).round().clamp(0, 255).byte()
        return [pixels.flip(1) if self._preprocessing.channels == "bgr" else pixels]

    def postprocess_outputs(self, *outputs: Tensor) -> list[Tensor]:
        """Return the file's outputs for the network's `outputs`."""
        if not self._settings.nms:
            return list(outputs)
        signature = self._network_signature
        outputs_by_role = map_outputs_by_role(signature, outputs)
        detections = get_task(signature).suppress_outputs(outputs_by_role, self._settings.nms, self._settings)
        exposed_outputs = [tensor for tensor, spec in zip(outputs, signature.outputs, strict=True) if spec.exposed]
        return [*detections, *exposed_outputs]

    def add_steps(self, network: ir.Model) -> None:
        """Add the steps to the ONNX `network`, in place."""
        if self._settings.preprocess:
            self._prepend_preprocessing(network.graph)
        if self._settings.nms:
            self._append_suppression(network.graph)

    def _prepend_preprocessing(self, graph: ir.Graph) -> None:
        (network_input,) = graph.inputs
        input_types = {"pixels": (_get_dimensions(network_input), torch.uint8)}
        subgraph = translate_graph(self.preprocess_inputs, input_types, ["normalized"]).graph
        (pixels,), (normalized,) = _move_subgraph(subgraph, graph, "preprocess", prepend=True)
        network_input.replace_all_uses_with(normalized)
        graph.inputs[0] = pixels
        pixels.name = network_input.name

    def _append_suppression(self, graph: ir.Graph) -> None:
        raw_outputs = list(graph.outputs)
        input_types = {
            f"raw{index}": (_get_dimensions(value), torch.float32) for index, value in enumerate(raw_outputs)
        }
        output_names = [spec.name for spec in self.signature.outputs]
        subgraph = translate_graph(self.postprocess_outputs, input_types, output_names).graph
        subgraph_inputs, subgraph_outputs = _move_subgraph(subgraph, graph, "nms", prepend=False)
        for subgraph_input, raw_output in zip(subgraph_inputs, raw_outputs, strict=True):
            subgraph_input.replace_all_uses_with(raw_output)
            raw_output.name = f"raw/{raw_output.name}"
        graph.outputs.clear()
        graph.outputs.extend(subgraph_outputs)


def compute_unmatched_fraction(
    expected: tuple[ModelSignature, Sequence[Tensor]],
    actual: tuple[ModelSignature, Sequence[Tensor]],
    image_count: int,
    ignored_count: int = 0,
) -> float:
    """Return the fraction of two files' detections that have no match in the other file.

    Args:
        expected: The signature and the outputs of one file.
        actual: The signature and the outputs of the other.
        image_count: The batch size.
        ignored_count: This many unmatched detections of each file in each image do not count.
    """
    counts = get_task(expected[0]).count_unmatched_predictions(
        map_outputs_by_role(*expected), get_task(actual[0]), map_outputs_by_role(*actual), image_count
    )
    unmatched_count = sum(max(0, unmatched - ignored_count) for unmatched, _ in counts)
    detection_count = sum(total for _, total in counts)
    return unmatched_count / max(1, detection_count)


def _add_pixel_input(signature: ModelSignature) -> ModelSignature:
    preprocessing = signature.preprocessing
    if preprocessing is None:
        raise QpipeError(
            "preprocess=true needs the model's preprocessing. Set it with qpipe.describe(model, preprocessing=...)."
        )
    shapes = [list(spec.shape) for spec in signature.inputs]
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][1] != preprocessing.channel_count:
        raise QpipeError(
            f"preprocess=true with channels={preprocessing.channels} needs one input of the shape "
            f"[batch, {preprocessing.channel_count}, height, width], and the model's inputs have the shapes {shapes}."
        )
    pixel_input = signature.inputs[0].model_copy(update={"dtype": "uint8", "low": 0, "high": 255})
    return signature.replace(inputs=[pixel_input], takes_pixels=True)


def _add_detection_outputs(signature: ModelSignature, layout: str, suppression: Suppression) -> ModelSignature:
    outputs = [OutputSpec(name=name) for name in get_task(signature).get_suppressed_output_names(layout)]
    outputs += [spec for spec in signature.outputs if spec.exposed]
    return signature.replace(
        outputs=outputs,
        results={"tuple": [[index, {"tensor": index}] for index in range(len(outputs))]},
        suppression=suppression.model_dump(include=set(Suppression.model_fields)),
    )


def _get_dimensions(value: ir.Value) -> list[Dimension]:
    dimensions: list[Dimension] = []
    for axis, size in enumerate(value.shape or ()):
        if isinstance(size, int):
            dimensions.append(size)
        else:
            dimensions.append((size.value or f"axis{axis}", DISTINCT_EXAMPLE_SIZE + 2 * axis))
    return dimensions


def _move_subgraph(
    subgraph: ir.Graph, graph: ir.Graph, prefix: str, prepend: bool
) -> tuple[list[ir.Value], list[ir.Value]]:
    """Move the nodes and initializers of `subgraph` into `graph`, and return its former inputs and outputs."""
    inputs = list(subgraph.inputs)
    outputs = list(subgraph.outputs)
    nodes = list(subgraph)
    initializers = list(subgraph.initializers.values())
    subgraph.inputs.clear()
    subgraph.outputs.clear()
    subgraph.initializers.clear()
    subgraph.remove(nodes)

    intermediate_values = [value for node in nodes for value in node.outputs if value not in outputs]
    named_objects: list[ir.Node | ir.Value] = [*nodes, *initializers, *intermediate_values]
    for named_object in named_objects:
        named_object.name = f"{prefix}/{(named_object.name or '').lstrip('/')}"
    for initializer in initializers:
        graph.register_initializer(initializer)
    if prepend:
        graph.insert_before(graph[0], nodes)
    else:
        graph.extend(nodes)
    return inputs, outputs


def _translate_suppress_scores(builder: OnnxBuilder, node: fx.Node, arguments: Sequence[Any]) -> ir.Value:
    boxes, scores, max_count, iou_threshold, score_threshold = arguments
    single_class_scores = builder.add_node("Unsqueeze", scores, builder.add_integers(1))
    selected_indices = builder.add_node(
        "NonMaxSuppression",
        boxes,
        single_class_scores,
        builder.add_integers(max_count),
        builder.add_constant([iou_threshold]),
        builder.add_constant([score_threshold]),
    )
    # Each selected row is an image, a class and a box. There is only one class.
    box_indices = builder.add_node("Gather", selected_indices, builder.add_integers(0, 2), axis=1)
    suppressed_scores = builder.add_node("Expand", builder.add_constant(-1), builder.add_node("Shape", scores))
    kept_scores = builder.add_node("GatherND", scores, box_indices)
    return builder.add_node("ScatterND", suppressed_scores, box_indices, kept_scores)


RULES[torch.ops.qpipe.suppress_scores.default] = _translate_suppress_scores
