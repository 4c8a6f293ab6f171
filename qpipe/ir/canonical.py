"""Brings an exported program into the canonical form that later stages rely on.

The form: no operator writes in place, there are no subgraphs or assertions, every `view` is a `reshape`, each
tensor is read by one `get_attr` node, and `meta["module"]` names the module that a node came from.
"""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from qpipe._utils import torch_private
from qpipe._utils.errors import QpipeError
from qpipe._utils.torch_private import HigherOrderOperator, OpOverload
from qpipe.ir.annotations import ANNOTATION_PREFIX
from qpipe.ir.gradients import expand_gradients
from qpipe.ir.operators import DROPOUTS, aten, get_arguments, get_first_input, set_arguments

_IDENTITIES = {aten.contiguous.default, aten.clone.default, aten.alias.default, aten.lift_fresh_copy.default}
_RESHAPES = {aten.view.default, torch_private.UNSAFE_VIEW}
_BATCH_NORMS = {aten.batch_norm.default, torch_private.FUNCTIONAL_BATCH_NORM}
_DEFAULT_MOMENTUM = 0.1  # that of nn.BatchNorm2d


@torch.library.custom_op("qpipe::dropout_placeholder", mutates_args=())
def _mark_dropout(x: Tensor, p: float, train: bool, operator_name: str) -> Tensor:
    """The placeholder of a dropout during functionalization, which would delete the dropout itself."""
    return x.clone()


_mark_dropout.register_fake(lambda x, p, train, operator_name: torch.empty_like(x))
_DROPOUT_PLACEHOLDER = torch.ops.qpipe.dropout_placeholder.default


def canonicalize(program: ExportedProgram, prefix: str) -> tuple[fx.Graph, dict[str, Tensor]]:
    """Return the canonical graph of `program` and its tensors, with `prefix` removed from their names."""
    if not _replace_in_place_operators(program.graph):
        program = _functionalize_program(program)
    for spec in program.graph_signature.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            raise QpipeError(
                f"The model changes '{str(spec.target).removeprefix(prefix)}' on every call, even in eval mode. "
                "qpipe needs a model without state."
            )
    expand_gradients(program.graph)
    graph, tensors = _unlift_tensors(program, prefix)
    for node in list(graph.nodes):
        if node.op == "call_function":
            _canonicalize_node(node)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return graph, tensors


def _replace_in_place_operators(graph: fx.Graph) -> bool:
    """Replace in-place operators with pure ones where no other node observes the write. Return False if some remain.

    This covers `relu_` and `+=` at a fraction of the cost of functionalizing the whole program.
    """
    node_indices = {node: index for index, node in enumerate(graph.nodes)}
    is_functional = True
    for node in graph.nodes:
        if isinstance(node.target, HigherOrderOperator):
            is_functional = False
        elif node.target is aten.requires_grad_.default:
            node.replace_all_uses_with(get_first_input(node))
            graph.erase_node(node)
        elif torch_private.is_mutating_operator(node.target):
            pure_operator = _find_pure_operator(node.target)
            if pure_operator is not None and _is_unobserved_write(node, node_indices):
                node.target = pure_operator
            else:
                is_functional = False
    return is_functional


def _find_pure_operator(in_place_operator: OpOverload) -> OpOverload | None:
    name, overload = in_place_operator.__name__.split(".")
    if name == "copy_" or not name.endswith("_"):
        return None
    overload_packet = getattr(aten, name.removesuffix("_"), None)
    return getattr(overload_packet, overload, None)


def _is_unobserved_write(write: fx.Node, node_indices: Mapping[fx.Node, int]) -> bool:
    destination = get_first_input(write)
    if destination.op != "call_function" or _may_alias(destination):
        return False
    # An in-place result keeps its dtype, where a pure one would be promoted.
    dtypes = {getattr(source.meta.get("val"), "dtype", None) for source in write.all_input_nodes}
    if len(dtypes - {None}) != 1:
        return False
    other_users = [user for user in destination.users if user is not write]
    return all(node_indices[user] < node_indices[write] and not _may_alias(user) for user in other_users)


def _may_alias(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload) or node.target in DROPOUTS or node.target is aten.type_as.default:
        return True
    return any(result.alias_info for result in torch_private.get_schema(node.target).returns)


def _functionalize_program(program: ExportedProgram) -> ExportedProgram:
    for node in program.graph.nodes:
        # In eval mode dropout returns its input itself, so a later write to either must stay visible in both.
        if node.target in DROPOUTS and len(get_first_input(node).users) == 1:
            operator_name = node.target.__name__.split(".")[0]
            node.args = (*node.args, operator_name)
            node.target = _DROPOUT_PLACEHOLDER
    program.graph_module.recompile()
    return program.run_decompositions({})


def _unlift_tensors(program: ExportedProgram, prefix: str) -> tuple[fx.Graph, dict[str, Tensor]]:
    """Copy the graph, turning the placeholders of parameters, buffers and constants into `get_attr` nodes."""
    graph = fx.Graph()
    new_nodes: dict[fx.Node, fx.Node] = {}
    placeholders = program.graph.find_nodes(op="placeholder")
    input_specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
    for node, spec in input_specs.items():
        if spec.kind == InputKind.USER_INPUT:
            new_nodes[node] = graph.placeholder(node.name)

    stored_tensors: dict[str, Any] = {**program.state_dict, **program.constants}
    tensors: dict[str, Tensor] = {}
    nodes_by_tensor_id: dict[int, fx.Node] = {}  # tied weights have several names and one node
    for node, spec in input_specs.items():
        if spec.kind == InputKind.USER_INPUT:
            continue
        tensor = stored_tensors[str(spec.target)]
        if id(tensor) not in nodes_by_tensor_id:
            name = str(spec.target).removeprefix(prefix)
            tensors[name] = tensor.detach()
            if spec.kind == InputKind.PARAMETER:
                tensors[name] = nn.Parameter(tensors[name], tensor.requires_grad)
            nodes_by_tensor_id[id(tensor)] = graph.create_node("get_attr", name)
        new_nodes[node] = nodes_by_tensor_id[id(tensor)]

    for node in program.graph.nodes:
        if isinstance(node.target, HigherOrderOperator):
            raise QpipeError(f"The model uses torch.{node.target.name()}; qpipe needs a graph without control flow.")
        if node.op == "call_function":
            new_nodes[node] = graph.node_copy(node, new_nodes.__getitem__)
            new_nodes[node].meta = _extract_metadata(node, prefix)

    outputs = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)
    graph.output([new_nodes[node] for node, spec in outputs if spec.kind == OutputKind.USER_OUTPUT])
    return graph, tensors


def _extract_metadata(node: fx.Node, prefix: str) -> dict[str, Any]:
    """Return the part of an exported node's `meta` that qpipe keeps, as data that JSON can hold."""
    metadata: dict[str, Any] = {}
    module_paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path.startswith(prefix)]
    if module_paths:
        metadata["module"] = module_paths[-1].removeprefix(prefix)
    annotations = {
        key.removeprefix(ANNOTATION_PREFIX): value
        for key, value in node.meta.get("custom", {}).items()
        if key.startswith(ANNOTATION_PREFIX)
    }
    if annotations:
        metadata["annotations"] = annotations
    if node.target in _BATCH_NORMS and "val" in get_first_input(node).meta:
        metadata["input_rank"] = get_first_input(node).meta["val"].dim()  # tells BatchNorm1d from BatchNorm2d
    return metadata


def _canonicalize_node(node: fx.Node) -> None:
    if node.target in _IDENTITIES:
        node.replace_all_uses_with(get_first_input(node))
    elif node.target in _RESHAPES:
        node.target = aten.reshape.default
    elif node.target is _DROPOUT_PLACEHOLDER:
        *dropout_args, operator_name = node.args
        node.target = getattr(aten, str(operator_name)).default
        node.args = tuple(dropout_args)
    elif node.target is torch_private.FUNCTIONAL_BATCH_NORM:
        _restore_batch_norm(node)
    elif node.target is aten.to.device:
        # The interpreter only redirects a `device` that is passed by keyword.
        arguments = get_arguments(node)
        node.target = torch_private.TO_COPY
        node.args = node.args[:1]
        node.kwargs = {"device": arguments["device"], "dtype": arguments["dtype"]}
    if node.target is aten.batch_norm.default and not get_arguments(node)["momentum"]:
        # A cumulative average (momentum=None) is captured as 0, which would freeze the statistics.
        set_arguments(node, momentum=_DEFAULT_MOMENTUM)


def _restore_batch_norm(node: fx.Node) -> None:
    """Turn the inference-only operator, which returns a tuple, back into the one that has a training mode."""
    *tensors, momentum, epsilon = node.args
    node.target = aten.batch_norm.default
    node.args = (*tensors, False, momentum, epsilon, True)  # the flags are `training` and `cudnn_enabled`
    for user in list(node.users):
        if user.target is operator.getitem and user.args[1] == 0:
            user.replace_all_uses_with(node)
