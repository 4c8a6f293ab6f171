"""Names each private or experimental torch API that qpipe uses, and checks that no other module uses one.

After an upgrade of torch, a failure here says which API changed.
"""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import fx, nn
from torch.utils.flop_counter import FlopCounterMode

import qpipe
from qpipe._utils import torch_private

aten = torch.ops.aten

PACKAGE_DIRECTORY = Path(qpipe.__file__).parent

# Each function or class, with arguments in the form in which qpipe passes them: the positional count, and the keywords.
CALL_FORMS = {
    "ConstantSource": (1, []),
    "FakeTensorMode": (0, ["shape_env", "allow_non_fake_inputs"]),
    "ShapeEnv": (0, ["duck_shape"]),
    "core_aten_decompositions": (0, []),
    "create_onnx_decomposition_table": (1, []),
    "get_onnx_implemented_overloads": (1, []),
    "insert_type_promotion_nodes": (1, []),
    "make_fx": (3, ["_allow_non_fake_inputs"]),
    "remove_assertion_nodes": (1, []),
    "set_onnx_shape_and_type": (2, ["complex_to_float"]),
    "statically_known_true": (1, []),
    "translate_node_to_onnx": (3, ["graph_like", "constant_farm", "registry", "opset", "node_name_to_local_functions"]),
}


def check_operator_classes():
    assert isinstance(aten.add.Tensor, torch_private.OpOverload)
    assert isinstance(torch.ops.higher_order.cond, torch_private.HigherOrderOperator)


def check_operator_schemas():
    def get_argument_names(operator):
        return [argument.name for argument in torch_private.get_schema(operator).arguments]

    assert get_argument_names(torch_private.UNSAFE_VIEW) == ["self", "size"]
    assert {"dtype", "device"} <= set(get_argument_names(torch_private.TO_COPY))
    batch_norm_names = ["input", "weight", "bias", "running_mean", "running_var", "momentum", "eps"]
    assert get_argument_names(torch_private.FUNCTIONAL_BATCH_NORM) == batch_norm_names


def check_operator_properties():
    assert torch_private.is_mutating_operator(aten.add_.Tensor)
    assert not torch_private.is_mutating_operator(aten.add.Tensor)
    assert torch_private.has_dispatch_kernel(aten.add.Tensor)
    assert not torch_private.has_dispatch_kernel(aten.add.int)


def check_module_tables():
    module = nn.Sequential(nn.BatchNorm1d(2))
    norm = torch_private.get_child_table(module)["0"]
    assert torch_private.get_parameter_table(norm)["weight"] is norm.weight
    assert torch_private.get_buffer_table(norm)["running_mean"] is norm.running_mean
    assert torch_private.get_tensor(module, "0.running_var") is norm.running_var
    del torch_private.get_parameter_table(norm)["bias"]
    assert "0.bias" not in module.state_dict()


def check_replicas():
    module = nn.Linear(1, 1)
    assert torch_private.is_replica(module._replicate_for_data_parallel())
    assert not torch_private.is_replica(module)
    # Replication itself needs GPUs.
    assert "replica._former_parameters[key] = param_copy" in inspect.getsource(nn.parallel.replicate)


def check_dispatch_mode():
    assert not torch_private.is_in_torch_dispatch_mode()
    with FlopCounterMode(display=False):
        assert torch_private.is_in_torch_dispatch_mode()


def check_python_dispatcher():
    with torch_private.enable_python_dispatcher():
        assert torch.ones(1) + 1 == 2


def check_tree_map():
    assert torch_private.tree_map_only(int, str, {"key": [1, None]}) == {"key": ["1", None]}


def check_symbolic_sizes():
    shape_env = torch_private.ShapeEnv(duck_shape=False)
    symbol = shape_env.create_symbol(5, torch_private.ConstantSource("batch"), torch_private.DimDynamic.DYNAMIC)
    size = shape_env.create_symintnode(symbol, hint=5)
    assert torch_private.statically_known_true(size > 0)
    assert not torch_private.statically_known_true(size == 5)


def check_onnx_registry():
    inspect.signature(torch_private.ONNXRegistry.from_torchlib).bind(18)


BEHAVIOUR_CHECKS = {
    check_operator_classes: ["HigherOrderOperator", "OpOverload"],
    check_operator_schemas: ["FUNCTIONAL_BATCH_NORM", "TO_COPY", "UNSAFE_VIEW", "get_schema"],
    check_operator_properties: ["has_dispatch_kernel", "is_mutating_operator"],
    check_module_tables: ["get_buffer_table", "get_child_table", "get_parameter_table", "get_tensor"],
    check_replicas: ["is_replica"],
    check_dispatch_mode: ["is_in_torch_dispatch_mode"],
    check_python_dispatcher: ["enable_python_dispatcher"],
    check_tree_map: ["tree_map_only"],
    check_symbolic_sizes: ["DimDynamic"],
    check_onnx_registry: ["ONNXRegistry"],
}


@pytest.mark.parametrize("name", CALL_FORMS)
def test_api_accepts_the_arguments_that_qpipe_passes(name):
    positional_count, keywords = CALL_FORMS[name]
    signature = inspect.signature(getattr(torch_private, name))
    signature.bind(*[None] * positional_count, **dict.fromkeys(keywords))  # raises TypeError on a mismatch


@pytest.mark.parametrize("check", BEHAVIOUR_CHECKS, ids=lambda check: check.__name__)
def test_api_behaves_as_qpipe_expects(check):
    check()


def test_every_api_is_named_here():
    support_names = {"Any", "LAZY_APIS", "TYPE_CHECKING", "Tensor", "nn", "pkgutil", "torch"}
    api_names = {name for name in vars(torch_private) if not name.startswith("_")} - support_names
    api_names.update(torch_private.LAZY_APIS)
    assert api_names == set(CALL_FORMS).union(*BEHAVIOUR_CHECKS.values())


def is_private_name(name):
    return name == "experimental" or (name.startswith("_") and not name.endswith("__"))


def list_private_attribute_names():
    graph = fx.Graph()
    instances = [nn.Linear(1, 1), torch.zeros(1), aten.add.Tensor, graph, graph.placeholder("x")]
    return {name for instance in instances for name in dir(instance) if is_private_name(name)}


def get_dotted_name(node):
    if isinstance(node, ast.Attribute):
        return f"{get_dotted_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def find_private_uses(source):
    """Return the private torch names that `source` imports, spells in a string, or reads as attributes."""
    nodes = list(ast.walk(ast.parse(source)))
    torch_aliases = {"aten"}
    torch_paths = []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if re.match(r"torch(vision)?\b", prefix + alias.name):
                    torch_paths.append(prefix + alias.name)
                    torch_aliases.add(alias.asname or alias.name.split(".")[0])
        elif isinstance(node, ast.Constant) and re.fullmatch(r"torch\.[\w.:]+", str(node.value)):
            torch_paths.append(node.value)

    private_attributes = list_private_attribute_names()
    uses = set()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            dotted_name = get_dotted_name(node)
            owner_name = dotted_name.rpartition(".")[0]
            if dotted_name.split(".")[0] in torch_aliases:
                torch_paths.append(dotted_name)
            # An attribute of `self` may be the class's own.
            elif node.attr in private_attributes and owner_name != "self":
                uses.add(dotted_name)
    uses.update(path for path in torch_paths if any(map(is_private_name, re.split("[.:]", path))))
    return uses


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch.fx.experimental.proxy_tensor import make_fx",
        "import torch; torch._foreach_add_(a, b)",
        "from torch import nn as layers; layers.modules.batchnorm._BatchNorm",
        "aten._to_copy.default",
        "module._modules",
        "node.target._schema",
        "import_module('torch._inductor')",
    ],
)
def test_scanner_finds_a_private_use(source):
    assert find_private_uses(source)


def test_no_other_module_uses_a_private_torch_name():
    files = set(PACKAGE_DIRECTORY.rglob("*.py")) - {Path(torch_private.__file__)}
    uses = {str(file.relative_to(PACKAGE_DIRECTORY)): find_private_uses(file.read_text()) for file in files}
    assert {file: names for file, names in uses.items() if names} == {}
