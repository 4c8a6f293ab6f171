"""The user's callbacks, and the training state that they receive."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from qpipe._utils.errors import QpipeError
from qpipe._utils.user_code import call_target
from qpipe.ir.model import Model

_EVENTS = ("on_start", "on_step", "on_epoch", "on_end")


@dataclass
class TrainingState:
    """The argument of every callback method.

    Attributes:
        model: The model that the optimizer updates, not a copy.
        epochs: The number of scheduled epochs.
        steps: The number of scheduled optimizer steps.
        rank: The rank of this process.
        epoch: The current epoch, counted from 1.
        step: The number of optimizer steps taken.
        loss: The loss of the last step, on the model's device.
        metrics: The metrics of the last finished epoch. What `on_epoch` adds is logged too.
        stop: Set it to end training after the current epoch.
    """

    model: Model
    epochs: int
    steps: int
    rank: int
    epoch: int = 0
    step: int = 0
    loss: Tensor | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    stop: bool = False


class CallbackList:
    """Dispatches events to `callbacks`, each of which is an object or a dict with `_target_`."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks = [_create_callback(callback) for callback in callbacks]

    def dispatch_event(self, event: str, state: TrainingState) -> None:
        """Call the method named `event` of each callback that has it."""
        for callback in self._callbacks:
            if hasattr(callback, event):
                getattr(callback, event)(state)

    def state_dict(self) -> list[Any]:
        return [callback.state_dict() if hasattr(callback, "state_dict") else None for callback in self._callbacks]

    def load_state_dict(self, states: Sequence[Any]) -> None:
        for callback, state in zip(self._callbacks, states, strict=True):
            if state is not None:
                callback.load_state_dict(state)


def _create_callback(config: Any) -> Any:
    is_target = isinstance(config, dict) and "_target_" in config
    callback = call_target("callbacks", config["_target_"], config) if is_target else config
    name = config["_target_"] if is_target else repr(config)
    if isinstance(callback, type):
        raise QpipeError(f"callbacks: {name} is a class. Pass an instance of it.")
    if not any(hasattr(callback, event) for event in _EVENTS):
        raise QpipeError(f"callbacks: '{name}' has none of the methods {', '.join(_EVENTS)}.")
    return callback
