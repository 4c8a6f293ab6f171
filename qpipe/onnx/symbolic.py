"""Propagates symbolic shapes through a model, on fake tensors."""

import re
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx

from qpipe._utils import torch_private
from qpipe.ir.model import Model

# The example value of a dynamic size. If it equalled another size, tracing would assume that the two always do.
DISTINCT_EXAMPLE_SIZE = 10_007

Dimension = int | tuple[str, int]  # a fixed size, or the name and an example value of a dynamic one

_IDENTIFIER = re.compile(r"[a-z_]\w*")


class SymbolicShapes:
    """Creates fake tensors whose named dimensions are symbols."""

    def __init__(self) -> None:
        self._shape_environment = torch_private.ShapeEnv(duck_shape=False)
        self._fake_mode = torch_private.FakeTensorMode(shape_env=self._shape_environment, allow_non_fake_inputs=True)
        self._sizes_by_name: dict[str, Any] = {}

    def create_tensor(self, shape: Sequence[Dimension], dtype: torch.dtype) -> Tensor:
        """Return a fake tensor. Dimensions of the same name share a symbol."""
        sizes = [size if isinstance(size, int) else self._get_symbolic_size(*size) for size in shape]
        with self._fake_mode:
            return torch.empty(sizes, dtype=dtype)

    def propagate_shapes(self, model: Model, inputs: Sequence[Tensor]) -> None:
        """Run `model` on the fake `inputs`, and store each node's fake value in its `meta["val"]`."""

        def record_value(node: fx.Node, value: Any) -> Any:
            if node.op == "get_attr":
                value = self._fake_mode.from_tensor(value, static_shapes=True)
            node.meta["val"] = value
            return value

        # The C++ implementations of some operators would specialize the symbolic sizes.
        with self._fake_mode, torch_private.enable_python_dispatcher():
            model.run(inputs, record_value)
        # The next trace would otherwise raise for the data-dependent symbols that this run created.
        self._shape_environment.pending_fresh_unbacked_symbols.clear()

    def name_dimensions(self, graph: ir.Graph) -> None:
        """Replace the symbols in the graph's input and output shapes by their names. Data-dependent sizes get none."""
        names_by_symbol = {str(size.node): name for name, size in self._sizes_by_name.items()}

        def rename_symbols(size: int | str | None) -> int | str | None:
            if not isinstance(size, str):
                return size
            if not all(symbol in names_by_symbol for symbol in _IDENTIFIER.findall(size)):
                return None
            return _IDENTIFIER.sub(lambda match: names_by_symbol[match[0]], size)

        for value in (*graph.inputs, *graph.outputs):
            sizes = [size if isinstance(size, int) else size.value for size in value.shape or ()]
            value.shape = ir.Shape([rename_symbols(size) for size in sizes])

    def _get_symbolic_size(self, name: str, example: int) -> Any:
        if name not in self._sizes_by_name:
            source = torch_private.ConstantSource(name)
            symbol = self._shape_environment.create_symbol(example, source, torch_private.DimDynamic.DYNAMIC)
            self._sizes_by_name[name] = self._shape_environment.create_symintnode(symbol, hint=example)
        return self._sizes_by_name[name]
