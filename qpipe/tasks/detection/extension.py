"""The base of the tasks that predict a geometry with each box. Like a task's `__init__.py`, it imports torch late."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Sample
from qpipe.data.labels import BoxLabel
from qpipe.tasks.detection import Detection, examples
from qpipe.tasks.detection.matching import Record
from qpipe.tasks.task import Outputs

if TYPE_CHECKING:
    from torch import Tensor

    from qpipe.tasks.detection.decoding import Predictions
    from qpipe.tasks.loading import Batch

_GOLDEN_ANGLE_DEGREES = 137.5  # consecutive multiples give distinct hues


class GeometryDetection(Detection):
    """Detection in which each object also has a `qpipe.data.geometry.Geometry`.

    The first two `metrics` are the mAP and mAP50 of the geometry. If `map` is among the others, each record holds the
    record of the boxes as `box_record`.

    Attributes:
        target_key: The key under which `targets` holds the geometries.
    """

    target_key: ClassVar[str]

    # What a subclass defines.

    def list_geometries(self, label: Any) -> Sequence[Any]:
        """Return the geometry of each object of `label`, in fractions of the image."""
        raise NotImplementedError

    def collate_geometries(self, labels: Sequence[examples.Objects], max_count: int) -> NDArray[Any]:
        """Return the value of `target_key` for a batch whose images are padded to `max_count` objects."""
        raise NotImplementedError

    def read_target_geometries(self, target: NDArray[Any], rows: NDArray[np.intp], batch: Batch) -> Sequence[Any]:
        """Return the geometries of the objects at `rows` of one image's `target`, in input pixels."""
        raise NotImplementedError

    def match_geometries(
        self, detections: NDArray[np.float32], outputs: Outputs, batch: Batch, index: int, label: BoxLabel
    ) -> Record:
        """Return the record of image `index` under the similarity of the geometries."""
        raise NotImplementedError

    # What they share.

    def load_label(self, sample: Sample, image: Image.Image) -> examples.Objects:
        label = self.get_label(sample)
        return examples.select_objects(label, self.list_geometries(label) if label else ())

    def collate_labels(self, labels: Sequence[examples.Objects]) -> dict[str, Tensor]:
        import torch

        targets = super().collate_labels(labels)
        targets[self.target_key] = torch.from_numpy(self.collate_geometries(labels, targets["labels"].shape[1]))
        return targets

    def convert_user_labels(self, labels: Any) -> dict[str, Tensor]:
        if not isinstance(labels, Mapping) or not {"boxes", "labels", self.target_key} <= labels.keys():
            raise QpipeError(
                f"The labels for {self.name} must be one dict of `boxes`, `labels` and `{self.target_key}` for the "
                "whole batch, padded with the label -1. See docs/tasks.md for their shapes."
            )
        return {**super().convert_user_labels(labels), self.target_key: labels[self.target_key]}

    def decode_dense_outputs(self, outputs: Outputs) -> Predictions:
        from qpipe.tasks.detection.decoding import split_channels

        return split_channels(outputs[self.dense_role], len(self.signature.classes or ()), "cxcywh")

    def get_scored_geometries(self, batch: Batch, index: int) -> Sequence[Any]:
        """Return the geometry of each object of `get_scored_label`, in input pixels."""
        label = self.get_label(batch.samples[index])
        if label and not batch.is_augmented:
            return examples.scale_geometries(self.list_geometries(label), batch.image_areas[index].numpy())
        rows = np.flatnonzero(batch.targets["labels"][index].numpy(force=True) >= 0)
        return self.read_target_geometries(batch.targets[self.target_key][index].numpy(force=True), rows, batch)

    def create_image_record(
        self, detections: NDArray[np.float32], outputs: Outputs, batch: Batch, index: int, label: BoxLabel
    ) -> Record:
        record = self.match_geometries(detections, outputs, batch, index, label)
        if self._has_box_metrics:
            box_record = super().create_image_record(detections, outputs, batch, index, label)
            # A wrong class order shows in the boxes, however poor the geometries are.
            record["confusions"] = box_record["confusions"]
            record["box_record"] = box_record
        return record

    def score_subsets(self, records: Sequence[Record], subsets: Sequence[Any]) -> list[dict[str, float]]:
        map_name, map50_name = (metric.name for metric in self.metrics[:2])
        results = [
            {map_name: scores["map"], map50_name: scores["map50"]} for scores in super().score_subsets(records, subsets)
        ]
        if self._has_box_metrics:
            box_results = super().score_subsets([record["box_record"] for record in records], subsets)
            for scores, box_scores in zip(results, box_results, strict=True):
                scores.update(box_scores)
        return results

    def get_suppressed_output_names(self, layout: str) -> tuple[str, ...]:
        raise QpipeError(f"nms={layout} returns upright boxes only, and the model's task is {self.name}. Unset nms.")

    @property
    def _has_box_metrics(self) -> bool:
        return any(metric.name == "map" for metric in self.metrics)


def get_input_size(batch: Batch) -> tuple[int, int]:
    """Return the height and width of the images of `batch`."""
    height, width = batch.inputs[0].shape[-2:]
    return height, width


def get_object_colour(index: int, alpha: int = 255) -> tuple[int, ...]:
    """Return the RGBA colour in which the report draws detection `index`."""
    return (*ImageColor.getrgb(f"hsv({index * _GOLDEN_ANGLE_DEGREES % 360:.0f},90%,100%)"), alpha)
