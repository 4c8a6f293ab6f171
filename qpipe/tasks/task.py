"""The base class of a task: what a model's outputs mean.

This module and each task's `__init__.py` import torch only inside methods, so that a cached run never loads it.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qpipe._utils.errors import QpipeError
from qpipe.data import demo
from qpipe.data.dataset import Sample
from qpipe.data.labels import Label
from qpipe.data.settings import Augmentation
from qpipe.ir.preprocessing import Preprocessing
from qpipe.ir.signature import UNUSED_ROLE, ModelSignature, Suppression

if TYPE_CHECKING:
    from torch import Tensor

    from qpipe.tasks.loading import Batch

type Outputs = Mapping[str, Tensor]  # by role, or by name where an output has no role
type Shape = Sequence[int]


@dataclass(frozen=True)
class Metric:
    """A score that gates and sweeps can name."""

    name: str
    title: str  # as reports show it
    higher_is_better: bool = True
    minimum: float | None = 0.0
    maximum: float | None = 1.0
    default_max_drop: float = 0.01  # what `max_drop=auto` allows, in the metric's own unit


@dataclass(frozen=True)
class TrainingDefaults:
    """The float schedule for the settings that the user leaves unset."""

    epoch_range: tuple[int, int] = (4, 10)
    image_count: int = 4000  # small datasets need more epochs, so training lasts this many images, within the range
    learning_rate: float = 1e-3
    batch_size: int = 16


@dataclass(frozen=True)
class AnnotatedImage:
    """A decoded image, and its label in the form that its task transforms and collates."""

    image: Image.Image
    label: Any = None


@dataclass(frozen=True)
class Drawing:
    """A prediction as the report shows it on top of an image."""

    caption: str = ""
    boxes: list[tuple[float, float, float, float, str]] = field(default_factory=list)  # x, y, width, height, text
    overlay: Image.Image | None = None  # of the image's size, and transparent where the image is to show


class Task:
    """What a model's outputs mean: their labels, losses, metrics and drawing.

    The defaults suit a model that has no labels. A subclass overrides what differs, and is registered with
    `qpipe.register_task`.

    Attributes:
        label_type: The kind of label that the task learns from and is scored against.
        metrics: The scores that `compute_metrics` returns. Gates use the first unless they name another.
        role_sets: Each set holds the output roles that together identify the task.
        training_roles: Further roles, of outputs that only feed the loss and are not exported.
        default_preprocessing: Preprocessing settings that hold unless the user or the source sets them.
        training_defaults: The default float schedule.
        jackknife_group_count: The groups of samples behind a confidence interval. More give a narrower and steadier
            interval, and each costs one scoring.
    """

    name: ClassVar[str]
    label_type: ClassVar[type[Label] | None] = None
    metrics: ClassVar[tuple[Metric, ...]] = ()
    role_sets: ClassVar[tuple[frozenset[str], ...]] = ()
    training_roles: ClassVar[frozenset[str]] = frozenset()
    default_preprocessing: ClassVar[Mapping[str, Any]] = {}
    training_defaults: ClassVar[TrainingDefaults] = TrainingDefaults()
    jackknife_group_count: ClassVar[int] = 20

    def __init__(self, signature: ModelSignature) -> None:
        self.signature = signature

    @property
    def preprocessing(self) -> Preprocessing:
        assert self.signature.preprocessing is not None
        return self.signature.preprocessing

    # Describing a model.

    @classmethod
    def infer_roles(cls, shapes: Sequence[Shape]) -> list[str] | None:
        """Return the roles of outputs with these `shapes`, or None if the shapes do not decide them."""
        return None

    @classmethod
    def count_classes(cls, shapes: Mapping[str, Shape]) -> list[int]:
        """Return the class counts that the outputs' `shapes`, by role, allow. Empty for a task without classes."""
        return []

    @classmethod
    def recognizes_user_labels(cls, labels: Any, shapes: Mapping[str, Shape]) -> bool:
        """Return whether `labels` from a user's loader imply this task, for outputs of these `shapes` by role."""
        return False

    @classmethod
    def write_demo_dataset(cls, directory: Path) -> str:
        """Write the dataset of `data=demo` into `directory`, and return the name of its format."""
        demo.write_class_dataset(directory)
        return "imagefolder"

    # From a sample to a batch. These run in the loader's threads.

    def get_label(self, sample: Sample) -> Any:
        """Return the sample's label, or None if it has none of `label_type`."""
        return sample.label if self.label_type and isinstance(sample.label, self.label_type) else None

    def load_label(self, sample: Sample, image: Image.Image) -> Any:
        """Return the label of `sample` for `image`, which is already scaled. The result is cached between epochs."""
        return self.get_label(sample)

    def crop_label(self, label: Any, image_area: NDArray[np.float32]) -> Any:
        """Return `label` for an input in which the scaled image occupies the box `image_area`."""
        return label

    def augment_example(
        self,
        example: AnnotatedImage,
        draw_example: Callable[[], AnnotatedImage],
        augmentation: Augmentation,
        random: np.random.Generator,
    ) -> AnnotatedImage:
        """Return a random view of `example` at the input's size. `draw_example` gives another one to mix in."""
        from qpipe.data.augment import augment_by_cropping

        image = augment_by_cropping(example.image, self.preprocessing.size, augmentation, random)
        return AnnotatedImage(image, example.label)

    def collate_labels(self, labels: Sequence[Any]) -> Any:
        """Return a batch's labels as its `targets`: a tensor or a container of tensors. A user's loss gets these.

        Integer tensors among them must hold class indices, which training swaps to test an augmentation.
        """
        return None

    def convert_user_labels(self, labels: Any) -> Any:
        """Return the labels in a batch of the user's own loader in the form that `collate_labels` gives."""
        return labels

    # Losses.

    def compute_loss(self, outputs: Outputs, batch: Batch) -> Tensor | None:
        """Return the loss against `batch.targets`, or None if these outputs have none."""
        return None

    def compute_distillation_loss(self, student: Outputs, teacher: Outputs) -> Tensor:
        """Return the student's distance from the teacher. By default it is the sum of the relative squared errors."""
        import torch

        errors = []
        for role, expected in teacher.items():
            if expected.is_floating_point() and role != UNUSED_ROLE:
                squared_error = (student[role] - expected).square().mean()
                errors.append(squared_error / expected.square().mean().clamp_min(1e-12))
        return torch.stack(errors).sum()

    # Scores.

    def create_records(self, outputs: Outputs, batch: Batch) -> list[Any]:
        """Return what `compute_metrics` needs to know of each of `batch.samples`, as data that JSON can hold."""
        return []

    def compute_metrics(self, records: Sequence[Any]) -> dict[str, float]:
        """Return the value of each of `metrics` over `records`."""
        return {}

    def compute_jackknife_metrics(self, records: Sequence[Any], group_count: int) -> list[dict[str, float]]:
        """Return the metrics without each group of `records` in turn. Record `i` is in group `i % group_count`."""
        return [
            self.compute_metrics([record for index, record in enumerate(records) if index % group_count != group])
            for group in range(group_count)
        ]

    def count_confusions(self, records: Sequence[Any]) -> Counter[tuple[int, int]]:
        """Count images or objects by their expected and predicted class, which reveals a wrong class order."""
        return Counter()

    def find_label_problem(self, labels: Sequence[Any]) -> str | None:
        """Return why validation samples with these `labels` cannot tell a good model from a bad one, or None."""
        return None

    def compute_chance_score(self, records: Sequence[Any]) -> float | None:
        """Return the first metric for a model that ignores its input, or None if the task has no such level."""
        return None

    def get_comparable_outputs(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the flat outputs split so that no tensor mixes units, for measuring a relative error."""
        return tensors

    # The report.

    def measure_disagreement(self, first_record: Any, second_record: Any) -> float:
        """Return how much two files differ on one image. The report draws the images with the largest values."""
        name = self.metrics[0].name
        return abs(self.compute_metrics([first_record])[name] - self.compute_metrics([second_record])[name])

    def draw_prediction(self, outputs: Outputs, batch: Batch, size: tuple[int, int]) -> Drawing:
        """Return the prediction for the one sample of `batch`, for its image scaled to `size` (width, height)."""
        return Drawing()

    # Non-maximum suppression inside an exported file.

    def get_suppressed_output_names(self, layout: str) -> tuple[str, ...]:
        """Return the names of the outputs of `suppress_outputs`."""
        raise QpipeError("nms: the model is not known as a detector. Give the roles of its outputs.")

    def suppress_outputs(self, outputs: Outputs, layout: str, suppression: Suppression) -> list[Tensor]:
        """Return the final predictions in the `layout` that `nms` names. Export traces this into the file."""
        raise NotImplementedError

    def count_unmatched_predictions(
        self, outputs: Outputs, other: Task, other_outputs: Outputs, image_count: int
    ) -> list[tuple[int, int]]:
        """For each image and each of two files, count the final predictions that the other lacks, and all of them."""
        raise NotImplementedError
