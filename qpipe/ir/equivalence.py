"""The comparison by which every stage proves its result."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from qpipe._utils.errors import QpipeError
from qpipe.ir.signature import CANDIDATES_ROLE, SELECTED_ROLE_PREFIX, ModelSignature

# Reordering float32 sums gives errors up to about 1e-5, and a wrong graph gives 1e-2 or more.
FLOAT_TOLERANCE = 1e-3

Forward = Callable[[Sequence[Tensor]], Sequence[Tensor]]
ErrorMeasure = Callable[[Sequence[Tensor], Sequence[Tensor]], float]


def compute_relative_error(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> float:
    """Return the largest relative L2 error of any output. It is infinite if shapes or non-finite elements differ."""
    max_error = 0.0
    for expected_output, actual_output in zip(expected, actual, strict=True):
        if expected_output.shape != actual_output.shape:
            return math.inf
        expected_values = expected_output.detach().cpu().double()
        actual_values = actual_output.detach().cpu().double()
        finite = expected_values.isfinite()
        if not torch.equal(finite, actual_values.isfinite()):
            return math.inf
        difference_norm = (expected_values[finite] - actual_values[finite]).norm()
        expected_norm = expected_values[finite].norm().clamp_min(1e-30)
        max_error = max(max_error, (difference_norm / expected_norm).item())
    return max_error


def create_output_measure(signature: ModelSignature) -> ErrorMeasure:
    """Return the relative error for two graphs with `signature` that select their best rows in the same way.

    Rounding reorders rows of nearly equal score, so the candidates are compared instead of the selection.
    """
    roles = [output.role or "" for output in signature.outputs]
    if CANDIDATES_ROLE not in roles:
        return compute_relative_error
    is_compared = [not role.startswith(SELECTED_ROLE_PREFIX) for role in roles]

    def measure_error(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> float:
        return compute_relative_error(list(compress(expected, is_compared)), list(compress(actual, is_compared)))

    return measure_error


@torch.no_grad()
def assert_equivalent(
    reference: Forward,
    candidate: Forward,
    batches: Iterable[Sequence[Tensor]],
    *,
    failure: str,
    tolerance: float = FLOAT_TOLERANCE,
    measure: ErrorMeasure = compute_relative_error,
    diagnose: Callable[[Sequence[Tensor]], str] | None = None,
) -> float:
    """Run two functions of flat tensors with TF32 off, and raise QpipeError if their outputs differ.

    Args:
        reference: Gives the expected outputs.
        candidate: Gives the outputs to check.
        batches: The inputs to compare them on.
        failure: The start of the error message, which says what differs from what.
        tolerance: The largest error that passes.
        measure: Computes the error from the expected and the actual outputs.
        diagnose: Gets the inputs that failed, and returns a sentence to end the error message with.

    Returns:
        The largest error of any batch.
    """
    max_error = 0.0
    with _disable_tf32():
        for inputs in batches:
            error = measure(reference(inputs), candidate(inputs))
            if not error <= tolerance:
                diagnosis = f" {diagnose(inputs)}" if diagnose else ""
                raise QpipeError(f"{failure} (relative error {error:.2g}, limit {tolerance:g}).{diagnosis}")
            max_error = max(max_error, error)
    return max_error


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """From Ampere on, convolutions round to 10 bits of mantissa by default, which alone exceeds FLOAT_TOLERANCE."""
    backends: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)  # type: ignore[attr-defined]
    previous_precisions = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, previous_precisions, strict=True):
            backend.fp32_precision = precision
