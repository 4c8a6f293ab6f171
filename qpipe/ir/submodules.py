"""The module tree of a graph model. It holds tensors and modes under their source names, and computes nothing.

Every part of the `nn.Module` interface either takes effect on the graph or raises an error that names the alternative.
"""

from collections import Counter
from typing import Any, NoReturn

from torch import Tensor, fx, nn

from qpipe._utils import torch_private
from qpipe._utils.errors import QpipeError
from qpipe.ir.operators import DROPOUTS, TRAINING_ARGUMENT_INDICES, aten

RESTORE_ADVICE = "For ordinary layers, call qpipe.restore_module(model, module) with the module that was captured."

_LAYER_CLASSES: dict[Any, type[nn.Module]] = {
    aten.conv1d.default: nn.Conv1d,
    aten.conv1d.padding: nn.Conv1d,
    aten.conv2d.default: nn.Conv2d,
    aten.conv2d.padding: nn.Conv2d,
    aten.conv3d.default: nn.Conv3d,
    aten.conv3d.padding: nn.Conv3d,
    aten.conv_transpose1d.default: nn.ConvTranspose1d,
    aten.conv_transpose2d.input: nn.ConvTranspose2d,
    aten.conv_transpose3d.input: nn.ConvTranspose3d,
    aten.embedding.default: nn.Embedding,
    aten.group_norm.default: nn.GroupNorm,
    aten.layer_norm.default: nn.LayerNorm,
    aten.linear.default: nn.Linear,
    aten.dropout.default: nn.Dropout,
    aten.feature_dropout.default: nn.Dropout2d,
    aten.alpha_dropout.default: nn.AlphaDropout,
    aten.feature_alpha_dropout.default: nn.FeatureAlphaDropout,
}
_BATCH_NORM_CLASSES_BY_RANK = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_LINEAR_WEIGHT_AXES = {"out_features": 0, "in_features": 1}


class MissingAttributeError(QpipeError, AttributeError):
    """An attribute that capture does not keep. `hasattr` and `getattr` with a default treat it as any other."""


class TensorTree(nn.Module):
    """What a graph model and its submodules share: tensors may be replaced, and the structure may not."""

    qualified_name = ""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise MissingAttributeError(
                f"A captured model has no attribute '{self._qualify(name)}': of its source's layers, it keeps only "
                f"the tensors that its graph reads. {RESTORE_ADVICE}"
            ) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self.add_module(name, value)
        elif value is None and self._has_member(name):
            self._refuse(f"remove '{self._qualify(name)}'")
        elif isinstance(value, nn.Parameter):
            self.register_parameter(name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._has_member(name):
            self._refuse(f"remove '{self._qualify(name)}'")
        super().__delattr__(name)

    def __getitem__(self, key: int | str) -> Submodule:
        """Return a child of what was a Sequential, ModuleList or ModuleDict."""
        children = torch_private.get_child_table(self)
        if str(key) not in children:
            self._refuse(f"get '{self.qualified_name}[{key!r}]', since only layers with tensors or a mode are kept")
        return children[str(key)]

    def __setitem__(self, key: int | str, module: nn.Module) -> None:
        self.add_module(str(key), module)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        """Accept only a counterpart of the present child, as DataParallel's replicas are."""
        children = torch_private.get_child_table(self)
        qualified_name = self._qualify(name)
        if name not in children or not isinstance(module, Submodule) or module.qualified_name != qualified_name:
            self._refuse(f"set '{qualified_name}' to a new {type(module).__name__}")
        children[name] = module

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Replace a tensor that the graph reads. Pruning and parametrization utilities add others, and are refused."""
        parameters = torch_private.get_parameter_table(self)
        buffers = torch_private.get_buffer_table(self)
        if param is None or (name not in parameters and name not in buffers):
            self._refuse(f"add or remove the parameter '{self._qualify(name)}'")
        buffers.pop(name, None)
        parameters[name] = param

    def _has_member(self, name: str) -> bool:
        return (
            name in torch_private.get_parameter_table(self)
            or name in torch_private.get_buffer_table(self)
            or name in torch_private.get_child_table(self)
        )

    def _qualify(self, name: str) -> str:
        return f"{self.qualified_name}.{name}" if self.qualified_name else name

    def _refuse(self, action: str) -> NoReturn:
        raise QpipeError(f"A captured model runs one graph, and not its layers: cannot {action}. {RESTORE_ADVICE}")


class Submodule(TensorTree):
    """The tensors and the training mode of one module of the source."""

    layer_class: type[nn.Module] | None = None

    def __init__(self, qualified_name: str) -> None:
        super().__init__()
        vars(self)["qualified_name"] = qualified_name

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` consults this, so loops that select layers by class, such as to freeze BatchNorm, find them."""
        return self.layer_class or type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle's default refuses an object whose `__class__` is not its type.
        return Submodule, (self.qualified_name,), self.__getstate__()

    def __getattr__(self, name: str) -> Any:
        if name == "bias" and self.layer_class and not self._has_member("bias") and self._has_member("weight"):
            return None
        if name in _LINEAR_WEIGHT_AXES and self.layer_class is nn.Linear:
            return self.weight.shape[_LINEAR_WEIGHT_AXES[name]]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_bookkeeping = name == "training" or name.startswith("_") or torch_private.is_replica(self)
        if is_bookkeeping or isinstance(value, nn.Module) or self._has_member(name):
            super().__setattr__(name, value)
        else:
            self._refuse(f"set '{self._qualify(name)}'")

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        self._refuse(f"count the layers of '{self.qualified_name}'")

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        self._refuse(f"call '{self.qualified_name}' by itself")

    def _refuse_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse(f"register a hook on '{self.qualified_name}'")

    register_forward_hook = _refuse_hook
    register_forward_pre_hook = _refuse_hook
    register_backward_hook = _refuse_hook
    register_full_backward_hook = _refuse_hook
    register_full_backward_pre_hook = _refuse_hook


def get_or_create_submodule(root: TensorTree, path: list[str]) -> TensorTree:
    """Return the submodule at `path`. One that is missing is created, in the mode of its parent."""
    module = root
    for name in path:
        # Tables rather than attributes, since a user's layer may be called `graph` or `run`.
        children = torch_private.get_child_table(module)
        if name not in children:
            children[name] = Submodule(module._qualify(name))
            children[name].training = module.training
        module = children[name]
    return module


def find_nearest_submodule(root: TensorTree, qualified_name: str) -> TensorTree:
    """Return the submodule called `qualified_name`, or else its nearest ancestor that exists."""
    module = root
    for name in qualified_name.split("."):
        children = torch_private.get_child_table(module)
        if name not in children:
            break
        module = children[name]
    return module


def register_layers(root: TensorTree, graph: fx.Graph) -> None:
    """Give each node that has a training mode a submodule, and each submodule of a standard layer its class."""
    nodes = [node for node in graph.nodes if node.meta.get("module")]
    non_dropout_counts = Counter(node.meta["module"] for node in nodes if node.target not in DROPOUTS)
    for node in nodes:
        layer_class = _get_layer_class(node)
        if layer_class is None:
            continue
        name = node.meta["module"]
        if node.target in TRAINING_ARGUMENT_INDICES:
            get_or_create_submodule(root, name.split("."))
        module = find_nearest_submodule(root, name)
        # A block that calls a function such as `functional.dropout` is not that function's layer.
        if node.target in DROPOUTS:
            is_layer = not non_dropout_counts[name] and not torch_private.get_child_table(module)
        else:
            is_layer = module._has_member("weight") or module._has_member("running_mean")
        if is_layer and module.qualified_name == name:
            vars(module)["layer_class"] = layer_class


def _get_layer_class(node: fx.Node) -> type[nn.Module] | None:
    if node.target is aten.batch_norm.default:
        # Format version 1 did not record the rank.
        return _BATCH_NORM_CLASSES_BY_RANK.get(node.meta.get("input_rank", 4), nn.BatchNorm2d)
    return _LAYER_CLASSES.get(node.target)
