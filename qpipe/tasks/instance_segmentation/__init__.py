"""Instance segmentation by mask prototypes (Bolya et al., "YOLACT: Real-time Instance Segmentation", 2019).

Output roles, `mask_prototypes` and one of the others:
    mask_prototypes: [B, K, h, w], which cover the whole input.
    cxcywh_scores_coefficients: [B, 4 + C + K, A].
    selected_boxes_coefficients: [B, N, 6 + K] as x1, y1, x2, y2, score, class and coefficients; scored without NMS.

Targets are those of detection, and `masks`: int32 [B, H / 4, W / 4], which is 0 for the background and `m + 1` for the
object in row `m` of `boxes`. Where objects overlap, the smaller one has the pixel.

See `qpipe.tasks.detection` for the training-only roles and for `task_options`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qpipe.data.geometry import Region, RunLengthMask
from qpipe.data.labels import BoxLabel
from qpipe.tasks.detection import Detection
from qpipe.tasks.detection.examples import Objects
from qpipe.tasks.detection.extension import get_input_size, get_object_colour
from qpipe.tasks.detection.matching import Record, create_record
from qpipe.tasks.detection.regions import RegionDetection, ignore_missing_regions
from qpipe.tasks.instance_segmentation import masks
from qpipe.tasks.registry import map_outputs_by_role, register_task
from qpipe.tasks.task import Drawing, Metric, Outputs, Shape

if TYPE_CHECKING:
    from torch import Tensor

    from qpipe.tasks.loading import Batch

_TARGET_STRIDE = 4  # of the `masks` target; that of the prototypes in YOLACT and its descendants
_OVERLAY_ALPHA = 130


@register_task("instance_segmentation")
class InstanceSegmentation(RegionDetection):
    """A mask is where the combination of the prototypes is positive, within the detection's box."""

    dense_role = "cxcywh_scores_coefficients"
    selected_role = "selected_boxes_coefficients"
    role_sets = (frozenset({dense_role, "mask_prototypes"}), frozenset({selected_role, "mask_prototypes"}))
    metrics = (Metric("mask_map", "mask mAP"), Metric("mask_map50", "mask mAP50"), *Detection.metrics)
    target_key = "masks"

    @classmethod
    def list_extra_column_counts(cls, shapes: Mapping[str, Shape]) -> list[int]:
        return [shapes["mask_prototypes"][1]]

    def collate_geometries(self, labels: Sequence[Objects], max_count: int) -> NDArray[np.int32]:
        height, width = input_size = self.preprocessing.size
        grid_size = (max(1, height // _TARGET_STRIDE), max(1, width // _TARGET_STRIDE))
        image_masks = (masks.rasterize_regions(objects.geometries, input_size, grid_size) for objects in labels)
        return np.stack([masks.paint_index_mask(object_masks, grid_size) for object_masks in image_masks])

    def read_target_geometries(self, target: NDArray[Any], rows: NDArray[np.intp], batch: Batch) -> list[Region]:
        linear = np.diag(np.divide(get_input_size(batch), target.shape)[::-1])
        return [RunLengthMask.from_bitmap(target == row + 1).transform(linear, np.zeros(2)) for row in rows]

    def compute_distillation_loss(self, student: Outputs, teacher: Outputs) -> Tensor:
        from qpipe.tasks.detection.losses import compute_relative_squared_error
        from qpipe.tasks.instance_segmentation.losses import compute_mask_loss

        loss = super().compute_distillation_loss(student, teacher)
        prototypes = student["mask_prototypes"]
        teacher_prototypes = teacher["mask_prototypes"]
        predictions = self.decode_predictions(student)
        teacher_predictions = self.decode_predictions(teacher)
        if predictions is None or teacher_predictions is None:
            return loss + compute_relative_squared_error([prototypes], [teacher_prototypes])
        if self.signature.preprocessing:
            input_size = self.preprocessing.size
        else:
            input_size = (_TARGET_STRIDE * prototypes.shape[2], _TARGET_STRIDE * prototypes.shape[3])
        return loss + compute_mask_loss(predictions, prototypes, teacher_predictions, teacher_prototypes, input_size)

    def match_geometries(
        self, detections: NDArray[np.float32], outputs: Outputs, batch: Batch, index: int, label: BoxLabel
    ) -> Record:
        input_size = get_input_size(batch)
        prototypes = outputs["mask_prototypes"][index].float().numpy(force=True)
        regions = self.get_scored_geometries(batch, index)
        if self.options.protocol == "yolo":
            grid_size = (prototypes.shape[1], prototypes.shape[2])
            object_masks = masks.downsample_regions(regions, input_size, grid_size)
            decoder = masks.MaskDecoder(prototypes, input_size, grid_size, pixel_anchor=0)
        else:
            object_masks = masks.rasterize_regions(regions, input_size, input_size)
            decoder = masks.MaskDecoder(prototypes, input_size, input_size)
        return create_record(
            detections,
            batch.image_areas[index].numpy(),
            ignore_missing_regions(label),
            lambda rows: masks.compute_mask_ious(rows, decoder, object_masks, label),
        )

    def get_comparable_outputs(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        prototypes = map_outputs_by_role(self.signature, tensors)["mask_prototypes"]
        return [*super().get_comparable_outputs(tensors), prototypes]

    def draw_detections(
        self, detections: NDArray[np.float32], outputs: Outputs, batch: Batch, size: tuple[int, int]
    ) -> Drawing:
        input_size = get_input_size(batch)
        decoder = masks.MaskDecoder(outputs["mask_prototypes"][0].float().numpy(force=True), input_size, input_size)
        pairs = zip(detections[:, 6:], decoder.scale_boxes(detections[:, :4]), strict=True)
        index_mask = masks.paint_index_mask([decoder.decode_mask(*pair) for pair in pairs], input_size)
        colours = [(0, 0, 0, 0), *(get_object_colour(index, _OVERLAY_ALPHA) for index in range(len(detections)))]
        overlay = Image.fromarray(np.array(colours, np.uint8)[index_mask])
        overlay = overlay.crop(tuple(batch.image_areas[0].tolist())).resize(size)
        return replace(super().draw_detections(detections, outputs, batch, size), overlay=overlay)
