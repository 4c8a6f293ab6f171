"""The detection task: its mAP, output layouts, losses and anchor assignment."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from faster_coco_eval import COCO, COCOeval_faster
from torchvision.ops import box_convert, complete_box_iou_loss

from qpipe.data.dataset import Sample
from qpipe.data.labels import BoxLabel
from qpipe.ir.signature import ModelSignature, Suppression
from qpipe.tasks.detection import Detection, assignment
from qpipe.tasks.detection.assignment import assign_anchors
from qpipe.tasks.detection.losses import compute_iou_loss
from qpipe.tasks.detection.matching import create_record
from qpipe.tasks.loading import Batch
from qpipe.tasks.task import Task

SIGNATURE = ModelSignature(inputs=(), outputs=(), arguments={}, positional=(), results=None, classes=("a", "b"))
DETECTION = Detection(SIGNATURE)
LETTERBOXED_AREA = (0.0, 20, 100, 80)
TRUE_BOX = torch.tensor([[10.0, 26, 50, 50]])  # in input pixels
FRACTIONAL_BOX = (0.1, 0.1, 0.5, 0.5)  # the same box in LETTERBOXED_AREA


def create_label(boxes, classes=1, crowd=False, difficult=False):
    columns = [np.broadcast_to(values, len(boxes)) for values in (classes, crowd, difficult)]
    return BoxLabel(columns[0].astype(np.int64), np.array(boxes, np.float32).reshape(-1, 4), *columns[1:])


def score_image(boxes, scores, label=None, image_area=LETTERBOXED_AREA, task=DETECTION):
    batch = Batch([], None, torch.tensor([image_area]), [Sample(Path("a"), label or create_label([FRACTIONAL_BOX]))])
    outputs = {"boxes": boxes[None], "scores": torch.as_tensor(scores)[None]}
    return task.compute_metrics(task.create_records(outputs, batch))


def score_grid(object_count, detected_count, task=DETECTION):
    """Score an image with a grid of objects, of which the first `detected_count` are detected exactly."""
    corners = 8 * torch.cartesian_prod(torch.arange(128.0), torch.arange(128.0))[:object_count]
    boxes = torch.cat([corners, corners + 6], 1)
    scores = torch.zeros(object_count, 2)
    scores[:detected_count, 1] = torch.linspace(0.9, 0.5, detected_count)
    return score_image(boxes, scores, create_label((boxes / 1024).numpy()), (0.0, 0, 1024, 1024), task)["map"]


def create_random_images(seed):
    """Return detections and labels with ties in score and IoU, crowds, empty images and over 100 detections."""
    random = np.random.default_rng(seed)
    images = []
    for _ in range(12):
        object_count = random.integers(0, 9)
        corners = 4 * random.integers(0, 16, (object_count + 1, 2))
        boxes = np.concatenate([corners, corners + 4 * random.integers(2, 12, corners.shape)], 1)
        classes = random.integers(0, 4, object_count + 1)
        indices = random.integers(0, object_count + 1, random.choice([0, 5, 30, 300]))
        detected_boxes = (boxes[indices] + random.integers(-3, 4, (len(indices), 4))).clip(0, 128)
        is_wrong = random.random(len(indices)) < 0.2
        detected_classes = np.where(is_wrong, random.integers(0, 5, len(indices)), classes[indices])
        scores = random.integers(1, 32, len(indices)) / 32
        detections = np.column_stack([detected_boxes, scores, detected_classes]).astype(np.float32)
        crowd = random.random(object_count) < 0.15
        images.append((detections, create_label(boxes[:-1] / 128, classes[:-1], crowd)))
    return images


def create_records(images):
    return [create_record(detections, np.array([0, 0, 128, 128], np.float32), label) for detections, label in images]


def score_with_coco_library(images):
    objects = []
    detections = []

    def add_annotation(annotations, image_id, box, class_index, **fields):
        left, top, right, bottom = map(float, box)
        fields["bbox"] = [left, top, right - left, bottom - top]
        fields["area"] = (right - left) * (bottom - top)
        annotations.append(dict(id=len(annotations) + 1, image_id=image_id, category_id=int(class_index) + 1, **fields))

    for image_id, (rows, label) in enumerate(images, 1):
        for box, class_index, is_crowd in zip(label.boxes * 128, label.classes, label.crowd, strict=True):
            add_annotation(objects, image_id, box, class_index, iscrowd=int(is_crowd))
        for row in rows:
            add_annotation(detections, image_id, row[:4], row[5], score=float(row[4]))
    header = {
        "images": [{"id": index + 1} for index in range(len(images))],
        "categories": [{"id": index + 1} for index in range(5)],
    }
    datasets = [COCO({**header, "annotations": annotations}) for annotations in (objects, detections)]
    evaluation = COCOeval_faster(*datasets, "bbox", print_function=lambda *_: None)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return {"map": evaluation.stats[0], "map50": evaluation.stats[1]}


@pytest.mark.parametrize("seed", range(12))
def test_map_agrees_with_the_coco_library(seed):
    images = create_random_images(seed)
    records = json.loads(json.dumps(create_records(images)))
    assert DETECTION.compute_metrics(records) == pytest.approx(score_with_coco_library(images), abs=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_the_jackknife_from_matches_equals_rescoring(seed):
    records = create_records(create_random_images(seed))
    expected = Task.compute_jackknife_metrics(DETECTION, records, 5)
    assert DETECTION.compute_jackknife_metrics(records, 5) == [pytest.approx(metrics) for metrics in expected]


def test_map_undoes_the_letterbox():
    wider_box = TRUE_BOX + torch.tensor([0, 0, 9, 0])
    assert score_image(TRUE_BOX, [[0.1, 0.9]]) == pytest.approx({"map": 1, "map50": 1})
    assert score_image(wider_box, [[0.1, 0.9]]) == pytest.approx({"map": 0.7, "map50": 1})
    assert score_image(TRUE_BOX, [[0.9, 0.1]])["map"] == 0


def test_no_detections_score_zero():
    assert score_image(TRUE_BOX, [[0.0, 0.0]]) == {"map": 0, "map50": 0}


@pytest.mark.parametrize("object_count", [300, 5000])
def test_detection_limits_follow_the_number_of_objects(object_count):
    assert score_grid(object_count, object_count) == pytest.approx(1)
    assert score_grid(object_count, object_count // 3) == pytest.approx(1 / 3, abs=0.01)


def test_a_baseline_shares_only_a_detection_limit_that_the_user_lowered():
    def create_task(**settings):
        return Detection(SIGNATURE.replace(suppression=Suppression(**settings)))

    assert score_grid(600, 600, create_task()) == pytest.approx(1)
    assert score_grid(600, 600, create_task(max_detections=60)) == pytest.approx(0.1, abs=0.01)


def test_small_detections_are_ignored_inside_a_crowd_but_not_inside_a_difficult_object():
    small_boxes = torch.tensor([[62.0 + 7 * index, 60, 67 + 7 * index, 70] for index in range(5)])
    boxes = torch.cat([TRUE_BOX, small_boxes])
    scores = [[0, 0.5]] + [[0, 0.9]] * 5
    objects = [FRACTIONAL_BOX, (0.6, 0.6, 1, 1)]
    assert score_image(boxes, scores, create_label(objects, crowd=[False, True]))["map50"] == pytest.approx(1)
    assert score_image(boxes, scores, create_label(objects, difficult=[False, True]))["map50"] == pytest.approx(1 / 6)


def test_a_difficult_object_absorbs_one_detection():
    label = create_label([(0, 0, 0.25, 0.25), (0.5, 0.5, 1, 1)], difficult=[False, True])
    detections = np.array([[0, 0, 32, 32, 0.5, 1], [64, 64, 128, 128, 0.9, 1], [64, 64, 128, 128, 0.8, 1]], np.float32)
    scores = [DETECTION.compute_metrics(create_records([(detections[:count], label)]))["map"] for count in (1, 2, 3)]
    assert scores == pytest.approx([1, 1, 0.5])


def test_confusions_pair_each_object_with_its_best_detection():
    label = create_label([(0, 0, 0.25, 0.25), (0.5, 0.5, 1, 1)], classes=[0, 1])
    detections = np.array([[0, 0, 32, 32, 0.2, 0], [0, 0, 32, 32, 0.9, 1]], np.float32)
    assert DETECTION.count_confusions(create_records([(detections, label)])) == {(0, 1): 1}


def test_an_augmented_batch_is_scored_against_its_targets():
    moved_box = TRUE_BOX + 30
    targets = {"boxes": torch.cat([moved_box, torch.zeros(1, 4)])[None], "labels": torch.tensor([[1, -1]])}
    samples = [Sample(Path("a"), create_label([FRACTIONAL_BOX]))]
    batch = Batch([], targets, torch.tensor([[0.0, 0, 100, 100]]), samples, is_augmented=True)
    records = DETECTION.create_records({"boxes": moved_box[None], "scores": torch.tensor([[[0, 0.9]]])}, batch)
    assert DETECTION.compute_metrics(records)["map"] == pytest.approx(1)


def test_every_layout_decodes_to_the_same_boxes():
    boxes = TRUE_BOX.repeat(1, 9, 1)
    scores = torch.rand(1, 9, 2)
    centre_boxes = box_convert(boxes, "xyxy", "cxcywh")
    for outputs in (
        {"cxcywh_scores": torch.cat([centre_boxes, scores], 2).transpose(1, 2)},
        {"cxcywh_objectness_scores": torch.cat([centre_boxes, torch.full((1, 9, 1), 0.5), 2 * scores], 2)},
    ):
        torch.testing.assert_close(DETECTION.decode_outputs(outputs), (boxes, scores))


def test_the_distillation_loss_is_zero_only_for_the_teachers_outputs():
    teacher = {"boxes": TRUE_BOX[None], "scores": torch.tensor([[[0.0, 0.8]]])}
    assert DETECTION.compute_distillation_loss(teacher, teacher) == pytest.approx(0, abs=1e-4)
    assert DETECTION.compute_distillation_loss(teacher | {"boxes": TRUE_BOX[None] + 3}, teacher) > 0.1
    assert DETECTION.compute_distillation_loss(teacher | {"scores": torch.tensor([[[0.3, 0.8]]])}, teacher) > 0.1


def test_teacher_scores_of_zero_and_one_give_finite_gradients():
    scores = torch.tensor([[[0.3, 0.3]]], requires_grad=True)
    teacher = {"boxes": TRUE_BOX[None], "scores": torch.tensor([[[0.0, 1.0]]])}
    DETECTION.compute_distillation_loss(teacher | {"scores": scores}, teacher).backward()
    assert scores.grad.sign().flatten().tolist() == [1, -1]


def create_anchor_grid():
    points = torch.cartesian_prod(*[torch.arange(4.0, 64, 8)] * 2)
    return torch.nn.functional.pad(points, (0, 1), value=8), torch.cat([points - 6, points + 6], 1)


def test_a_tiny_object_between_anchors_is_assigned():
    anchors, boxes = create_anchor_grid()
    true_boxes = torch.tensor([[[7.0, 7, 9, 9], [30, 30, 60, 60], [0, 0, 0, 0]]])
    labels = torch.tensor([[0, 1, -1]])
    (indices,), (quality,) = assign_anchors(boxes[None], torch.full((1, 64, 2), 0.01), anchors, true_boxes, labels)
    assert (quality > 0).any(1).tolist() == [True, True, False]
    assert (anchors[indices[1, quality[1] > 0], :2] > 30).all()


def test_an_anchor_is_assigned_to_one_of_two_equal_objects():
    anchors = torch.tensor([[20.0, 30, 8], [40, 30, 8]])
    boxes = TRUE_BOX.repeat(1, 2, 1)
    _, quality = assign_anchors(boxes, torch.full((1, 2, 2), 0.5), anchors, boxes, torch.tensor([[0, 1]]))
    assert (quality > 0).sum() == 2


def test_splitting_a_batch_does_not_change_the_assignment(monkeypatch):
    anchors, boxes = create_anchor_grid()
    corners = 30 * torch.rand(3, 4, 2)
    true_boxes = torch.cat([corners, corners + 25], 2)
    arguments = (boxes.repeat(3, 1, 1), torch.rand(3, 64, 2), anchors, true_boxes, torch.randint(-1, 2, (3, 4)))
    expected = assign_anchors(*arguments)
    monkeypatch.setattr(assignment, "_MAX_PAIR_COUNT", 1)
    torch.testing.assert_close(assign_anchors(*arguments), expected)


def test_the_box_loss_equals_torchvisions():
    corners = torch.rand(2, 50, 2) * 20
    boxes, true_boxes = torch.cat([corners, corners + 1 + torch.rand(2, 50, 2) * 20], 2)
    expected = complete_box_iou_loss(boxes, true_boxes)
    torch.testing.assert_close(compute_iou_loss(boxes, true_boxes), expected, atol=1e-4, rtol=1e-4)
