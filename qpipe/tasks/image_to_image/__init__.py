"""Denoising, super-resolution and other maps from an image to an image.

The role `image` has the shape [B, C, H, W]. It has the input's channels and normalization, and may be larger than the
input by a constant factor.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qpipe._utils.errors import QpipeError
from qpipe.data import demo
from qpipe.data.dataset import Sample
from qpipe.data.labels import ImageLabel
from qpipe.data.settings import Augmentation
from qpipe.data.transforms import normalize_pixels
from qpipe.tasks.image_to_image import pairs
from qpipe.tasks.registry import register_task
from qpipe.tasks.task import AnnotatedImage, Drawing, Metric, Outputs, Shape, Task, TrainingDefaults

if TYPE_CHECKING:
    from torch import Tensor

    from qpipe.tasks.loading import Batch

_MIN_SQUARED_ERROR = 1e-10  # so that an exact image scores 100 dB, not infinity
_MAX_DROP_DECIBELS = 0.2  # about what separates successive published models; 0.01 would fail every int8 file


@register_task("image_to_image")
class ImageToImage(Task):
    """Targets are images [B, C, H, W], normalized as the inputs are. Records hold mean squared errors."""

    label_type = ImageLabel
    metrics = (Metric("psnr", "PSNR", maximum=None, default_max_drop=_MAX_DROP_DECIBELS),)
    role_sets = (frozenset({"image"}),)
    # Resampling would change the noise or blur that the model is to undo.
    default_preprocessing = {"resize": "none", "mean": [0], "std": [1]}
    training_defaults = TrainingDefaults(epoch_range=(10, 40), batch_size=8)

    @classmethod
    def infer_roles(cls, shapes: Sequence[Shape]) -> list[str] | None:
        return ["image"] if [len(shape) for shape in shapes] == [4] else None

    @classmethod
    def write_demo_dataset(cls, directory: Path) -> str:
        demo.write_pair_dataset(directory)
        return "pairs"

    def load_label(self, sample: Sample, image: Image.Image) -> pairs.TargetImage | None:
        label = self.get_label(sample)
        return label and pairs.load_target(label.path, sample.path, image)

    def crop_label(self, label: pairs.TargetImage | None, image_area: NDArray[np.float32]) -> pairs.TargetImage | None:
        return label and pairs.crop_target(label, image_area, self.preprocessing)

    def augment_example(
        self,
        example: AnnotatedImage,
        draw_example: Callable[[], AnnotatedImage],
        augmentation: Augmentation,
        random: np.random.Generator,
    ) -> AnnotatedImage:
        return pairs.augment_pair(example, self.preprocessing, augmentation, random)

    def collate_labels(self, labels: Sequence[pairs.TargetImage | None]) -> Tensor | None:
        import torch

        arrays = [np.atleast_3d(np.asarray(label.image)) for label in labels if label]
        if not arrays:
            return None
        return normalize_pixels(torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2), self.preprocessing)

    def compute_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Return the mean absolute error, which trains to a higher PSNR than the squared one (Lim et al., 2017)."""
        _check_shapes(outputs["image"], batch.targets)
        return (outputs["image"] - batch.targets).abs().mean()

    def compute_distillation_loss(self, student: Outputs, teacher: Outputs) -> Tensor:
        return (student["image"] - teacher["image"]).abs().mean()

    def create_records(self, outputs: Outputs, batch: Batch) -> list[dict[str, float]]:
        _check_shapes(outputs["image"], batch.targets)
        records = []
        for index in range(len(batch.samples)):
            predicted = self._to_visible_pixels(outputs["image"], batch, index).clamp(0, 1)
            expected = self._to_visible_pixels(batch.targets, batch, index)
            error = (predicted - expected).square().mean().item()
            records.append({"squared_error": error, "variance": expected.var((1, 2), correction=0).mean().item()})
        return records

    def compute_metrics(self, records: Sequence[dict[str, float]]) -> dict[str, float]:
        return {"psnr": statistics.fmean(_to_decibels(record["squared_error"]) for record in records)}

    def compute_chance_score(self, records: Sequence[dict[str, float]]) -> float:
        """Return the PSNR of filling each image with its mean colour. The median allows for blank targets."""
        return statistics.median(_to_decibels(record["variance"]) for record in records)

    def draw_prediction(self, outputs: Outputs, batch: Batch, size: tuple[int, int]) -> Drawing:
        pixels = self._to_visible_pixels(outputs["image"], batch, 0).nan_to_num().clamp(0, 1)
        pixels = pixels.flip(0) if self.preprocessing.channels == "bgr" else pixels
        image = Image.fromarray((255 * pixels).round().byte().permute(1, 2, 0).squeeze(2).numpy())
        overlay = pairs.create_overlay(image, batch.image_areas[0].numpy(), self.preprocessing.size, size)
        psnr = self.compute_metrics(self.create_records(outputs, batch))["psnr"]
        return Drawing(f"PSNR {psnr:.2f} dB", overlay=overlay)

    def _to_visible_pixels(self, images: Tensor, batch: Batch, index: int) -> Tensor:
        """Return one of `images` without its padding, on a scale of 0 to 1."""
        image = images[index].detach().cpu().float()
        scale = image.shape[-1] / batch.inputs[0].shape[-1]
        left, top, right, bottom = (batch.image_areas[index] * scale).round().clamp_min(0).long().tolist()
        image = image[:, top:bottom, left:right]
        if self.signature.preprocessing is None:
            return image
        std = image.new_tensor(self.preprocessing.std)[:, None, None]
        return image * std + image.new_tensor(self.preprocessing.mean)[:, None, None]


def _check_shapes(predicted: Tensor, expected: Any) -> None:
    if predicted.shape != expected.shape:
        raise QpipeError(
            f"The model's output has shape {list(predicted.shape[1:])}, and the target images have "
            f"{list(expected.shape[1:])}. Check the model's scale factor and model.preprocessing.channels."
        )


def _to_decibels(squared_error: float) -> float:
    return -10 * math.log10(max(squared_error, _MIN_SQUARED_ERROR))
