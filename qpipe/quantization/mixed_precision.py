"""Finds how few layers must stay in float for a quantized model to meet a limit."""

from collections.abc import Callable, Sequence

from qpipe._utils.errors import QpipeError
from qpipe.ir.model import Model


def find_fewest_float_layers(
    ranked_layers: Sequence[str],
    build_model: Callable[[Sequence[str]], Model],
    measure_drop: Callable[[Model], float],
    max_drop: float,
) -> tuple[Model, list[str]]:
    """Search for the shortest non-empty prefix of `ranked_layers` to keep in float, with O(log n) builds.

    Args:
        ranked_layers: Module names, the most sensitive first. The model with none in float exceeds `max_drop`.
        build_model: Returns the quantized model with the named layers in float.
        measure_drop: Returns how much worse a model is than the float one. NaN never meets the limit.
        max_drop: The largest drop to accept.

    Returns:
        The model and its float layers.
    """
    # Exponential search for a prefix that passes, since it is usually short. Then bisection.
    failing_count = 0
    passing_count = min(1, len(ranked_layers))
    best_model = build_model(ranked_layers[:passing_count])
    while not measure_drop(best_model) <= max_drop:
        if passing_count == len(ranked_layers):
            raise QpipeError(f"max_drop={max_drop:g} cannot be met even with every layer in float. Increase it.")
        failing_count = passing_count
        passing_count = min(2 * passing_count, len(ranked_layers))
        best_model = build_model(ranked_layers[:passing_count])

    while passing_count - failing_count > 1:
        middle_count = (failing_count + passing_count) // 2
        candidate = build_model(ranked_layers[:middle_count])
        if measure_drop(candidate) <= max_drop:
            best_model = candidate
            passing_count = middle_count
        else:
            failing_count = middle_count
    return best_model, list(ranked_layers[:passing_count])
