"""Translates ATen graphs into ONNX with torchlib, PyTorch's own library of translations.

`torch.onnx.export` would trace the graph twice more to reach the same calls, which is nine tenths of its time.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import onnx_ir as ir
import onnxscript
import onnxscript.optimizer
import torch
from torch import Tensor, fx

from qpipe._utils import torch_private
from qpipe._utils.errors import QpipeError
from qpipe.ir.model import Model
from qpipe.ir.onnx_builder import OnnxBuilder
from qpipe.ir.operators import aten, get_module_name
from qpipe.onnx.symbolic import Dimension, SymbolicShapes

TRANSLATION_OPSET = 18  # the opset that torchlib is written for

InputTypes = Mapping[str, tuple[Sequence[Dimension], torch.dtype]]
# Gets a node and its arguments as ONNX values, and returns the output. It returns None to leave the node to torchlib.
Rule = Callable[[OnnxBuilder, fx.Node, Sequence[Any]], ir.Value | None]
RULES: dict[Any, Rule] = {}

_CONCATENATIONS = {aten.cat.default, aten.stack.default}
_EXPORTER_LOGGER_NAMES = ("torch.onnx", "onnxscript", "onnx_ir")


def translate_graph(
    source: Model | Callable[..., Sequence[Tensor]], input_types: InputTypes, output_names: Sequence[str]
) -> ir.Model:
    """Return the ONNX form of `source`. Each value keeps the name of its node.

    Args:
        source: A model on the CPU, or a function of tensors.
        input_types: The shape and the dtype of each input, by name.
        output_names: The name of each output.
    """
    with _configure_exporter(), torch.no_grad():
        symbolic_shapes = SymbolicShapes()
        examples = [symbolic_shapes.create_tensor(shape, dtype) for shape, dtype in input_types.values()]
        translator = _Translator()
        graph = translator.model.graph
        for name, example in zip(input_types, examples, strict=True):
            value = ir.Value(name=f"input:{name}")  # the final name may equal a node's
            torch_private.set_onnx_shape_and_type(value, example, complex_to_float=True)
            graph.inputs.append(value)

        if isinstance(source, Model):
            symbolic_shapes.propagate_shapes(source, examples)
            results = translator.translate_nodes(source.graph, list(graph.inputs), source.get_tensor)
        else:
            results = translator.translate_function(source, examples, list(graph.inputs), prefix="")
        for result in results:
            output = translator.builder.add_node("Identity", result)
            output.type = result.type
            output.shape = result.shape
            graph.outputs.append(output)
        onnxscript.optimizer.optimize_ir(translator.model, num_iterations=1)

    for value, name in zip([*graph.inputs, *graph.outputs], [*input_types, *output_names], strict=True):
        value.name = name
    symbolic_shapes.name_dimensions(graph)
    return translator.model


class _Translator:
    """Appends the translations of ATen nodes to one ONNX graph."""

    def __init__(self) -> None:
        graph = ir.Graph([], [], nodes=[], name="main", opset_imports={"": TRANSLATION_OPSET})
        self.model = ir.Model(graph, ir_version=10)
        self.builder = OnnxBuilder(graph, "t")
        self._constants: dict[Any, ir.Value] = {}

    def translate_nodes(
        self,
        graph: fx.Graph,
        inputs: Sequence[Any],
        get_tensor: Callable[[fx.Node], Tensor],
        is_decomposed: bool = False,
    ) -> Any:
        """Translate `graph`, and return its outputs as ONNX values. A decomposed graph has only torchlib operators."""
        input_names = [node.name for node in graph.find_nodes(op="placeholder")]
        values: dict[str, Any] = dict(zip(input_names, inputs, strict=True))
        for node in graph.nodes:
            if node.op == "get_attr":
                tensor = ir.tensor(get_tensor(node).detach().contiguous())
                values[node.name] = self.builder.add_constant(tensor.numpy(), tensor.dtype, node.name)
            elif node.op == "call_function":
                previous_node_count = len(self.model.graph)
                try:
                    self._translate_call(node, values, is_decomposed)
                except Exception as error:
                    if is_decomposed:  # the caller names the original node
                        raise
                    cause = str(error.__cause__ or error).strip().partition("\n")[0]
                    raise QpipeError(f"'{get_module_name(node)}' ({node.target}) has no ONNX form: {cause}") from error
                self._copy_annotations(node, len(self.model.graph) - previous_node_count)
        return fx.map_arg(graph.output_node().args[0], lambda node: values[node.name])

    def translate_function(
        self, function: Callable[..., Any], examples: Sequence[Any], inputs: Sequence[Any], prefix: str
    ) -> Any:
        """Trace `function` into torchlib operators with explicit type promotion, and translate those."""
        traced = _trace_function(function, examples)
        if any(torch_private.is_mutating_operator(node.target) for node in traced.graph.nodes):
            traced = _trace_function(torch.func.functionalize(traced), examples)
        traced.graph.eliminate_dead_code()
        torch_private.insert_type_promotion_nodes(traced)
        torch_private.remove_assertion_nodes(traced)
        for node in traced.graph.nodes:
            node.name = f"{prefix}/{node.name}"
        return self.translate_nodes(
            traced.graph, inputs, lambda node: getattr(traced, str(node.target)), is_decomposed=True
        )

    def _translate_call(self, node: fx.Node, values: dict[str, Any], is_decomposed: bool) -> None:
        if self._apply_rule(node, values):
            return
        if is_decomposed or (_get_torchlib_registry().is_registered(node.target) and not _promotes_types(node)):
            self._apply_torchlib(node, values)
        else:
            self._decompose_node(node, values)

    def _apply_rule(self, node: fx.Node, values: dict[str, Any]) -> bool:
        """Return whether one of RULES translated `node`."""
        if node.target not in RULES:
            return False
        arguments = fx.map_arg(node.args, lambda source: values[source.name])
        value = RULES[node.target](self.builder, node, arguments)
        if value is None:
            return False
        torch_private.set_onnx_shape_and_type(value, node.meta["val"], complex_to_float=True)
        value.name = node.name
        values[node.name] = value
        producer = value.producer()
        assert producer is not None
        producer.name = f"node_{node.name}"  # as torchlib names its nodes
        self.model.opset_imports.setdefault(producer.domain, 1)
        return True

    def _apply_torchlib(self, node: fx.Node, values: dict[str, Any]) -> None:
        torch_private.translate_node_to_onnx(
            self.model,
            node,
            values,
            graph_like=self.model.graph,
            constant_farm=self._constants,
            registry=_get_torchlib_registry(),
            opset=onnxscript.opset18,
            node_name_to_local_functions={},
        )
        for function in self.model.functions.values():
            self.model.opset_imports.setdefault(function.domain, 1)

    def _decompose_node(self, node: fx.Node, values: dict[str, Any]) -> None:
        variable_inputs = [source for source in node.all_input_nodes if not isinstance(source.meta["val"], int | float)]

        def call_operator(*traced_inputs: Any) -> Any:
            traced_values = dict(zip(variable_inputs, traced_inputs, strict=True))
            args, kwargs = fx.map_arg(
                (node.args, node.kwargs), lambda source: traced_values.get(source, source.meta["val"])
            )
            return node.target(*args, **kwargs)  # type: ignore[operator]

        examples = [source.meta["val"] for source in variable_inputs]
        inputs = [values[source.name] for source in variable_inputs]
        values[node.name] = self.translate_function(call_operator, examples, inputs, prefix=node.name)

    def _copy_annotations(self, node: fx.Node, onnx_node_count: int) -> None:
        """Give the last `onnx_node_count` nodes the annotations of `node` as their only metadata."""
        for index in range(-onnx_node_count, 0):
            metadata = self.model.graph[index].metadata_props
            metadata.clear()  # PyTorch's entries hold local paths and source lines
            metadata.update(node.meta.get("annotations", {}))


def _trace_function(function: Callable[..., Any], examples: Sequence[Any]) -> Any:
    return torch_private.make_fx(function, _get_decompositions(), "symbolic", _allow_non_fake_inputs=True)(*examples)


def _promotes_types(node: fx.Node) -> bool:
    """Return whether PyTorch promotes an operand of `node` to another dtype, which ONNX never does implicitly."""
    tags = getattr(node.target, "tags", ())
    if torch.Tag.pointwise not in tags and torch.Tag.reduction not in tags and node.target not in _CONCATENATIONS:
        return False
    dtypes = {getattr(operand.meta["val"], "dtype", None) for operand in (*node.all_input_nodes, node)}
    return len(dtypes) > 1


@cache
def _get_torchlib_registry() -> Any:
    return torch_private.ONNXRegistry.from_torchlib(TRANSLATION_OPSET)


@cache
def _get_decompositions() -> dict[Any, Callable[..., Any]]:
    implemented_overloads = set(torch_private.get_onnx_implemented_overloads(_get_torchlib_registry()))
    return torch_private.create_onnx_decomposition_table(implemented_overloads)


@contextmanager
def _configure_exporter() -> Iterator[None]:
    """Enable the arithmetic on ONNX values that torchlib uses, and silence its warnings about its own internals."""
    previous_handler = ir.set_value_magic_handler(onnxscript.opset18)
    previous_levels = {logger: logger.level for logger in map(logging.getLogger, _EXPORTER_LOGGER_NAMES)}
    for logger in previous_levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        ir.set_value_magic_handler(previous_handler)
        for logger, level in previous_levels.items():
            logger.setLevel(level)


def _translate_global_pool(builder: OnnxBuilder, node: fx.Node, arguments: Sequence[Any]) -> ir.Value | None:
    """torchlib would write ReduceMean, which has no integer kernel."""
    value, output_size = arguments
    is_global = list(output_size) == [1, 1] and node.meta["val"].dim() == 4
    return builder.add_node("GlobalAveragePool", value) if is_global else None


def _translate_batch_norm(builder: OnnxBuilder, node: fx.Node, arguments: Sequence[Any]) -> ir.Value | None:
    """This is faster than decomposing each such node."""
    operands = arguments[:5]  # the input, weight, bias, mean and variance
    is_training, _, epsilon = arguments[5:8]
    if is_training or None in operands:
        return None
    return builder.add_node("BatchNormalization", *operands, epsilon=float(epsilon))


def _translate_element_count(builder: OnnxBuilder, node: fx.Node, arguments: Sequence[Any]) -> ir.Value:
    return builder.add_node("Size", arguments[0])


RULES[aten.adaptive_avg_pool2d.default] = _translate_global_pool
RULES[aten.batch_norm.default] = _translate_batch_norm
RULES[aten.sym_numel.default] = _translate_element_count
