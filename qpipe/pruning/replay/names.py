"""Relates the names in a graph to the submodules and tensors of its source module."""

from collections import defaultdict

from torch import Tensor, fx, nn

from qpipe.ir.model import Model


def get_owner_name(name: str) -> str:
    """Return the name of the module that holds the tensor or submodule `name`. The root's name is empty."""
    return name.rpartition(".")[0]


def is_within(name: str, module_name: str) -> bool:
    """Return whether `name` is `module_name` or lies below it."""
    return not module_name or name == module_name or name.startswith(f"{module_name}.")


def find_submodule(root: nn.Module, name: str) -> nn.Module | None:
    try:
        return root.get_submodule(name)
    except AttributeError:
        return None


def find_tensor(root: nn.Module, name: str) -> Tensor | None:
    """Return the parameter, buffer or plain tensor attribute called `name`."""
    owner_name, _, attribute = name.rpartition(".")
    value = getattr(find_submodule(root, owner_name), attribute, None)
    return value if isinstance(value, Tensor) else None


def group_nodes_by_module(model: Model, root: nn.Module) -> dict[nn.Module, list[fx.Node]]:
    """Return the operators that each submodule's own `forward` contributes to the graph.

    A submodule has an entry if it, or a module below it, contributes any.
    """
    module_by_name = dict(root.named_modules(remove_duplicate=False))
    nodes_by_module: dict[nn.Module, list[fx.Node]] = defaultdict(list)
    for node in model.graph.nodes:
        name = node.meta.get("module", "")
        if node.op != "call_function" or name not in module_by_name:
            continue
        nodes_by_module[module_by_name[name]].append(node)
        while name:
            name = get_owner_name(name)
            nodes_by_module.setdefault(module_by_name[name], [])
    return dict(nodes_by_module)
