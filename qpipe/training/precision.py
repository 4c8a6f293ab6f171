"""Mixed precision: the body of a model computes in bfloat16, and its decoding tail in float32."""

from collections.abc import Sequence, Set
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx

from qpipe.ir.decoding import find_decoding_tail
from qpipe.ir.model import Model

_MIN_BF16_COMPUTE_CAPABILITY = 8  # Ampere


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 natively. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= _MIN_BF16_COMPUTE_CAPABILITY
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class MixedPrecisionRunner:
    """Runs `model` under autocast, except its decoding tail: 8 bits of mantissa would move a box by whole pixels."""

    def __init__(self, model: Model, use_bf16: bool) -> None:
        self.model = model
        self._use_bf16 = use_bf16
        self._tail_nodes = find_decoding_tail(model)

    def run_model(self, inputs: Sequence[Tensor], feature_layers: Set[str]) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Return the flat outputs, and the input of each node that `feature_layers` names."""
        device_type = self.model.device.type
        features: dict[str, Tensor] = {}

        def visit_node(node: fx.Node, value: Any) -> Tensor | None:
            if feature_layers:
                for user in node.users:
                    if user.name in feature_layers and user.args[0] is node:
                        features[user.name] = value
            if not self._use_bf16:
                return None
            torch.set_autocast_enabled(device_type, node.next not in self._tail_nodes)  # for the node that runs next
            is_bf16 = isinstance(value, Tensor) and value.dtype == torch.bfloat16
            return value.float() if is_bf16 and not self._tail_nodes.isdisjoint(node.users) else None

        with torch.autocast(device_type, torch.bfloat16) if self._use_bf16 else nullcontext():
            return self.model.run(inputs, visit_node), features
