"""Relative L2 error between the raw predictions of a quantized model and its float reference. It needs no labels."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from qpipe.ir.decoding import find_decoding_tail
from qpipe.ir.layers import is_stored_layer
from qpipe.ir.model import Model
from qpipe.ir.operators import get_operator_name


class DamageMeter:
    """Measures `damage` on the outputs of the last layers, before they are decoded.

    After decoding, the error of boxes in pixels would hide that of scores which have all become zero.

    Attributes:
        signal_power: The denominator of the squared damage.
    """

    @torch.no_grad()
    def __init__(self, reference: Model, batches: Sequence[Sequence[Tensor]]) -> None:
        tail = find_decoding_tail(reference)
        layers = [node for node in reference.graph.nodes if node not in tail and is_stored_layer(node)]
        self._layer_names = {layer.name for layer in layers if _feeds_tail(layer, tail)}
        self._batches = batches
        self._expected = self.compute_predictions(reference)
        # A detector's logits are mostly its prior, a constant that does not depend on the image.
        signals = (tensor - tensor.mean() if tensor.numel() > 1 else tensor for tensor in self._expected)
        self.signal_power = _sum_mean_squares(signals).clamp_min(1e-30)

    @torch.no_grad()
    def measure_damage(self, model: Model) -> float:
        """Return the damage of `model`, whose nodes must have the names of the reference's."""
        pairs = zip(self._expected, self.compute_predictions(model), strict=True)
        error_power = _sum_mean_squares(expected - actual for expected, actual in pairs)
        return float((error_power / self.signal_power).sqrt())

    def compute_predictions(self, model: Model) -> list[Tensor]:
        """Return the outputs of the last layers of `model`, for each batch in turn."""
        predictions: list[Tensor] = []

        def record_prediction(node: fx.Node, value: Any) -> None:
            if node.name in self._layer_names:
                predictions.append(value)

        for inputs in self._batches:
            model.run(inputs, record_prediction)
        return predictions


def _feeds_tail(layer: fx.Node, tail: set[fx.Node]) -> bool:
    return any(user in tail and get_operator_name(user) != "sym_size" for user in layer.users)


def _sum_mean_squares(tensors: Iterable[Tensor]) -> Tensor:
    """Each tensor has the same weight, however many classes it holds."""
    return torch.stack([tensor.float().square().mean() for tensor in tensors]).sum()
