"""Pose estimation: a box and N keypoints for each object.

Output roles, one of:
    cxcywh_scores_keypoints: [B, 4 + C + N * D, A].
    selected_boxes_keypoints: [B, rows, 6 + N * D] as x1, y1, x2, y2, score, class and keypoints; scored without NMS.

A keypoint is x, y in input pixels, and with D = 3 its visibility in 0..1. `task_options["keypoint_shape"]` is [N, D].
Without it, scoring takes N from the labels, and distillation treats an even number of values as coordinates.

Targets are those of detection, and `keypoints`: [B, M, N, 3] as x, y in input pixels and visibility, whatever D is.
The visibility is 0 for padding, and for a keypoint that is not labelled or lies outside the input.

See `qpipe.tasks.detection` for the training-only roles and for the other `task_options`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from qpipe._utils.errors import QpipeError
from qpipe.data import demo
from qpipe.data.dataset import Sample
from qpipe.data.geometry import Keypoints
from qpipe.data.labels import BoxLabel, KeypointLabel
from qpipe.tasks.detection import Detection
from qpipe.tasks.detection.examples import Objects, map_to_image, scale_boxes
from qpipe.tasks.detection.extension import GeometryDetection, get_object_colour
from qpipe.tasks.detection.matching import Record, compute_box_ious, create_record
from qpipe.tasks.pose_estimation.similarity import compute_similarities
from qpipe.tasks.registry import register_task
from qpipe.tasks.task import Drawing, Metric, Outputs, Shape

if TYPE_CHECKING:
    from torch import Tensor

    from qpipe.tasks.detection.decoding import Predictions
    from qpipe.tasks.loading import Batch

_MIN_DRAWN_VISIBILITY = 0.5
_DRAWN_RADIUS_PIXELS = 2.5


@register_task("pose_estimation")
class Pose(GeometryDetection):
    """Detections are matched to objects by object keypoint similarity."""

    dense_role = "cxcywh_scores_keypoints"
    selected_role = "selected_boxes_keypoints"
    role_sets = (frozenset({dense_role}), frozenset({selected_role}))
    label_type = KeypointLabel
    metrics = (Metric("pose_map", "pose mAP"), Metric("pose_map50", "pose mAP50"), *Detection.metrics)
    target_key = "keypoints"
    _labelled_keypoint_count = 0  # of the data, once a label is loaded; a batch of backgrounds has it too

    @classmethod
    def list_extra_column_counts(cls, shapes: Mapping[str, Shape]) -> list[int]:
        return [count for count in range(2, shapes[cls.dense_role][1] - 4) if count % 2 == 0 or count % 3 == 0]

    @classmethod
    def write_demo_dataset(cls, directory: Path) -> str:
        demo.write_keypoint_dataset(directory)
        return "yolo"

    def load_label(self, sample: Sample, image: Image.Image) -> Objects:
        label: KeypointLabel | None = self.get_label(sample)
        if label:
            self._labelled_keypoint_count = label.keypoints.shape[1]
        shape = self.options.keypoint_shape
        if label and shape and shape[0] != self._labelled_keypoint_count:
            raise QpipeError(f"The model has {shape[0]} keypoints, and the data has {self._labelled_keypoint_count}.")
        return super().load_label(sample, image)

    def list_geometries(self, label: KeypointLabel) -> list[Keypoints]:
        return [Keypoints(points, label.flip_indices) for points in label.keypoints]

    def can_flip(self, objects: Objects) -> bool:
        return all(keypoints.flip_indices for keypoints in objects.geometries)

    def collate_geometries(self, labels: Sequence[Objects], max_count: int) -> NDArray[np.float32]:
        shape = self.options.keypoint_shape
        keypoint_count = shape[0] if shape else self._labelled_keypoint_count
        target = np.zeros((len(labels), max_count, keypoint_count, 3), np.float32)
        for index, objects in enumerate(labels):
            for row, keypoints in enumerate(objects.geometries):
                target[index, row] = keypoints.points
        is_inside = ((target[..., :2] >= 0) & (target[..., :2] <= self.preprocessing.size[::-1])).all(3)
        target[..., 2] *= is_inside
        return target

    def read_target_geometries(self, target: NDArray[Any], rows: NDArray[np.intp], batch: Batch) -> list[Keypoints]:
        return [Keypoints(points) for points in target[rows]]

    def compute_anchor_errors(self, student: Predictions, teacher: Predictions) -> Tensor:
        from qpipe.tasks.pose_estimation.losses import compute_keypoint_errors

        has_visibility = self._has_visibility(teacher.extras.shape[2])
        keypoint_errors = compute_keypoint_errors(student.extras, teacher.extras, teacher.boxes, has_visibility)
        return super().compute_anchor_errors(student, teacher) + keypoint_errors

    def split_extras(self, extras: Tensor) -> list[Tensor]:
        if not self._has_visibility(extras.shape[2]):
            return [extras]
        points = extras.unflatten(2, (-1, 3))
        return [points[..., :2].flatten(2), points[..., 2]]

    def match_geometries(
        self, detections: NDArray[np.float32], outputs: Outputs, batch: Batch, index: int, label: BoxLabel
    ) -> Record:
        image_area = batch.image_areas[index].numpy()
        keypoint_count = batch.targets[self.target_key].shape[2]
        geometries = self.get_scored_geometries(batch, index)
        object_points = np.array([keypoints.points for keypoints in geometries]).reshape(-1, keypoint_count, 3)
        object_boxes = scale_boxes(label.boxes, image_area)
        box_areas = (object_boxes[:, 2:] - object_boxes[:, :2]).prod(1)
        # COCO ignores an object without labelled keypoints, and with it a detection of its box.
        is_ignored = ~(object_points[..., 2] > 0).any(1) & (label.ignored | (self.options.protocol == "coco"))

        def compute_overlaps(rows: NDArray[np.float32]) -> NDArray[np.float64]:
            points = _reshape_keypoints(rows, keypoint_count)[..., :2]
            box_ious = compute_box_ious(rows[:, :4], object_boxes, label.crowd)
            return np.where(is_ignored, box_ious, compute_similarities(points, object_points, box_areas))

        scored_label = replace(label, difficult=label.difficult | is_ignored)
        return create_record(detections, image_area, scored_label, compute_overlaps)

    def find_label_problem(self, labels: Sequence[KeypointLabel]) -> str | None:
        if any(label.keypoints[..., 2].any() for label in labels):
            return None
        return "No validation object has a labelled keypoint, so pose_map means nothing. Check data.val."

    def draw_detections(
        self, detections: NDArray[np.float32], outputs: Outputs, batch: Batch, size: tuple[int, int]
    ) -> Drawing:
        overlay = Image.new("RGBA", size)
        canvas = ImageDraw.Draw(overlay)
        for points in _reshape_keypoints(detections, batch.targets[self.target_key].shape[2]):
            positions = map_to_image(points[:, :2], batch.image_areas[0].numpy(), size)
            for index in np.flatnonzero((points[:, 2:] >= _MIN_DRAWN_VISIBILITY).all(1)).tolist():
                canvas.circle(positions[index].tolist(), _DRAWN_RADIUS_PIXELS, get_object_colour(index))
        return replace(super().draw_detections(detections, outputs, batch, size), overlay=overlay)

    def _has_visibility(self, value_count: int) -> bool:
        """Return whether every third of an anchor's `value_count` keypoint values is known to be a visibility."""
        shape = self.options.keypoint_shape
        return shape[1] == 3 if shape else value_count % 2 == 1


def _reshape_keypoints(detections: NDArray[np.float32], keypoint_count: int) -> NDArray[np.float32]:
    """Return the keypoints [detections, keypoint_count, 2 or 3] of the rows `detections`."""
    value_count = detections.shape[1] - 6
    if value_count not in (2 * keypoint_count, 3 * keypoint_count):
        raise QpipeError(
            f"The data has {keypoint_count} keypoints, but the model gives {value_count} values for each object, "
            "which is not 2 or 3 for each. Check model.classes and the data's keypoints."
        )
    return detections[:, 6:].reshape(len(detections), keypoint_count, value_count // keypoint_count)
