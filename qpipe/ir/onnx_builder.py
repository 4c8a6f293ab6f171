"""Adds nodes and constants to an ONNX graph. Export and the targets' rewrites share it."""

from typing import Any

import numpy as np
import onnx_ir as ir


class OnnxBuilder:
    """Edits one graph, and names what it adds with a prefix and a counter.

    Attributes:
        graph: The graph to edit.
        anchor: New nodes are inserted before this node and copy its annotations. If it is None, they are appended.
    """

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self.graph = graph
        self.anchor: ir.Node | None = None
        self._prefix = prefix
        self._name_count = 0

    def add_node(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Add a node of the standard operator `operator`, and return its output."""
        node = ir.node(operator, inputs, attributes, name=self._create_name())
        node.outputs[0].name = node.name
        if self.anchor:
            # Profiles attribute a kernel to a layer by the start of its name.
            node.name = f"{self.anchor.name}/{node.name}"
            node.metadata_props.update(self.anchor.metadata_props)
            self.graph.insert_before(self.anchor, node)
        else:
            self.graph.append(node)
        return node.outputs[0]

    def add_constant(self, values: Any, dtype: ir.DataType = ir.DataType.FLOAT, name: str | None = None) -> ir.Value:
        """Add an initializer that holds `values` as `dtype`, and return it."""
        name = name or self._create_name()
        tensor = ir.tensor(np.asarray(values).astype(dtype.numpy(), order="C", copy=False), name=name)
        value = ir.Value(name=name, const_value=tensor, type=ir.TensorType(dtype), shape=ir.Shape(np.shape(values)))
        self.graph.register_initializer(value)
        return value

    def add_integers(self, *values: int) -> ir.Value:
        """Add a one-dimensional int64 initializer, such as a shape or a list of axes, and return it."""
        return self.add_constant(values, ir.DataType.INT64)

    def replace_anchor(self, value: ir.Value) -> None:
        """Remove the anchor, and give `value` to the consumers of its first output. A new value takes that name."""
        assert self.anchor is not None
        old_value = self.anchor.outputs[0]
        if old_value.is_graph_output():
            value = self.add_node("Identity", value)
        if value not in self.anchor.inputs and not value.is_initializer():
            value.name = old_value.name
            value.type = old_value.type
            value.shape = old_value.shape
        old_value.replace_all_uses_with(value, replace_graph_outputs=True)
        self.graph.remove(self.anchor, safe=True)

    def _create_name(self) -> str:
        self._name_count += 1
        return f"{self._prefix}{self._name_count}"


def get_input(node: ir.Node, index: int) -> ir.Value | None:
    """Return the node's input at `index`, or None if that optional input is absent."""
    return node.inputs[index] if index < len(node.inputs) else None


def get_constant_input(node: ir.Node, index: int) -> Any:
    """Return the array that `node` reads at `index`, or None if that input is absent or computed."""
    value = get_input(node, index)
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()


def get_dequantizer(node: ir.Node, index: int) -> ir.Node | None:
    """Return the DequantizeLinear node that produces the input of `node` at `index`, if there is one."""
    value = get_input(node, index)
    producer = value.producer() if value else None
    return producer if producer and producer.op_type == "DequantizeLinear" else None
