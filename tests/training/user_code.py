"""A model, losses and callbacks as a user would write them."""

import hashlib
import os
import signal
from pathlib import Path

from torch import nn

from tests.helpers import create_classifier, create_images


def create_classifier_with_dropout():
    module = create_classifier()
    module.head = nn.Sequential(nn.Dropout(0.2), module.head)
    return module


def create_batches():
    return [create_images() for _ in range(10)]


def compute_fixed_class_loss(logits, labels, class_index):
    return -logits.log_softmax(1)[:, class_index].mean()


def compute_infinite_loss(logits, labels):
    return (logits - logits).log().mean()


def compute_loss_with_infinite_gradient(logits, labels):
    return (logits - logits).sqrt().mean()


def compute_zero_loss(logits, labels):
    return 0 * logits.sum()


class StepCounter:
    """Counts steps. It stops the run after `stop_epoch`, and kills `kill_rank` once, at `kill_step`."""

    def __init__(self, stop_epoch=0, kill_step=0, kill_rank=0):
        self.step_count = 0
        self.stop_epoch = stop_epoch
        self.kill_step = kill_step
        self.kill_rank = kill_rank

    def on_step(self, state):
        self.step_count += 1
        if state.step == self.kill_step and state.rank == self.kill_rank and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_epoch(self, state):
        state.metrics["steps"] = self.step_count
        state.stop |= state.epoch == self.stop_epoch

    def state_dict(self):
        return {"step_count": self.step_count}

    def load_state_dict(self, state):
        self.step_count = state["step_count"]


class FingerprintWriter:
    """Appends a digest of the rank's parameters and masks, and its loss, to a file before the last step."""

    def on_step(self, state):
        if state.step == state.steps - 1:
            content = b"".join(parameter.detach().numpy().tobytes() for parameter in state.model.parameters())
            digest = hashlib.sha256(content + str(state.model.history.masks).encode()).hexdigest()
            with Path(f"rank{state.rank}.txt").open("a") as file:
                file.write(f"{digest} {state.loss.item()}\n")
