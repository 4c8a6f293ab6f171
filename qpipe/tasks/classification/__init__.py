"""Single-label classification.

Output roles, one of:
    logits: [B, C].
    probabilities: [B, C], after the softmax.

A role that only feeds the loss, beside `probabilities`:
    class_logits: [B, C], the same before the softmax. Without it, losses use the logarithm of the probabilities.

Targets are class indices, int64 [B].
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qpipe._utils.errors import QpipeError
from qpipe.data.labels import ClassLabel
from qpipe.tasks.registry import register_task
from qpipe.tasks.task import Drawing, Metric, Outputs, Shape, Task, TrainingDefaults

if TYPE_CHECKING:
    from torch import Tensor

    from qpipe.tasks.loading import Batch

_LABEL_SMOOTHING = 0.1
_MIN_PROBABILITY = 1e-30  # keeps the logarithm and its gradient finite
_TEMPERATURE = 2.0  # of distillation; a higher one teaches more of the unlikely classes, and less of the best


@register_task("classification")
class Classification(Task):
    """Records hold the `predicted` and `expected` class, and the predicted one's `confidence`."""

    label_type = ClassLabel
    metrics = (Metric("top1", "top-1"),)
    role_sets = (frozenset({"logits"}), frozenset({"probabilities"}))
    training_roles = frozenset({"class_logits"})
    training_defaults = TrainingDefaults(learning_rate=3e-3)
    jackknife_group_count = 100

    @classmethod
    def infer_roles(cls, shapes: Sequence[Shape]) -> list[str] | None:
        return ["logits"] if [len(shape) for shape in shapes] == [2] else None

    @classmethod
    def count_classes(cls, shapes: Mapping[str, Shape]) -> list[int]:
        return [shapes["logits" if "logits" in shapes else "probabilities"][-1]]

    @classmethod
    def recognizes_user_labels(cls, labels: Any, shapes: Mapping[str, Shape]) -> bool:
        row_count, class_count = shapes["logits"]
        indices = _to_tensor(labels)
        if indices is None or indices.is_floating_point():
            return False
        return class_count > 1 and indices.shape in ((row_count,), (row_count, 1))

    def collate_labels(self, labels: Sequence[ClassLabel | None]) -> Tensor:
        import torch

        return torch.tensor([label.index if label else -1 for label in labels])

    def convert_user_labels(self, labels: Any) -> Tensor:
        """Return class indices as int64 [B]. Class probabilities [B, C], as mixup makes them, stay probabilities."""
        targets = _to_tensor(labels)
        if targets is None or targets.dim() not in (1, 2):
            raise QpipeError("A classifier's labels must be class indices of shape [batch].")
        if targets.dim() == 2 and targets.shape[1] > 1:
            return targets.float()
        indices = targets.flatten().long()
        class_count = len(self.signature.classes or ())
        if class_count and indices.max() >= class_count:
            raise QpipeError(f"A batch has the class index {indices.max()}, but the model has {class_count} classes.")
        return indices

    def compute_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        from torch.nn import functional

        return functional.cross_entropy(_get_logits(outputs), batch.targets, label_smoothing=_LABEL_SMOOTHING)

    def compute_distillation_loss(self, student: Outputs, teacher: Outputs) -> Tensor:
        """Return the divergence of the softened distributions (Hinton et al., 2015)."""
        from torch.nn import functional

        student_log_probabilities = (_get_logits(student) / _TEMPERATURE).log_softmax(1)
        teacher_log_probabilities = (_get_logits(teacher) / _TEMPERATURE).log_softmax(1)
        divergence = functional.kl_div(
            student_log_probabilities, teacher_log_probabilities, reduction="batchmean", log_target=True
        )
        return divergence * _TEMPERATURE**2

    def create_records(self, outputs: Outputs, batch: Batch) -> list[dict[str, Any]]:
        confidences, predictions = _get_logits(outputs).softmax(1).max(1)
        expected_classes = batch.targets.argmax(1) if batch.targets.dim() == 2 else batch.targets
        rows = zip(predictions.tolist(), confidences.tolist(), expected_classes.tolist(), strict=True)
        records = [
            {"predicted": predicted, "confidence": confidence, "expected": expected}
            for predicted, confidence, expected in rows
        ]
        return records[: len(batch.samples)]

    def compute_metrics(self, records: Sequence[dict[str, Any]]) -> dict[str, float]:
        correct_count = sum(record["predicted"] == record["expected"] for record in records)
        return {"top1": correct_count / len(records)}

    def count_confusions(self, records: Sequence[dict[str, Any]]) -> Counter[tuple[int, int]]:
        return Counter((record["expected"], record["predicted"]) for record in records)

    def find_label_problem(self, labels: Sequence[ClassLabel]) -> str | None:
        if len({label.index for label in labels}) > 1:
            return None
        return (
            "All validation images have the same class, so a constant prediction scores 1. "
            "Check that data.root (and data.val) is the directory that holds one directory for each class."
        )

    def compute_chance_score(self, records: Sequence[dict[str, Any]]) -> float:
        """Return the accuracy of the same predictions in a random order, as in Cohen's kappa."""
        predicted_counts = Counter(record["predicted"] for record in records)
        return sum(predicted_counts[record["expected"]] for record in records) / len(records) ** 2

    def measure_disagreement(self, first_record: dict[str, Any], second_record: dict[str, Any]) -> float:
        changed_class = first_record["predicted"] != second_record["predicted"]
        return float(changed_class + abs(first_record["confidence"] - second_record["confidence"]))

    def draw_prediction(self, outputs: Outputs, batch: Batch, size: tuple[int, int]) -> Drawing:
        (record,) = self.create_records(outputs, batch)
        classes = self.signature.classes or ()
        is_correct = record["predicted"] == record["expected"]
        verdict = "correct" if is_correct else f"expected {classes[record['expected']]}"
        return Drawing(f"{classes[record['predicted']]} {record['confidence']:.2f} ({verdict})")


def _get_logits(outputs: Outputs) -> Tensor:
    """Return logits [B, C], whichever roles the model has."""
    for role in ("logits", "class_logits"):
        if role in outputs:
            return outputs[role]
    return outputs["probabilities"].float().clamp_min(_MIN_PROBABILITY).log()


def _to_tensor(labels: Any) -> Tensor | None:
    """Return `labels` as a tensor, or None if they are not numbers."""
    import torch

    try:
        return torch.as_tensor(labels)
    except TypeError, ValueError, RuntimeError:
        return None
