"""Converts a graph from the opset that PyTorch writes to any other from 13 up.

ONNX's own converter has no adapter to an older version for most of these operators.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import onnx
import onnx_ir as ir
from onnxscript import version_converter

from qpipe._utils.errors import QpipeError
from qpipe.ir.onnx_builder import OnnxBuilder, get_constant_input, get_input
from qpipe.onnx.settings import MIN_OPSET
from qpipe.onnx.translation import TRANSLATION_OPSET

OpsetRequirements = Mapping[str, int]  # a description of each feature -> the lowest opset that has it
_Conversion = Callable[[OnnxBuilder, ir.Node], None]

_SLICE_END = 2**31


def convert_opset(model: ir.Model, opset: int | None, requirements: OpsetRequirements) -> None:
    """Convert `model` in place, or raise QpipeError if `opset` is too low for it.

    Args:
        model: A graph at TRANSLATION_OPSET.
        opset: None chooses the lowest opset that decomposes no operator, so that runtimes can use their kernels.
        requirements: The requirements of the nodes that lowering will add.
    """
    builder = OnnxBuilder(model.graph, "v")
    requirements = dict(requirements)
    if opset is None or opset < TRANSLATION_OPSET:
        _convert_to_older_forms(builder, opset)
        for node in _get_standard_nodes(model.graph):
            requirements[f"its {node.op_type} operator"] = _find_min_opset(node)
    require_opset(opset, requirements)
    opset = opset or max([MIN_OPSET, *requirements.values()])

    if opset >= TRANSLATION_OPSET:
        for node in _get_standard_nodes(model.graph):
            builder.anchor = node
            _move_axes_to_input(builder, node)
        version_converter.convert_version(model, opset, fallback=False)
    else:
        for node in _get_standard_nodes(model.graph):
            # `_is_valid_at_opset` has checked that these attributes hold their defaults.
            for name in set(node.attributes) - set(onnx.defs.get_schema(node.op_type, opset).attributes):
                del node.attributes[name]
        model.opset_imports[""] = opset
    if model.opset_imports[""] != opset:
        raise QpipeError(f"This model cannot be converted to opset={opset}. Leave `opset` unset.")
    for node in model.graph.all_nodes():
        node.version = None


def require_opset(opset: int | None, requirements: OpsetRequirements) -> None:
    """Raise QpipeError if `opset` is set and is lower than one of `requirements`."""
    if not opset or not requirements:
        return
    feature, min_opset = max(requirements.items(), key=lambda item: item[1])
    if min_opset > opset:
        raise QpipeError(f"opset={opset} is too low for this model: {feature} needs {min_opset} or higher.")


def _convert_to_older_forms(builder: OnnxBuilder, opset: int | None) -> None:
    for node in _get_standard_nodes(builder.graph):
        if node.op_type in _OLDER_FORMS:
            builder.anchor = node
            _OLDER_FORMS[node.op_type](builder, node)
    for node in _get_standard_nodes(builder.graph):
        if opset and node.op_type in _DECOMPOSITIONS and _find_min_opset(node) > opset:
            builder.anchor = node
            _DECOMPOSITIONS[node.op_type](builder, node)


def _get_standard_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if not node.domain]


def _find_min_opset(node: ir.Node) -> int:
    valid_opsets = (opset for opset in range(MIN_OPSET, TRANSLATION_OPSET) if _is_valid_at_opset(node, opset))
    return next(valid_opsets, TRANSLATION_OPSET)


def _is_valid_at_opset(node: ir.Node, opset: int) -> bool:
    if not onnx.defs.has(node.op_type, opset):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    if len(node.inputs) > schema.max_input:
        return False
    newer_attribute_names = set(node.attributes) - set(schema.attributes)
    if not all(_has_default_value(node, name) for name in newer_attribute_names):
        return False
    # A schema does not list the values of an attribute, and these two are new in opset 18.
    if node.op_type.startswith("Scatter") and node.attributes.get_string("reduction", "") in ("min", "max"):
        return False
    for value, parameter in zip(node.inputs, schema.inputs, strict=False):
        if value and value.dtype and f"tensor({value.dtype.name.lower()})" not in parameter.types:
            return False
    return True


def _has_default_value(node: ir.Node, attribute_name: str) -> bool:
    default = onnx.defs.get_schema(node.op_type, TRANSLATION_OPSET).attributes[attribute_name].default_value
    value = node.attributes[attribute_name].value
    return bool(default.name) and onnx.helper.get_attribute_value(default) in (value, str(value).encode())


def _rebuild_node(builder: OnnxBuilder, node: ir.Node, *inputs: ir.Value | None, **new_attributes: Any) -> None:
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    attributes.update(new_attributes)
    builder.replace_anchor(builder.add_node(node.op_type, *inputs, **attributes))


def _move_axes_to_attribute(builder: OnnxBuilder, node: ir.Node) -> None:
    axes = get_constant_input(node, 1)
    if axes is not None and axes.size:
        _rebuild_node(builder, node, node.inputs[0], axes=axes.flatten().tolist())


def _move_axes_to_input(builder: OnnxBuilder, node: ir.Node) -> None:
    if node.op_type.startswith("Reduce") and "axes" in node.attributes:
        axes = node.attributes.pop("axes").as_ints()
        _rebuild_node(builder, node, node.inputs[0], builder.add_integers(*axes))


def _list_split_sizes(builder: OnnxBuilder, node: ir.Node) -> None:
    shape = node.inputs[0].shape if node.inputs[0] else None
    if "num_outputs" not in node.attributes or not shape:
        return
    axis_size = shape[node.attributes.get_int("axis", 0)]
    if not isinstance(axis_size, int):
        return
    chunk_size = math.ceil(axis_size / node.attributes.pop("num_outputs").as_int())
    split_sizes = [min(chunk_size, axis_size - start) for start in range(0, axis_size, chunk_size)]
    node.resize_inputs(2)
    node.replace_input_with(1, builder.add_integers(*split_sizes))


def _remove_allowzero(builder: OnnxBuilder, node: ir.Node) -> None:
    """Reshape's `allowzero` only matters for a size of zero."""
    shape = node.outputs[0].shape
    if shape is not None and 0 not in list(shape):
        node.attributes.pop("allowzero", None)


def _slice_full_shape(builder: OnnxBuilder, node: ir.Node) -> None:
    start = node.attributes.get_int("start", 0)
    end = node.attributes.get_int("end", _SLICE_END)
    if start != 0 or end != _SLICE_END:
        full_shape = builder.add_node("Shape", node.inputs[0])
        sliced_shape = builder.add_node("Slice", full_shape, builder.add_integers(start), builder.add_integers(end))
        builder.replace_anchor(sliced_shape)


def _replace_cast_like(builder: OnnxBuilder, node: ir.Node) -> None:
    value, example = node.inputs
    if example and example.dtype:
        builder.replace_anchor(builder.add_node("Cast", value, to=example.dtype))


def _decompose_hard_swish(builder: OnnxBuilder, node: ir.Node) -> None:
    gate = builder.add_node("HardSigmoid", node.inputs[0], alpha=1 / 6, beta=0.5)
    builder.replace_anchor(builder.add_node("Mul", node.inputs[0], gate))


def _decompose_mish(builder: OnnxBuilder, node: ir.Node) -> None:
    gate = builder.add_node("Tanh", builder.add_node("Softplus", node.inputs[0]))
    builder.replace_anchor(builder.add_node("Mul", node.inputs[0], gate))


def _decompose_layer_norm(builder: OnnxBuilder, node: ir.Node) -> None:
    value, scale = node.inputs[:2]
    bias = get_input(node, 2)
    are_statistics_used = any(output.uses() for output in node.outputs[1:])
    if value is None or value.shape is None or value.dtype is None or are_statistics_used:
        return
    dtype = value.dtype
    rank = len(value.shape)
    first_axis = node.attributes.get_int("axis", -1) % rank
    axes = list(range(first_axis - rank, 0))

    # The statistics are computed in float32, as the operator specifies.
    if dtype != ir.DataType.FLOAT:
        value = builder.add_node("Cast", value, to=ir.DataType.FLOAT)
    centred = builder.add_node("Sub", value, builder.add_node("ReduceMean", value, axes=axes))
    squared = builder.add_node("Pow", centred, builder.add_constant(2))
    variance = builder.add_node("ReduceMean", squared, axes=axes)
    epsilon = builder.add_constant(node.attributes.get_float("epsilon", 1e-5))
    standard_deviation = builder.add_node("Sqrt", builder.add_node("Add", variance, epsilon))
    normalized = builder.add_node("Div", centred, standard_deviation)
    if dtype != ir.DataType.FLOAT:
        normalized = builder.add_node("Cast", normalized, to=dtype)
    scaled = builder.add_node("Mul", normalized, scale)
    builder.replace_anchor(builder.add_node("Add", scaled, bias) if bias else scaled)


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# Each gives a node the form that older opsets have for the same operation.
_OLDER_FORMS: dict[str, _Conversion] = {
    **{f"Reduce{name}": _move_axes_to_attribute for name in _REDUCTIONS},
    "CastLike": _replace_cast_like,
    "Reshape": _remove_allowzero,
    "Shape": _slice_full_shape,
    "Split": _list_split_sizes,
}
# Each replaces a newer operator with several older ones.
_DECOMPOSITIONS: dict[str, _Conversion] = {
    "HardSwish": _decompose_hard_swish,
    "LayerNormalization": _decompose_layer_norm,
    "Mish": _decompose_mish,
}
