"""Detection of oriented boxes.

Output roles, one of:
    cxcywh_scores_angle: [B, 4 + C + 1, A].
    selected_cxcywh_angle: [B, N, 7] as centre x, centre y, width, height, score, class, angle; scored without NMS.

An angle is in radians, and turns the box's width from the x axis towards the y axis.

Targets are those of detection, whose `boxes` enclose the objects, and `oriented_boxes`: [B, M, 5] as centre x,
centre y, width, height in input pixels and angle. The width is the longer side, and the angle is in [-pi/4, 3pi/4).

See `qpipe.tasks.detection` for the training-only roles and for `task_options`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from qpipe.data.geometry import Polygons
from qpipe.data.labels import BoxLabel
from qpipe.data.settings import Augmentation
from qpipe.tasks.detection.examples import Objects, map_to_image
from qpipe.tasks.detection.extension import get_object_colour
from qpipe.tasks.detection.matching import Record, create_record
from qpipe.tasks.detection.regions import RegionDetection, ignore_missing_regions
from qpipe.tasks.oriented_detection.rectangles import (
    compute_oriented_ious,
    convert_detections,
    fit_rectangle,
    get_corners,
)
from qpipe.tasks.registry import register_task
from qpipe.tasks.task import AnnotatedImage, Drawing, Metric, Outputs, Shape

if TYPE_CHECKING:
    from torch import Tensor

    from qpipe.tasks.detection.decoding import Predictions
    from qpipe.tasks.loading import Batch

_YOLO_SCORE_THRESHOLD = 0.01  # that protocol scores no weaker oriented box
_DRAWN_LINE_PIXELS = 2


@register_task("oriented_detection")
class OrientedDetection(RegionDetection):
    """An object's oriented box is the smallest rectangle around its region."""

    dense_role = "cxcywh_scores_angle"
    selected_role = "selected_cxcywh_angle"
    selected_box_format = "cxcywh"
    role_sets = (frozenset({dense_role}), frozenset({selected_role}))
    metrics = (Metric("obb_map", "oriented mAP"), Metric("obb_map50", "oriented mAP50"))
    target_key = "oriented_boxes"

    @classmethod
    def list_extra_column_counts(cls, shapes: Mapping[str, Shape]) -> list[int]:
        return [1]

    def augment_example(
        self,
        example: AnnotatedImage,
        draw_example: Callable[[], AnnotatedImage],
        augmentation: Augmentation,
        random: np.random.Generator,
    ) -> AnnotatedImage:
        """Drop the objects whose centre leaves the input, since an oriented box cannot be clipped to it."""
        example = super().augment_example(example, draw_example, augmentation, random)
        objects: Objects = example.label
        centres = np.array([region.get_vertices().mean(0) for region in objects.geometries]).reshape(-1, 2)
        return AnnotatedImage(example.image, objects.select(((centres >= 0) & (centres < example.image.size)).all(1)))

    def collate_geometries(self, labels: Sequence[Objects], max_count: int) -> NDArray[np.float32]:
        target = np.zeros((len(labels), max_count, 5), np.float32)
        for index, objects in enumerate(labels):
            for row, region in enumerate(objects.geometries):
                target[index, row] = fit_rectangle(region.get_vertices())
        return target

    def read_target_geometries(self, target: NDArray[Any], rows: NDArray[np.intp], batch: Batch) -> list[Polygons]:
        return [Polygons((corners,)) for corners in get_corners(target[rows])]

    def suppress_rows(self, rows: Tensor, iou_threshold: float) -> Tensor:
        from qpipe.tasks.oriented_detection.overlap import suppress_oriented_rows

        return suppress_oriented_rows(rows, iou_threshold)

    def compute_anchor_errors(self, student: Predictions, teacher: Predictions) -> Tensor:
        from qpipe.tasks.detection.losses import IOU_WEIGHT
        from qpipe.tasks.oriented_detection.overlap import compute_probabilistic_iou, create_oriented_boxes

        boxes = create_oriented_boxes(student.boxes, student.extras).float()
        teacher_boxes = create_oriented_boxes(teacher.boxes, teacher.extras).float()
        # ProbIoU does not depend on the angle of a square.
        angle_errors = (2 * (boxes[..., 4] - teacher_boxes[..., 4])).sin().square()
        return IOU_WEIGHT * (1 - compute_probabilistic_iou(boxes, teacher_boxes)) + angle_errors

    def split_extras(self, extras: Tensor) -> list[Tensor]:
        import torch

        # An angle near 0 has no meaningful relative error, and its unit vector has.
        return [torch.cat([extras.cos(), extras.sin()], 2)]

    def match_geometries(
        self, detections: NDArray[np.float32], outputs: Outputs, batch: Batch, index: int, label: BoxLabel
    ) -> Record:
        if self.options.protocol == "yolo":
            detections = detections[detections[:, 4] > _YOLO_SCORE_THRESHOLD]
        rectangles = [fit_rectangle(region.get_vertices()) for region in self.get_scored_geometries(batch, index)]
        object_boxes = np.array(rectangles).reshape(-1, 5)

        def compute_overlaps(rows: NDArray[np.float32]) -> NDArray[np.float64]:
            return compute_oriented_ious(convert_detections(rows), object_boxes, label.crowd)

        image_area = batch.image_areas[index].numpy()
        return create_record(detections, image_area, ignore_missing_regions(label), compute_overlaps)

    def draw_detections(
        self, detections: NDArray[np.float32], outputs: Outputs, batch: Batch, size: tuple[int, int]
    ) -> Drawing:
        overlay = Image.new("RGBA", size)
        canvas = ImageDraw.Draw(overlay)
        captions = []
        for row, input_corners in zip(detections, get_corners(convert_detections(detections)), strict=True):
            corners = map_to_image(input_corners, batch.image_areas[0].numpy(), size).clip(-max(size), 2 * max(size))
            colour = get_object_colour(int(row[5]))
            canvas.polygon(corners.flatten().tolist(), outline=colour, width=_DRAWN_LINE_PIXELS)
            left, top = corners[corners[:, 1].argmin()].round(1).tolist()
            captions.append((left, top, 0.0, 0.0, self.describe_detection(row)))  # a box without area shows its text
        return Drawing(boxes=captions, overlay=overlay)
