"""Semantic segmentation.

The role `mask_logits` has the shape [B, C, H, W], at the input's size or smaller. With C = 1 it is the logit of the
second of two classes.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qpipe.data import demo
from qpipe.data.dataset import Sample
from qpipe.data.labels import MaskLabel
from qpipe.data.settings import Augmentation
from qpipe.tasks.registry import register_task
from qpipe.tasks.segmentation import masks, scores
from qpipe.tasks.task import AnnotatedImage, Drawing, Metric, Outputs, Shape, Task, TrainingDefaults

if TYPE_CHECKING:
    from torch import Tensor

    from qpipe.tasks.loading import Batch


@register_task("segmentation")
class Segmentation(Task):
    """Targets are class indices [B, H, W]. Any value that is no class is ignored, and the loader uses -100."""

    label_type = MaskLabel
    metrics = (Metric("miou", "mIoU"), Metric("pixel_accuracy", "pixel accuracy"))
    role_sets = (frozenset({"mask_logits"}),)
    default_preprocessing = {"resize": "stretch"}
    training_defaults = TrainingDefaults(epoch_range=(10, 40), learning_rate=3e-3, batch_size=8)

    @classmethod
    def infer_roles(cls, shapes: Sequence[Shape]) -> list[str] | None:
        return ["mask_logits"] if [len(shape) for shape in shapes] == [4] else None

    @classmethod
    def count_classes(cls, shapes: Mapping[str, Shape]) -> list[int]:
        return [max(2, shapes["mask_logits"][1])]

    @classmethod
    def recognizes_user_labels(cls, labels: Any, shapes: Mapping[str, Shape]) -> bool:
        import torch

        return isinstance(labels, torch.Tensor) and labels.dim() == 3 and not labels.is_floating_point()

    @classmethod
    def write_demo_dataset(cls, directory: Path) -> str:
        demo.write_mask_dataset(directory)
        return "masks"

    def load_label(self, sample: Sample, image: Image.Image) -> Image.Image:
        return masks.load_mask(self.get_label(sample), image.size)

    def crop_label(self, label: Image.Image, image_area: NDArray[np.float32]) -> Image.Image:
        return masks.crop_mask(label, image_area, self.preprocessing.size)

    def augment_example(
        self,
        example: AnnotatedImage,
        draw_example: Callable[[], AnnotatedImage],
        augmentation: Augmentation,
        random: np.random.Generator,
    ) -> AnnotatedImage:
        return masks.augment_with_mask(example, self.preprocessing.size, augmentation, random)

    def collate_labels(self, labels: Sequence[Image.Image]) -> Tensor:
        import torch

        return torch.from_numpy(masks.stack_masks(labels))

    def convert_user_labels(self, labels: Any) -> Tensor:
        return labels.long().squeeze(1) if labels.dim() == 4 else labels.long()

    def compute_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        from qpipe.tasks.segmentation.logits import compute_cross_entropy

        return compute_cross_entropy(outputs["mask_logits"], batch.targets)

    def compute_distillation_loss(self, student: Outputs, teacher: Outputs) -> Tensor:
        from qpipe.tasks.segmentation.logits import compute_divergence

        return compute_divergence(student["mask_logits"], teacher["mask_logits"])

    def create_records(self, outputs: Outputs, batch: Batch) -> list[scores.Record]:
        class_count = self.count_classes({"mask_logits": outputs["mask_logits"].shape})[0]
        return [
            scores.count_pixel_confusions(*self._predict_classes(outputs, batch, index), class_count)
            for index in range(len(batch.samples))
        ]

    def compute_metrics(self, records: Sequence[scores.Record]) -> dict[str, float]:
        return scores.compute_metrics(scores.sum_confusions(records))

    def count_confusions(self, records: Sequence[scores.Record]) -> Counter[tuple[int, int]]:
        return scores.count_region_confusions(records)

    def compute_chance_score(self, records: Sequence[scores.Record]) -> float:
        return scores.compute_chance_miou(scores.sum_confusions(records))

    def draw_prediction(self, outputs: Outputs, batch: Batch, size: tuple[int, int]) -> Drawing:
        from qpipe.tasks.segmentation.logits import predict_classes

        predicted = predict_classes(outputs["mask_logits"][0], batch.inputs[0].shape[2:], batch.image_areas[0], size)
        miou = self.compute_metrics(self.create_records(outputs, batch))["miou"]
        return Drawing(f"mIoU {miou:.2f}", overlay=masks.colour_classes(predicted))

    def _predict_classes(self, outputs: Outputs, batch: Batch, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return one image's predicted and expected classes, at the resolution of its mask file if it has one."""
        import torch

        from qpipe.tasks.segmentation.logits import predict_classes

        input_height, input_width = input_size = batch.inputs[0].shape[2:]
        label = None if batch.is_augmented else self.get_label(batch.samples[index])
        if label:
            expected = label.read_classes()
            image_area = batch.image_areas[index]
        else:
            expected = batch.targets[index].cpu().numpy()
            image_area = torch.tensor([0, 0, input_width, input_height])
        height, width = expected.shape
        return predict_classes(outputs["mask_logits"][index], input_size, image_area, (width, height)), expected
