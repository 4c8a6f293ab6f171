"""The exponential moving average (EMA) of a model's tensors."""

import torch
from torch import Tensor

from qpipe.ir.model import Model

# The average spans this fraction of all steps. A longer span removes more noise, and lags further behind the student.
_SPAN_FRACTION = 0.05
# Early in training it spans at most this fraction of the steps taken, so that the initial weights do not dominate.
_WARMUP_SPAN_FRACTION = 0.25


class ModelEma:
    """Holds in `model` a moving average of the parameters and buffers of `source`, over a run of `step_count` steps."""

    def __init__(self, source: Model, step_count: int) -> None:
        self.model = source.copy()
        self._max_span = _SPAN_FRACTION * step_count
        self._averaged_tensors: list[Tensor] = []
        self._source_tensors: list[Tensor] = []
        source_tensors = dict(source.named_tensors())
        for name, tensor in self.model.named_tensors():
            # Interpolating an infinite constant, as in an attention mask, would give NaN.
            if tensor.is_floating_point() and (tensor.is_meta or tensor.isfinite().all()):
                self._averaged_tensors.append(tensor)
                self._source_tensors.append(source_tensors[name])

    @torch.no_grad()
    def update(self, completed_step_count: int) -> None:
        """Move the average towards the source's current tensors."""
        span = max(1, min(_WARMUP_SPAN_FRACTION * completed_step_count, self._max_span))
        torch.foreach.lerp_(self._averaged_tensors, self._source_tensors, 1 / span)
