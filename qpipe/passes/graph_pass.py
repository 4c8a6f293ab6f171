"""The decorator of every pass, through which errors name the pass that caused them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Concatenate

import torch
from torch import Tensor

from qpipe.ir.equivalence import assert_equivalent, create_output_measure
from qpipe.ir.model import Model

type GraphPass[**Options] = Callable[Concatenate[Model, Options], None]

_verification_inputs: ContextVar[Sequence[Tensor] | None] = ContextVar("verification_inputs", default=None)


def graph_pass[**Options](function: GraphPass[Options]) -> GraphPass[Options]:
    """Mark a function that edits a model in place and preserves its eval-mode outputs. It runs without autograd."""

    @wraps(function)
    @torch.no_grad()
    def run_pass(model: Model, /, *args: Options.args, **kwargs: Options.kwargs) -> None:
        inputs = _verification_inputs.get()
        reference = None if inputs is None else model.copy()
        try:
            function(model, *args, **kwargs)
        except Exception as error:
            error.add_note(f"Raised in the pass `{function.__name__}`.")
            raise
        if inputs is not None and reference is not None:
            failure = f"The pass `{function.__name__}` changed the model's outputs"
            assert_equivalent(
                reference.run, model.run, [inputs], failure=failure, measure=create_output_measure(model.signature)
            )

    return run_pass


@contextmanager
def verify_each_pass(inputs: Sequence[Tensor]) -> Iterator[None]:
    """Within this block, a pass that changes the model's outputs on `inputs` raises a QpipeError that names it.

    That costs two forward passes each, so callers check a whole sequence first, and rerun it here only if it fails.
    """
    token = _verification_inputs.set(inputs)
    try:
        yield
    finally:
        _verification_inputs.reset(token)
