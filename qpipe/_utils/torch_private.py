"""Every private or experimental torch API that qpipe uses. An upgrade starts with tests/test_torch_private.py."""

import pkgutil
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode as is_in_torch_dispatch_mode
from torch.utils._pytree import tree_map_only as tree_map_only

if TYPE_CHECKING:
    from torch._C import FunctionSchema

UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
TO_COPY = torch.ops.aten._to_copy.default
FUNCTIONAL_BATCH_NORM = torch.ops.aten._native_batch_norm_legit_no_training.default

# Importing these takes seconds, so each is resolved on first use, as an attribute of this module.
LAZY_APIS = {
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "DimDynamic": "torch.fx.experimental.symbolic_shapes:DimDynamic",
    "ONNXRegistry": "torch.onnx._internal.exporter._registration:ONNXRegistry",
    "ShapeEnv": "torch.fx.experimental.symbolic_shapes:ShapeEnv",
    "core_aten_decompositions": "torch._decomp:core_aten_decompositions",
    "create_onnx_decomposition_table": "torch.onnx._internal.exporter._decomp:create_onnx_friendly_decomposition_table",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "get_onnx_implemented_overloads": "torch.onnx._internal.exporter._decomp:get_onnx_implemented_overloads",
    "insert_type_promotion_nodes": "torch.onnx._internal.exporter._fx_passes:insert_type_promotion_nodes",
    "make_fx": "torch.fx.experimental.proxy_tensor:make_fx",
    "remove_assertion_nodes": "torch.onnx._internal.exporter._fx_passes:remove_assertion_nodes",
    "set_onnx_shape_and_type": "torch.onnx._internal.exporter._core:_set_shape_type",
    "statically_known_true": "torch.fx.experimental.symbolic_shapes:statically_known_true",
    "translate_node_to_onnx": "torch.onnx._internal.exporter._core:_handle_call_function_node_with_lowering",
}


def __getattr__(name: str) -> Any:
    if name not in LAZY_APIS:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    api = pkgutil.resolve_name(LAZY_APIS[name])
    globals()[name] = api
    return api


def get_schema(operator: OpOverload) -> FunctionSchema:
    """Return the operator's arguments, results and aliasing."""
    return operator._schema


def is_mutating_operator(target: object) -> bool:
    """Return whether a node's `target` is an ATen operator that writes to an argument."""
    return isinstance(target, OpOverload) and target._schema.is_mutable


def has_dispatch_kernel(operator: OpOverload) -> bool:
    """Return whether the operator is a tensor kernel, and not a TorchScript builtin."""
    return bool(torch._C._dispatch_has_kernel(operator.name()))


def get_parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the mutable table of the module's own parameters. Unlike attributes, its keys clash with no method."""
    return module._parameters


def is_replica(module: nn.Module) -> bool:
    """Return whether DataParallel created the module, as a copy for one device."""
    return bool(vars(module).get("_is_replica"))


def get_tensor(root: nn.Module, qualified_name: str) -> Tensor:
    """Return a parameter or buffer of `root` or of its DataParallel replica, without the cost of attribute lookups."""
    *path, name = qualified_name.split(".")
    module: Any = root
    for child_name in path:
        module = module._modules[child_name]
    if name in module._parameters:
        return module._parameters[name]
    if name in module._buffers:
        return module._buffers[name]
    return vars(module)["_former_parameters"][name]


def get_buffer_table(module: nn.Module) -> dict[str, Any]:
    """Return the mutable table of the module's own buffers."""
    return module._buffers


def get_child_table(module: nn.Module) -> dict[str, Any]:
    """Return the mutable table of the module's direct submodules."""
    return module._modules
