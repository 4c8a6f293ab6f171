"""What `evaluate_model` returns."""

from typing import Any

from qpipe.targets.runtime import Kernel
from qpipe.tasks.task import Metric


class Evaluation(dict[str, float]):
    """The metrics by name, and what gates and reports need beside them.

    Attributes:
        problems: The reasons why the scores and errors are no evidence, such as a baseline at chance.
        has_non_finite_outputs: Whether an output was NaN or infinite. Every score and error is then NaN.
        metric: The metric that `drop` is measured in, or None without labels.
        records: With labels, the task's records of the model, and then those of its baseline.
        kernels: The runtime's profile of the file, if it was timed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.problems: list[str] = []
        self.has_non_finite_outputs = False
        self.metric: Metric | None = None
        self.records: list[list[Any]] = []
        self.kernels: list[Kernel] = []
