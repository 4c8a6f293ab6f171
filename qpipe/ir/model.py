"""The one representation of a model: an ATen graph, its tensors and its signature."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from qpipe._utils import timing_lock, torch_private
from qpipe._utils.errors import QpipeError
from qpipe.ir import structure
from qpipe.ir.history import ModelHistory
from qpipe.ir.kernels.convolution import convolve_for_training
from qpipe.ir.operators import (
    TRAINING_ARGUMENT_INDICES,
    aten,
    get_arguments,
    get_first_input,
    get_module_name,
    set_arguments,
)
from qpipe.ir.serialization import decode_graph, encode_graph
from qpipe.ir.signature import ModelSignature
from qpipe.ir.submodules import (
    RESTORE_ADVICE,
    TensorTree,
    find_nearest_submodule,
    get_or_create_submodule,
    register_layers,
)

Visitor = Callable[[fx.Node, Any], Any]

# Resolved once, since the interpreter compares every node with them. Hashing an operator is a Python call; `id` is not.
_CONV2D = aten.conv2d.default
_TRAINING_ARGUMENT_BY_ID = {id(target): index for target, index in TRAINING_ARGUMENT_INDICES.items()}


class Model(TensorTree):
    """A captured model. It is called like its source, and its tensors keep their names.

    The graph is interpreted rather than turned into Python. So a stored graph can never run code, an edit needs no
    recompiling, and `train()` and `eval()`, of the model or of a submodule, take effect as each operator is called.
    Submodules hold tensors and modes only: see ir/submodules.py.

    Attributes:
        graph: The operators, in the form that ir/canonical.py describes.
        signature: The inputs and outputs, and what they mean.
        history: What qpipe has done to the model.
        report: The findings of the function that returned this model. `save` does not store them.
        frozen_batch_norm: Whether BatchNorm uses its running statistics in training mode too.
    """

    def __init__(
        self,
        graph: fx.Graph,
        tensors: Mapping[str, Tensor],
        signature: ModelSignature,
        history: ModelHistory | None = None,
    ) -> None:
        super().__init__()
        self.graph = graph
        self.signature = signature
        self.history = history or ModelHistory()
        self.report: dict[str, Any] = {}
        self.frozen_batch_norm = False
        self.training = False  # submodules inherit the mode as they are created
        for name, tensor in tensors.items():
            self.set_tensor(name, tensor)
        register_layers(self, graph)

    # Execution.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = structure.flatten_call(self.signature, args, kwargs)
        return structure.unflatten_structure(self.signature.results, self.run(inputs))

    def run(self, inputs: Sequence[Tensor], visit: Visitor | None = None) -> list[Tensor]:
        """Compute the flat outputs.

        Args:
            inputs: One tensor for each of `signature.inputs`.
            visit: Called with each node and its value. A result other than None replaces the value.
        """
        timing_lock.yield_to_timing()
        try:
            return self._interpret_graph(inputs, visit)
        except RuntimeError as error:
            # PyTorch has no exception class for operands of different dtypes.
            if "type" in str(error):
                self._check_parameter_dtypes(error)
            raise

    def is_node_training(self, node: fx.Node) -> bool:
        """Return whether a BatchNorm or dropout node runs in training mode, which is that of its own submodule."""
        if self.frozen_batch_norm and node.target is aten.batch_norm.default:
            return False
        return find_nearest_submodule(self, node.meta.get("module", "")).training

    def _interpret_graph(self, inputs: Sequence[Tensor], visit: Visitor | None) -> list[Tensor]:
        device = next((tensor.device for tensor in inputs), None)
        remaining_inputs = iter(inputs)
        values: dict[fx.Node, Any] = {}
        pending_user_counts: dict[fx.Node, int] = {}
        for node in self.graph.nodes:
            if node.op == "get_attr":
                value = self.get_tensor(node)
            elif node.op == "placeholder":
                value = next(remaining_inputs)
            elif node.op == "output":
                return [values[output] for output in node.args[0]]
            else:
                value = self._call_operator(node, values, device)
            if visit is not None:
                replacement = visit(node, value)
                if replacement is not None:
                    value = replacement
            values[node] = value
            pending_user_counts[node] = len(node.users)
            # Release each value after its last use, so that memory follows the graph's width and not its depth.
            for source in node.all_input_nodes:
                pending_user_counts[source] -= 1
                if not pending_user_counts[source]:
                    del values[source]
        raise QpipeError("The graph has no output.")

    def _call_operator(self, node: fx.Node, values: dict[fx.Node, Any], device: torch.device | None) -> Any:
        target: Any = node.target
        args: Any = fx.map_arg(node.args, values.__getitem__)
        kwargs: Any = node.kwargs and fx.map_arg(node.kwargs, values.__getitem__)
        if "device" in kwargs:
            kwargs = {**kwargs, "device": device}
        if target is _CONV2D:
            if self.training and args[0].is_cpu and args[0].dim() == 4:
                target = convolve_for_training
        elif id(target) in _TRAINING_ARGUMENT_BY_ID and self.is_node_training(node):
            index = _TRAINING_ARGUMENT_BY_ID[id(target)]
            args = (*args[:index], True, *args[index + 1 :])
        return target(*args, **kwargs)

    def _check_parameter_dtypes(self, cause: RuntimeError) -> None:
        """Raise QpipeError if a cast such as `half()` explains `cause`."""
        input_dtypes = {getattr(torch, spec.dtype) for spec in self.signature.inputs}
        captured_dtypes = {dtype for dtype in input_dtypes if dtype.is_floating_point} or {torch.float32}
        for parameter in self.parameters():
            if parameter.is_floating_point() and parameter.dtype not in captured_dtypes:
                raise QpipeError(
                    f"The model was captured for {captured_dtypes.pop()}, and its parameters are now "
                    f"{parameter.dtype}: {cause}. Cast it back, and use torch.autocast for a lower precision. "
                    f"{RESTORE_ADVICE}"
                ) from cause

    # Inputs and outputs.

    def flatten_batch(self, batch: Any) -> list[Tensor]:
        """Return the flat inputs in a loader's `batch`, on the model's device."""
        return [tensor.to(self.device) for tensor in structure.flatten_batch(self.signature, batch)]

    def create_sample_inputs(self, batch_size: int = 2) -> list[Tensor]:
        """Return seeded random inputs with a batch size of `batch_size`, on the model's device."""
        return [tensor.to(self.device) for tensor in structure.create_sample_inputs(self.signature, batch_size)]

    @property
    def device(self) -> torch.device:
        return next((tensor.device for _, tensor in self.named_tensors()), torch.device("cpu"))

    @property
    def outputs(self) -> list[fx.Node]:
        """The node behind each of `signature.outputs`."""
        return list(self.graph.output_node().args[0])  # type: ignore[arg-type]

    # Tensors.

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield every parameter, then every buffer, with its qualified name."""
        yield from self.named_parameters()
        yield from self.named_buffers()

    def get_tensor(self, node: fx.Node) -> Tensor:
        """Return the parameter or buffer that a `get_attr` node reads."""
        return torch_private.get_tensor(self, str(node.target))

    def set_tensor(self, name: str, tensor: Tensor) -> None:
        """Store `tensor` under the qualified `name`: as a parameter if it is one, and otherwise as a buffer."""
        owner, attribute = self._locate_tensor(name)
        parameters = torch_private.get_parameter_table(owner)
        buffers = torch_private.get_buffer_table(owner)
        if isinstance(tensor, nn.Parameter):
            buffers.pop(attribute, None)
            parameters[attribute] = tensor
        else:
            parameters.pop(attribute, None)
            buffers[attribute] = tensor

    def add_tensor(self, name: str, tensor: Tensor) -> fx.Node:
        """Store `tensor` under `name`, made unique, and return a node that reads it."""
        owner, attribute = self._locate_tensor(name)
        while owner._has_member(attribute):
            name += "_"
            attribute += "_"
        self.set_tensor(name, tensor)
        last_placeholder = self.graph.find_nodes(op="placeholder")[-1]
        with self.graph.inserting_after(last_placeholder):
            return self.graph.create_node("get_attr", name)

    def get_operand(self, node: fx.Node, argument: str) -> Tensor:
        """Return the stored tensor that `node` reads as `argument`."""
        return self.get_tensor(get_arguments(node)[argument])

    def set_operand(self, node: fx.Node, argument: str, value: Tensor) -> None:
        """Give `node` a new parameter as its `argument`. Other nodes that shared the old one keep it."""
        source = get_arguments(node)[argument]
        is_stored = source is not None and source.op == "get_attr"
        requires_grad = self.get_tensor(source).requires_grad if is_stored else True
        parameter = nn.Parameter(value.detach(), requires_grad)
        if is_stored and len(source.users) == 1:
            self.set_tensor(source.target, parameter)
        else:
            new_source = self.add_tensor(f"{get_module_name(node)}.{argument}", parameter)
            set_arguments(node, **{argument: new_source})

    def _locate_tensor(self, name: str) -> tuple[TensorTree, str]:
        *path, attribute = name.split(".")
        return get_or_create_submodule(self, path), attribute

    # Graph edits.

    def bypass_node(self, node: fx.Node) -> None:
        """Remove `node`, so that its users read its first input."""
        node.replace_all_uses_with(get_first_input(node))
        self.graph.erase_node(node)

    def remove_dead_code(self) -> None:
        """Remove the nodes and tensors that no output depends on."""
        self.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        used_names = {node.target for node in self.graph.find_nodes(op="get_attr")}
        unused_names = [name for name, _ in self.named_tensors() if name not in used_names]
        for name in unused_names:
            owner, attribute = self._locate_tensor(name)
            torch_private.get_parameter_table(owner).pop(attribute, None)
            torch_private.get_buffer_table(owner).pop(attribute, None)

    # Copies.

    def copy(self, share_tensors: bool = False) -> Model:
        """Return a copy in eval mode whose nodes have the same names. With `share_tensors`, only the graph is new."""
        tensors = dict(self.named_tensors())
        if not share_tensors:
            tensors = copy.deepcopy(tensors)
        return Model(_copy_graph(self.graph), tensors, self.signature, self.history)

    def copy_for_deployment(self) -> Model:
        """Return a copy without the outputs that only feed the loss. It returns a flat tuple."""
        model = self.copy()
        specs = [spec for spec in self.signature.outputs if spec.deployed]
        nodes = [node for spec, node in zip(self.signature.outputs, model.outputs, strict=True) if spec.deployed]
        model.graph.output_node().args = (nodes,)
        returned_items = [[index, {"tensor": index}] for index, spec in enumerate(specs) if not spec.exposed]
        model.signature = self.signature.replace(outputs=specs, results={"tuple": returned_items})
        model.remove_dead_code()
        return model

    # The rest of the nn.Module interface.

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Like `nn.Module.load_state_dict`, and it accepts the source's BatchNorm counters, which no graph reads."""
        own_names = {name for name, _ in self.named_buffers()}
        used_state = {
            name: value
            for name, value in state_dict.items()
            if name in own_names or not name.endswith("num_batches_tracked")
        }
        return super().load_state_dict(used_state, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        model = Model.__new__(Model)
        memo[id(self)] = model
        memo[id(self.graph)] = _copy_graph(self.graph)
        vars(model).update(copy.deepcopy(super().__getstate__(), memo))
        return model

    def __getstate__(self) -> dict[str, Any]:
        # An fx.Graph does not pickle: its operators cannot, and its linked list exceeds the recursion limit.
        state = super().__getstate__()
        state["graph"] = encode_graph(self.graph)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        tensor_names = {record["target"] for record in state["graph"] if record["op"] == "get_attr"}
        self.graph = decode_graph(state["graph"], tensor_names)


def _copy_graph(graph: fx.Graph) -> fx.Graph:
    new_graph = fx.Graph()
    new_nodes: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        new_nodes[node] = new_graph.node_copy(node, new_nodes.__getitem__)
    return new_graph


def unwrap_parallel_module(module: Any) -> Any:
    """Return the module inside a DataParallel or DistributedDataParallel, and anything else as it is."""
    return module.module if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) else module


def require_model(model: object, function_name: str) -> Model:
    """Return `model` as a captured model, or raise a QpipeError that names the public function `function_name`."""
    model = unwrap_parallel_module(model)
    if not isinstance(model, Model):
        raise QpipeError(
            f"qpipe.{function_name} takes a captured model, not {type(model).__name__}: "
            "call qpipe.capture(module, example_inputs) first."
        )
    return model


def require_float(model: object, function_name: str) -> Model:
    """Like `require_model`, and the model must be neither quantized nor waiting for a pruning schedule."""
    model = require_model(model, function_name)
    if model.history.target:
        raise QpipeError(f"qpipe.{function_name} takes a float model, and this one is quantized. Quantize last.")
    if model.history.pending_pruning:
        raise QpipeError("The model's pruning schedule has not run: it needs the `train` stage, or schedule=one_shot.")
    return model
