"""Object detection, and the base of the tasks that add a mask, keypoints or an angle to each box.

Output roles:
    boxes: [B, A, 4] as x1, y1, x2, y2 in input pixels.
    scores: [B, A, C] in 0..1.
    cxcywh_scores: [B, A, 4 + C] or [B, 4 + C, A].
    cxcywh_objectness_scores: [B, A, 5 + C] or [B, 5 + C, A].
    selected_boxes: [B, N, 6] as x1, y1, x2, y2, score, class. These are final, and are scored without NMS.

Roles that only feed the loss:
    class_logits: [B, A, C], the scores before the sigmoid.
    side_logits: [B, A, 4, bins], a distribution over each side's distance from its anchor, in strides.
    anchors: [A, 3] as x, y, stride.
    candidates: [B, 4 + C + E, A], from which a `selected_*` output was selected; distillation compares these. The
        boxes and the E extra values (coefficients, keypoints or angle) have the same form as in the selected rows.
    source_*: Any tensor that the source's own loss needs. Every task allows these.

Targets are `boxes` [B, M, 4] as x1, y1, x2, y2 in input pixels and `labels` [B, M], padded with the label -1.

`ModelSignature.task_options` holds the fields of `options.DetectionOptions`. A source whose scores are to agree with
a YOLO validator sets `signature.replace(task_options={**options.YOLO_SCORING_OPTIONS})`, and for pose adds
`"keypoint_shape": [N, D]`.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from qpipe._utils.errors import QpipeError
from qpipe.data import demo
from qpipe.data.dataset import Sample
from qpipe.data.labels import BoxLabel
from qpipe.data.settings import Augmentation
from qpipe.ir.signature import Suppression
from qpipe.tasks.detection import examples
from qpipe.tasks.detection.coco_map import RankedDetections
from qpipe.tasks.detection.matching import Record, create_record
from qpipe.tasks.detection.options import DetectionOptions
from qpipe.tasks.registry import map_outputs_by_role, register_task
from qpipe.tasks.task import AnnotatedImage, Drawing, Metric, Outputs, Shape, Task, TrainingDefaults

if TYPE_CHECKING:
    from torch import Tensor

    from qpipe.tasks.detection.decoding import Predictions
    from qpipe.tasks.loading import Batch

_NON_CLASS_COLUMN_COUNTS = {"cxcywh_scores": 4, "cxcywh_objectness_scores": 5}
_LABEL_LOSS_ROLES = frozenset({"class_logits", "side_logits", "anchors"})
_NEGLIGIBLE_SCORE = 1e-3  # runtimes approximate the sigmoid, so the ratio of smaller scores means nothing
_MIN_DRAWN_SCORE = 0.25
_MAX_DRAWN_BOX_COUNT = 40


class Detection(Task):
    """A box, a class and a score for each object.

    Attributes:
        dense_role: The role of an output with a prediction for every anchor.
        selected_role: The role of an output whose rows are final.
        selected_box_format: torchvision's name for the form of that output's boxes, and of those of `candidates`.
    """

    dense_role: ClassVar[str] = "cxcywh_scores"
    selected_role: ClassVar[str] = "selected_boxes"
    selected_box_format: ClassVar[str] = "xyxy"
    label_type: ClassVar[type[BoxLabel]] = BoxLabel
    metrics: ClassVar[tuple[Metric, ...]] = (Metric("map", "mAP"), Metric("map50", "mAP50"))
    role_sets: ClassVar[tuple[frozenset[str], ...]] = (
        frozenset({"boxes", "scores"}),
        *(frozenset({role}) for role in (*_NON_CLASS_COLUMN_COUNTS, selected_role)),
    )
    training_roles = _LABEL_LOSS_ROLES | {"candidates"}
    default_preprocessing = {"resize": "letterbox"}
    training_defaults = TrainingDefaults(epoch_range=(15, 40), learning_rate=4e-3, batch_size=8)
    jackknife_group_count = 32

    @cached_property
    def options(self) -> DetectionOptions:
        return DetectionOptions.parse(self.signature.task_options, "task_options")

    @classmethod
    def infer_roles(cls, shapes: Sequence[Shape]) -> list[str] | None:
        is_pair = [len(shape) for shape in shapes] == [3, 3] and shapes[0][2] == 4 and shapes[1][2] != 4
        return ["boxes", "scores"] if is_pair and frozenset({"boxes", "scores"}) in cls.role_sets else None

    @classmethod
    def count_classes(cls, shapes: Mapping[str, Shape]) -> list[int]:
        for role, column_count in _NON_CLASS_COLUMN_COUNTS.items():
            if role in shapes:  # either axis may hold the classes
                return [size - column_count for size in shapes[role][1:]]
        if "scores" in shapes:
            return [shapes["scores"][-1]]
        if cls.selected_role in shapes:
            extra_count = shapes[cls.selected_role][2] - 6
            return [shapes["candidates"][1] - 4 - extra_count] if "candidates" in shapes else []
        return [shapes[cls.dense_role][1] - 4 - extra_count for extra_count in cls.list_extra_column_counts(shapes)]

    @classmethod
    def list_extra_column_counts(cls, shapes: Mapping[str, Shape]) -> list[int]:
        """Return the numbers of values that may follow the scores in the output with `dense_role`."""
        return [0]

    @classmethod
    def write_demo_dataset(cls, directory: Path) -> str:
        demo.write_box_dataset(directory)
        return "yolo"

    def load_label(self, sample: Sample, image: Image.Image) -> examples.Objects:
        return examples.select_objects(self.get_label(sample))

    def crop_label(self, label: examples.Objects, image_area: NDArray[np.float32]) -> examples.Objects:
        return examples.scale_objects(label, image_area)

    def augment_example(
        self,
        example: AnnotatedImage,
        draw_example: Callable[[], AnnotatedImage],
        augmentation: Augmentation,
        random: np.random.Generator,
    ) -> AnnotatedImage:
        tiles = [example]
        if random.random() < augmentation.mosaic:
            tiles += [draw_example() for _ in range(3)]
        if not all(self.can_flip(tile.label) for tile in tiles):
            augmentation = augmentation.model_copy(update={"flip": 0.0})
        return examples.augment_tiles(tiles, self.preprocessing.size, augmentation, random)

    def can_flip(self, objects: examples.Objects) -> bool:
        """Return whether the labels of a mirror image of `objects` are known."""
        return True

    def collate_labels(self, labels: Sequence[examples.Objects]) -> dict[str, Tensor]:
        import torch

        boxes, classes = examples.pad_objects(labels)
        return {"boxes": torch.from_numpy(boxes), "labels": torch.from_numpy(classes)}

    def convert_user_labels(self, labels: Any) -> dict[str, Tensor]:
        """Accept padded targets, or torchvision's list with a dict of `boxes` and `labels` for each image."""
        images = [labels] if isinstance(labels, Mapping) else labels
        if not all(isinstance(image, Mapping) and {"boxes", "labels"} <= image.keys() for image in images):
            raise QpipeError(
                "A detector's labels must be a dict of `boxes` [batch, objects, 4] in input pixels and `labels` "
                "[batch, objects], padded with -1, or a list with one such dict for each image."
            )
        if isinstance(labels, Mapping):
            return {"boxes": labels["boxes"].float(), "labels": labels["labels"].long()}
        objects = [
            examples.Objects(image["boxes"].reshape(-1, 4).numpy(force=True), image["labels"].numpy(force=True))
            for image in images
        ]
        return self.collate_labels(objects)

    def decode_outputs(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Return corner boxes [B, A, 4] and scores [B, A, C], whichever layout the model has."""
        from qpipe.tasks.detection.decoding import decode_outputs

        return decode_outputs(outputs, len(self.signature.classes or ()))

    def decode_dense_outputs(self, outputs: Outputs) -> Predictions:
        """Return the predictions of a model without a selected output."""
        from qpipe.tasks.detection.decoding import Predictions

        boxes, scores = self.decode_outputs(outputs)
        return Predictions(boxes, scores, boxes[..., :0])

    def decode_predictions(self, outputs: Outputs) -> Predictions | None:
        """Return the prediction for every anchor, or None if `outputs` only has selected rows."""
        from qpipe.tasks.detection.decoding import split_channels

        if self.selected_role not in outputs:
            return self.decode_dense_outputs(outputs)
        if "candidates" not in outputs:
            return None
        (class_count,) = self.count_classes({role: outputs[role].shape for role in (self.selected_role, "candidates")})
        return split_channels(outputs["candidates"], class_count, self.selected_box_format)

    def extract_detections(self, outputs: Outputs, object_counts: Sequence[int]) -> list[Tensor]:
        """Return each image's rows of x1, y1, x2, y2, score, class and extra values, by descending score.

        Args:
            outputs: The dense, selected or suppressed outputs for one batch.
            object_counts: The number of labelled objects in each image. Many objects raise the limit on detections.
        """
        from qpipe.tasks.detection import decoding, selection

        detections = decoding.split_suppressed_outputs(outputs, len(object_counts))
        if detections is not None:
            return detections
        if self.selected_role in outputs:
            images = decoding.convert_selected_rows(outputs[self.selected_role], self.selected_box_format).cpu()
            min_score = selection.SCORING_SUPPRESSION.score_threshold
            detections = [rows[rows[:, 4] > min_score] for rows in images[: len(object_counts)]]
            return [rows[rows[:, 4].argsort(descending=True, stable=True)] for rows in detections]

        boxes, scores, extras = self.decode_dense_outputs(outputs)
        # An embedded NMS keeps the best class of each box, and its baseline is scored in the same way.
        multi_label = self.options.multi_label and not self.signature.suppression
        detections = []
        for index, count in enumerate(object_counts):
            suppression = selection.get_suppression(self.signature.suppression, self.options.iou_threshold, count)
            detections.append(
                selection.select_detections(
                    boxes[index], scores[index], extras[index], suppression, multi_label, self.suppress_rows
                )
            )
        return detections

    def suppress_rows(self, rows: Tensor, iou_threshold: float) -> Tensor:
        """Return the indices of the `rows` that NMS keeps. They are sorted by descending score."""
        from qpipe.tasks.detection.selection import suppress_upright_rows

        return suppress_upright_rows(rows, iou_threshold)

    def compute_loss(self, outputs: Outputs, batch: Batch) -> Tensor | None:
        """Return the loss of a dense output of boxes alone. A model with any other head needs its source's loss."""
        from qpipe.tasks.detection.losses import compute_label_loss

        has_plain_boxes = not outputs.keys().isdisjoint({"boxes", *_NON_CLASS_COLUMN_COUNTS})
        if not has_plain_boxes or not outputs.keys() >= _LABEL_LOSS_ROLES:
            return None
        return compute_label_loss(*self.decode_outputs(outputs), outputs, batch.targets)

    def compute_distillation_loss(self, student: Outputs, teacher: Outputs) -> Tensor:
        from qpipe.tasks.detection import losses

        predictions = self.decode_predictions(student)
        teacher_predictions = self.decode_predictions(teacher)
        if predictions is None or teacher_predictions is None:
            return losses.compute_relative_squared_error(self._split_outputs(student), self._split_outputs(teacher))
        anchor_errors = self.compute_anchor_errors(predictions, teacher_predictions)
        return losses.compute_distillation_loss(predictions.scores, teacher_predictions.scores, anchor_errors)

    def compute_anchor_errors(self, student: Predictions, teacher: Predictions) -> Tensor:
        """Return the student's error at each anchor [B, A], apart from its scores."""
        from qpipe.tasks.detection.losses import IOU_WEIGHT, compute_iou_loss

        return IOU_WEIGHT * compute_iou_loss(student.boxes, teacher.boxes)

    def create_records(self, outputs: Outputs, batch: Batch) -> list[Record]:
        labels = [self.get_scored_label(batch, index) for index in range(len(batch.samples))]
        detections = self.extract_detections(outputs, [len(label.classes) for label in labels])
        return [
            self.create_image_record(detections[index].float().numpy(force=True), outputs, batch, index, label)
            for index, label in enumerate(labels)
        ]

    def create_image_record(
        self, detections: NDArray[np.float32], outputs: Outputs, batch: Batch, index: int, label: BoxLabel
    ) -> Record:
        """Return the record of image `index` of `batch`, for its rows `detections` and its scored `label`."""
        return create_record(detections, batch.image_areas[index].numpy(), label)

    def get_scored_label(self, batch: Batch, index: int) -> BoxLabel:
        """Prefer the sample's own label, which has the ignored objects too. A user's loader only gives targets."""
        label: BoxLabel | None = self.get_label(batch.samples[index])
        if label and not batch.is_augmented:
            return label
        boxes = batch.targets["boxes"][index].numpy(force=True)
        classes = batch.targets["labels"][index].numpy(force=True)
        return examples.create_label(examples.Objects(boxes, classes), batch.image_areas[index].numpy())

    def compute_metrics(self, records: Sequence[Record]) -> dict[str, float]:
        return self.score_subsets(records, [None])[0]

    def compute_jackknife_metrics(self, records: Sequence[Record], group_count: int) -> list[dict[str, float]]:
        groups = np.arange(len(records)) % group_count
        return self.score_subsets(records, [groups != group for group in range(group_count)])

    def score_subsets(
        self, records: Sequence[Record], subsets: Sequence[NDArray[np.bool_] | None]
    ) -> list[dict[str, float]]:
        """Return the metrics of each of `subsets`, which is a flag for each of `records`, or None for all."""
        detections = RankedDetections(records)
        return [detections.compute_metrics(subset) for subset in subsets]

    def count_confusions(self, records: Sequence[Record]) -> Counter[tuple[int, int]]:
        return Counter((expected, predicted) for record in records for expected, predicted in record["confusions"])

    def compute_chance_score(self, records: Sequence[Record]) -> float:
        return 0.0

    def get_comparable_outputs(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._split_outputs(map_outputs_by_role(self.signature, tensors))

    def split_extras(self, extras: Tensor) -> list[Tensor]:
        """Return the extra values [B, A, E] split so that no tensor mixes units."""
        return [extras] if extras.shape[2] else []

    def _split_outputs(self, outputs: Outputs) -> list[Tensor]:
        from qpipe.tasks.detection.decoding import convert_selected_rows, remove_row_order

        if self.selected_role not in outputs:
            boxes, scores, extras = self.decode_dense_outputs(outputs)
            return [boxes, scores + _NEGLIGIBLE_SCORE, *self.split_extras(extras)]
        rows = convert_selected_rows(outputs[self.selected_role], self.selected_box_format)
        scores = rows[..., 4]
        class_numbers = rows[..., 5:6] + 1  # a relative error needs values away from 0
        column_groups = [rows[..., :4], class_numbers, *self.split_extras(rows[..., 6:])]
        return [scores.sort(1).values + _NEGLIGIBLE_SCORE, *remove_row_order(scores, column_groups)]

    def measure_disagreement(self, first_record: Record, second_record: Record) -> float:
        first_scores = [score for score in first_record["scores"] if score > _MIN_DRAWN_SCORE]
        second_scores = [score for score in second_record["scores"] if score > _MIN_DRAWN_SCORE]
        return abs(len(first_scores) - len(second_scores)) + abs(sum(first_scores) - sum(second_scores))

    def draw_prediction(self, outputs: Outputs, batch: Batch, size: tuple[int, int]) -> Drawing:
        object_count = len(self.get_scored_label(batch, 0).classes)
        (detections,) = self.extract_detections(outputs, [object_count])
        is_drawn = (detections[:, 4] > _MIN_DRAWN_SCORE) & detections.isfinite().all(1)
        rows = detections[is_drawn].float().numpy(force=True)
        drawing = self.draw_detections(rows[:_MAX_DRAWN_BOX_COUNT], outputs, batch, size)
        return replace(drawing, caption=f"{len(rows)} detected, {object_count} labelled")

    def draw_detections(
        self, detections: NDArray[np.float32], outputs: Outputs, batch: Batch, size: tuple[int, int]
    ) -> Drawing:
        """Return the rows `detections` of the one image of `batch`, for that image scaled to `size`."""
        boxes = []
        for row in detections:
            corners = examples.map_to_image(row[:4].reshape(2, 2), batch.image_areas[0].numpy(), size)
            left, top, right, bottom = corners.clip(0, size).round(1).flatten().tolist()
            boxes.append((left, top, round(right - left, 1), round(bottom - top, 1), self.describe_detection(row)))
        return Drawing(boxes=boxes)

    def describe_detection(self, row: NDArray[np.float32]) -> str:
        """Return the class name and the score of `row`. A selected output does not imply that classes have names."""
        classes = self.signature.classes or ()
        class_index = int(row[5])
        name = classes[class_index] if 0 <= class_index < len(classes) else class_index
        return f"{name} {row[4]:.2f}"

    def get_suppressed_output_names(self, layout: str) -> tuple[str, ...]:
        from qpipe.tasks.detection.suppression import BATCH_OUTPUTS, FLAT_OUTPUTS

        if any(output.role == self.selected_role for output in self.signature.outputs):
            raise QpipeError(f"nms={layout} is not needed: the model's output is already selected. Unset nms.")
        return BATCH_OUTPUTS if layout == "batch" else FLAT_OUTPUTS

    def suppress_outputs(self, outputs: Outputs, layout: str, suppression: Suppression) -> list[Tensor]:
        from qpipe.tasks.detection.suppression import flatten_detections, suppress_boxes

        detections = suppress_boxes(*self.decode_outputs(outputs), suppression)
        return list(detections) if layout == "batch" else [flatten_detections(*detections[1:])]

    def count_unmatched_predictions(
        self, outputs: Outputs, other: Task, other_outputs: Outputs, image_count: int
    ) -> list[tuple[int, int]]:
        from qpipe.tasks.detection.suppression import count_unmatched_detections

        assert isinstance(other, Detection)
        own_detections = self.extract_detections(outputs, [0] * image_count)
        other_detections = other.extract_detections(other_outputs, [0] * image_count)
        pairs = zip(own_detections, other_detections, strict=True)
        return [counts for pair in pairs for counts in count_unmatched_detections(*pair)]


# Not a decorator: registering imports the other tasks, which need this class to exist.
register_task("detection")(Detection)
