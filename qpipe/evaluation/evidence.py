"""Finds the cases in which a small drop or error says nothing about a model. Each message says what to check."""

from collections import Counter
from collections.abc import Sequence

import torch
from scipy.special import bdtrc
from torch import Tensor

from qpipe.evaluation.output_error import select_rows
from qpipe.evaluation.scores import Scores, compute_margin
from qpipe.tasks.loading import Batch
from qpipe.tasks.task import Metric

MIN_EXAMPLE_COUNT = 10  # a holdout of 20% from 50 images reaches it
_CONSTANT_TOLERANCE = 1e-6  # relative; a row's index in its batch can change the rounding
# One-sided. A higher one lets fewer random models pass, but fails more weak ones on small datasets.
_CHANCE_QUANTILE = 0.99
# A class looks misnumbered if one other class is predicted this many times as often as itself. A lower ratio would
# also flag classes that a model merely confuses.
_MIN_MISNUMBERED_RATIO = 4
_MISNUMBERED_SIGNIFICANCE = 0.05
_MAX_LISTED_CLASS_COUNT = 4


class OutputMonitor:
    """Watches one model's outputs for non-finite values, and for independence of the input."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._example_count = 0
        self._non_finite_count = 0
        self._first_rows: dict[int, Tensor] = {}
        self._has_compared_rows = False
        self._has_varied = False

    def add_batch(self, outputs: Sequence[Tensor], batch: Batch) -> None:
        """Add the model's flat outputs for `batch`."""
        is_finite = torch.ones(len(batch.samples), dtype=torch.bool)
        for index, output in enumerate(outputs):
            rows = select_rows(output, batch)
            is_finite &= rows.isfinite()[..., None].flatten(1).all(1)
            if not self._has_varied:
                self._compare_rows(index, rows.double())
        self._example_count += len(batch.samples)
        self._non_finite_count += int((~is_finite).sum())

    def find_non_finite_problem(self) -> str | None:
        """Return a message if any output was NaN or infinite."""
        if not self._non_finite_count:
            return None
        return (
            f"The {self._title} gives NaN or infinite outputs for {self._non_finite_count} of {self._example_count} "
            "validation examples. Check the weights, the preprocessing and the range of the inputs."
        )

    def find_constant_problem(self) -> str | None:
        """Return a message if every example gave the same outputs."""
        if self._has_varied or not self._has_compared_rows:
            return None
        return (
            f"The {self._title} gives the same outputs for all {self._example_count} validation examples. Check the "
            "weights and the preprocessing, that the examples differ, and any score_threshold of the export."
        )

    def _compare_rows(self, index: int, rows: Tensor) -> None:
        # An empty output, such as no detections, is the same for every example of its batch.
        self._has_compared_rows |= len(rows) > 1 or index in self._first_rows or not rows.numel()
        first_row = self._first_rows.setdefault(index, rows[0])
        has_same_shape = first_row.shape == rows.shape[1:]
        self._has_varied = not (has_same_shape and torch.allclose(rows, first_row, rtol=_CONSTANT_TOLERANCE, atol=0))


def find_example_count_problem(example_count: int) -> str | None:
    """Return a message if there are too few validation examples for a verdict."""
    if example_count >= MIN_EXAMPLE_COUNT:
        return None
    return (
        f"A verdict needs at least {MIN_EXAMPLE_COUNT} validation examples, and the data has {example_count}. "
        "Add examples, name a larger split in data.val, or raise data.val_fraction."
    )


def find_score_problem(scores: Scores, gated_metric: Metric, title: str) -> str | None:
    """Return a message if the scores of the model called `title` show that it does not solve its task."""
    problem = _find_class_order_problem(scores, title) or _find_chance_problem(scores, title)
    if problem:
        return problem
    for metric in (*scores.task.metrics[:1], gated_metric):
        if metric.higher_is_better and scores.metrics[metric.name] == 0:
            return (
                f"The {title}'s {metric.name} is 0, so no drop can be measured. "
                "Check the metric, model.weights, model.classes and the labels."
            )
    return None


def _find_chance_problem(scores: Scores, title: str) -> str | None:
    chance_score = scores.task.compute_chance_score(scores.records)
    if chance_score is None:
        return None
    metric = scores.task.metrics[0]
    score = scores.metrics[metric.name]
    advantage = score - chance_score if metric.higher_is_better else chance_score - score
    replicates = scores.compute_replicates(metric.name)
    margin = compute_margin(replicates, _CHANCE_QUANTILE) if len(replicates) else 0
    # Within the default max_drop of chance, a model that ignores its input would pass too.
    if advantage > max(margin, metric.default_max_drop):
        return None
    return (
        f"The {title}'s {metric.name} is {score:.4g}, which is not significantly better than chance "
        f"({chance_score:.4g}) on {len(scores.records)} validation examples. Check model.weights, the order of "
        "model.classes, model.preprocessing and the labels. A weak model needs more training or validation examples."
    )


def _find_class_order_problem(scores: Scores, title: str) -> str | None:
    confusions = scores.task.count_confusions(scores.records)
    pairs = find_misnumbered_classes(confusions)
    if not pairs:
        return None
    names = dict(enumerate(scores.task.signature.classes or ()))
    descriptions = [
        f"'{names.get(expected, expected)}' as '{names.get(predicted, predicted)}'"
        for expected, predicted in pairs[:_MAX_LISTED_CLASS_COUNT]
    ]
    return (
        f"The {title} consistently predicts {', '.join(descriptions)}, so it would score far better with its classes "
        "in another order. Set model.classes to the order that it was trained with."
    )


def find_misnumbered_classes(confusions: Counter[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the (expected, predicted) pairs of a chain of classes that are each predicted as the next one.

    One class that is mistaken for another is a weakness of the model. A wrong order displaces at least two, of which
    one takes the other's index. The chain must pass a sign test, with Bonferroni's correction for the class count.

    Args:
        confusions: The number of examples for each expected and predicted class.
    """
    totals = Counter[int]()
    for (expected, _), count in confusions.items():
        totals[expected] += count
    displacements = {
        expected: predicted
        for (expected, predicted), count in confusions.items()
        if 2 * count > totals[expected] and count >= max(2, _MIN_MISNUMBERED_RATIO * confusions[expected, expected])
    }
    for first_class in sorted(displacements):
        chain: dict[int, int] = {}
        current_class = first_class
        while current_class in displacements and current_class not in chain:
            chain[current_class] = displacements[current_class]
            current_class = displacements[current_class]
        if len(chain) < 2:
            continue
        displaced_count = sum(confusions[pair] for pair in chain.items())
        correct_count = sum(confusions[index, index] for index in chain)
        p_value = bdtrc(displaced_count - 1, displaced_count + correct_count, 0.5)
        if p_value * len(totals) < _MISNUMBERED_SIGNIFICANCE:
            return list(chain.items())
    return []
