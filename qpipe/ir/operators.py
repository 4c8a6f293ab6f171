"""The operator table: which operators a graph may hold, and how to read and edit their nodes."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from qpipe._utils import torch_private
from qpipe._utils.errors import QpipeError
from qpipe._utils.torch_private import OpOverload
from qpipe.ir import quantizers

aten = torch.ops.aten

CONVOLUTIONS = {
    aten.conv1d.default,
    aten.conv1d.padding,
    aten.conv2d.default,
    aten.conv2d.padding,
    aten.conv3d.default,
    aten.conv3d.padding,
}
TRANSPOSED_CONVOLUTIONS = {aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input}
LAYERS = CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS | {aten.linear.default}
DROPOUTS = {
    aten.dropout.default,
    aten.feature_dropout.default,
    aten.alpha_dropout.default,
    aten.feature_alpha_dropout.default,
}
# These two hold names as `get_operator_name` returns them. Activations are elementwise, and read no stored tensor.
ACTIVATIONS = frozenset(
    {"celu", "elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "relu", "relu6", "selu"}
    | {"sigmoid", "silu", "softplus", "tanh"}
)
SPLITS = frozenset({"chunk", "split", "split_with_sizes"})
# The index of the argument that follows `train()` and `eval()`.
TRAINING_ARGUMENT_INDICES = {aten.batch_norm.default: 5, **dict.fromkeys(DROPOUTS, 2)}

# The Python functions that a graph uses for tuples, arithmetic on sizes and quantization, by their stored names.
_PYTHON_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "operator.getitem": operator.getitem,
    "operator.add": operator.add,
    "operator.sub": operator.sub,
    "operator.mul": operator.mul,
    "operator.floordiv": operator.floordiv,
    "operator.truediv": operator.truediv,
    "operator.mod": operator.mod,
    "operator.neg": operator.neg,
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "math.trunc": math.trunc,
    "torch.sym_float": torch.sym_float,
    "torch.sym_int": torch.sym_int,
    "torch.sym_max": torch.sym_max,
    "torch.sym_min": torch.sym_min,
    **{f"qpipe.{function.__name__}": function for function in quantizers.FUNCTIONS},
}
_PYTHON_FUNCTION_NAMES = {function: name for name, function in _PYTHON_FUNCTIONS.items()}
_ALLOWED_NAMESPACES = ("aten", "torchvision")
_INHERITED_METADATA_KEYS = ("module", "annotations")


def get_qualified_name(target: Any) -> str:
    """Return the name under which a node's `target` is stored, such as `aten.add.Tensor`."""
    return _PYTHON_FUNCTION_NAMES.get(target) or str(target)


def resolve_operator(name: str) -> Callable[..., Any]:
    """Return the operator called `name`. One that writes, prints or opens files is refused with a QpipeError."""
    if name in _PYTHON_FUNCTIONS:
        return _PYTHON_FUNCTIONS[name]
    match name.split("."):
        case [namespace, operator_name, overload] if namespace in _ALLOWED_NAMESPACES:
            if namespace == "torchvision":
                import torchvision  # noqa: F401  (registers its operators)
            overload_packet = getattr(getattr(torch.ops, namespace), operator_name, None)
            target = getattr(overload_packet, overload, None)
            if isinstance(target, OpOverload) and _is_pure(target):
                return target
    raise QpipeError(f"The operator '{name}' is not allowed in a stored model: only pure ATen operators are.")


def _is_pure(target: OpOverload) -> bool:
    schema = torch_private.get_schema(target)
    return (
        torch_private.has_dispatch_kernel(target)
        and bool(schema.returns)
        and not schema.is_mutable
        and all(argument.name != "filename" for argument in schema.arguments)
    )


def get_arguments(node: fx.Node) -> dict[str, Any]:
    """Return the arguments of an ATen node by name, defaults included."""
    assert isinstance(node.target, OpOverload)
    return {
        spec.name: node.args[index] if index < len(node.args) else node.kwargs.get(spec.name, spec.default_value)
        for index, spec in enumerate(torch_private.get_schema(node.target).arguments)
    }


def set_arguments(node: fx.Node, **changes: Any) -> None:
    """Change the arguments of an ATen node by name."""
    assert isinstance(node.target, OpOverload)
    values = get_arguments(node) | changes
    specs = torch_private.get_schema(node.target).arguments
    keyword_only_names = {spec.name for spec in specs if spec.kwarg_only}
    node.args = tuple(values[spec.name] for spec in specs if not spec.kwarg_only)
    node.kwargs = {name: values[name] for name in [*node.kwargs, *changes] if name in keyword_only_names}


def get_first_input(node: fx.Node) -> fx.Node:
    """Return the node's first argument, which must be a node."""
    source = node.args[0]
    assert isinstance(source, fx.Node)
    return source


def get_module_name(node: fx.Node) -> str:
    """Return the name that users know a node by: that of the module it came from, or else its own."""
    return node.meta.get("module") or node.name


def get_operator_name(node: fx.Node) -> str:
    """Return the operator's name without namespace or overload, such as `add`. Empty for nodes that call nothing."""
    if node.op != "call_function":
        return ""
    _, _, name_and_overload = get_qualified_name(node.target).partition(".")
    return name_and_overload.partition(".")[0]


def insert_after(anchor: fx.Node, target: Callable[..., Any], *args: Any) -> fx.Node:
    """Insert a call of `target` right after `anchor` and all of `args`, as part of the module of `anchor`."""
    last_dependency = max([anchor, *(arg for arg in args if isinstance(arg, fx.Node))])
    with anchor.graph.inserting_after(last_dependency):
        return _create_node(anchor, target, args)


def insert_before(anchor: fx.Node, target: Callable[..., Any], *args: Any) -> fx.Node:
    """Insert a call of `target` right before `anchor`, as part of the module of `anchor`."""
    with anchor.graph.inserting_before(anchor):
        return _create_node(anchor, target, args)


def _create_node(anchor: fx.Node, target: Callable[..., Any], args: tuple[Any, ...]) -> fx.Node:
    node = anchor.graph.call_function(target, args)
    node.meta = {key: anchor.meta[key] for key in _INHERITED_METADATA_KEYS if key in anchor.meta}
    return node
