"""Instance segmentation, pose and oriented boxes: their scores, augmentation, distillation and drawing."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from faster_coco_eval.core import mask as coco_mask
from torch.nn import functional
from torchvision.ops import box_convert

from qpipe._utils.errors import QpipeError
from qpipe.data import demo
from qpipe.data.dataset import Sample
from qpipe.data.geometry import Polygons
from qpipe.data.labels import KeypointLabel, RegionLabel
from qpipe.data.reading import read_dataset
from qpipe.data.settings import Augmentation, DataSettings
from qpipe.ir.equivalence import FLOAT_TOLERANCE, compute_relative_error
from qpipe.ir.signature import InputSpec, ModelSignature, OutputSpec
from qpipe.tasks.detection.options import YOLO_SCORING_OPTIONS
from qpipe.tasks.instance_segmentation import masks
from qpipe.tasks.loading import Batch, create_loader
from qpipe.tasks.oriented_detection.rectangles import compute_oriented_ious, fit_rectangle, get_corners
from qpipe.tasks.registry import find_task_by_roles, get_task, get_task_class

SIDE = 160
CLASS_COUNT = len(demo.CLASSES)
PROTOTYPE_COUNT = 16
GEOMETRY_TASKS = ("instance_segmentation", "pose_estimation", "oriented_detection")
ALL_TASKS = ("detection", *GEOMETRY_TASKS)


def create_task(name, is_selected=False, classes=demo.CLASSES, **options):
    task_class = get_task_class(name)
    roles = [task_class.selected_role if is_selected else task_class.dense_role]
    if name == "instance_segmentation":
        roles.append("mask_prototypes")
    signature = ModelSignature(
        inputs=[InputSpec(name="images", shape=(None, 3, SIDE, SIDE), dtype="float32", low=0, high=1)],
        outputs=[OutputSpec(name=role, role=role) for role in roles],
        arguments={},
        positional=(),
        results=None,
        task=find_task_by_roles(roles).name,
        task_options=options,
        preprocessing={"size": SIDE, "resize": "letterbox", "mean": [0], "std": [1]},
        classes=classes,
    )
    return get_task(signature)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    samples_by_task = {}
    writers = (
        demo.write_box_dataset,
        demo.write_polygon_dataset,
        demo.write_keypoint_dataset,
        demo.write_polygon_dataset,
    )
    for name, write_dataset in zip(ALL_TASKS, writers, strict=True):
        root = tmp_path_factory.mktemp(name)
        write_dataset(root, train=2, val=6)
        samples_by_task[name] = read_dataset(DataSettings.parse({"format": "yolo", "root": root})).val
    return samples_by_task


def load_batch(task, samples, augmentation=None):
    (batch,) = create_loader(samples, task.signature, len(samples), augmentation)
    return batch


def create_exact_outputs(task, batch):
    """Return outputs in the task's layout that predict the batch's targets, with one anchor for each object."""
    targets = batch.targets
    labels = targets["labels"]
    scores = torch.linspace(0.9, 0.6, labels.shape[1])[:, None] * (labels >= 0)[..., None]
    boxes = box_convert(targets["boxes"], "xyxy", "cxcywh")
    extras = boxes[..., :0]
    outputs = {}
    if "masks" in targets:
        numbers = torch.arange(1, PROTOTYPE_COUNT + 1)[:, None, None]
        outputs["mask_prototypes"] = 2.0 * (targets["masks"][:, None] == numbers) - 1
        extras = torch.eye(labels.shape[1], PROTOTYPE_COUNT).expand(len(labels), -1, -1)
    elif "keypoints" in targets:
        extras = torch.cat([targets["keypoints"][..., :2], targets["keypoints"][..., 2:] / 2.5], 3).flatten(2)
    elif "oriented_boxes" in targets:
        boxes, extras = targets["oriented_boxes"].split([4, 1], 2)
    class_scores = scores * functional.one_hot(labels.clamp_min(0), CLASS_COUNT)
    role = task.signature.outputs[0].role
    if role == task.dense_role:
        return {role: torch.cat([boxes, class_scores, extras], 2).mT, **outputs}
    boxes = box_convert(boxes, "cxcywh", task.selected_box_format)
    outputs["candidates"] = torch.cat([boxes, class_scores, extras], 2).mT
    return {role: torch.cat([boxes, scores, labels[..., None], extras], 2), **outputs}


def compute_scores(task, outputs, batch):
    return task.compute_metrics(json.loads(json.dumps(task.create_records(outputs, batch))))


@pytest.mark.parametrize("options", [{}, YOLO_SCORING_OPTIONS])
@pytest.mark.parametrize("is_selected", [False, True])
@pytest.mark.parametrize("name", ALL_TASKS)
def test_exact_predictions_score_1_and_are_drawn(samples, name, is_selected, options):
    task = create_task(name, is_selected, **options)
    batch = load_batch(task, samples[name])
    scores = compute_scores(task, create_exact_outputs(task, batch), batch)
    assert scores.keys() == {metric.name for metric in task.metrics}
    for metric_name, score in scores.items():  # the prototypes have a quarter of the masks' resolution
        assert score > (0.6 if metric_name == "mask_map" else 0.999)

    batch = load_batch(task, samples[name][:1])
    drawing = task.draw_prediction(create_exact_outputs(task, batch), batch, (320, 320))
    assert len(drawing.boxes) == len(batch.samples[0].label.classes)
    if name != "detection":
        assert drawing.overlay.size == (320, 320)
        drawn_box = np.array(drawing.overlay.getchannel("A").getbbox())
        boxes = 320 * batch.samples[0].label.boxes
        assert drawn_box[[0, 2]] == pytest.approx([boxes[:, 0].min(), boxes[:, 2].max()], abs=35)


@pytest.mark.parametrize("name", GEOMETRY_TASKS)
def test_wrong_geometries_lower_only_their_own_score(samples, name):
    task = create_task(name)
    batch = load_batch(task, samples[name])
    outputs = create_exact_outputs(task, batch)
    extras = outputs[task.dense_role][:, 4 + CLASS_COUNT :]
    extras.copy_(0.8 + extras if name == "oriented_detection" else -extras)
    records = task.create_records(outputs, batch)
    scores = task.compute_metrics(records)
    assert scores[task.metrics[0].name] < 0.6
    assert scores.get("map", 1) == pytest.approx(1)
    expected = [task.compute_metrics(records[1::2]), task.compute_metrics(records[0::2])]
    assert task.compute_jackknife_metrics(records, 2) == list(map(pytest.approx, expected))


@pytest.mark.parametrize("name", GEOMETRY_TASKS)
def test_images_without_objects_or_detections_are_scored_and_drawn(samples, name):
    task = create_task(name)
    sample = samples[name][0]
    arrays = {key: value[:0] for key, value in vars(sample.label).items() if key != "flip_indices" and np.ndim(value)}
    background_batch = load_batch(task, [Sample(sample.path, replace(sample.label, **arrays))])
    batch = load_batch(task, [sample])
    for scored_batch, predicted_batch in ((batch, background_batch), (background_batch, batch)):
        outputs = create_exact_outputs(task, predicted_batch)
        assert not any(compute_scores(task, outputs, scored_batch).values())
        assert task.draw_prediction(outputs, scored_batch, (64, 64)).overlay.size == (64, 64)


@pytest.mark.parametrize("name", GEOMETRY_TASKS)
def test_augmented_targets_stay_on_their_objects_and_can_be_scored(samples, name):
    task = create_task(name, **YOLO_SCORING_OPTIONS)
    batch = load_batch(task, samples[name], Augmentation(mosaic=0.5, flip=0.5, degrees=30, hsv=(0, 0, 0)))
    brightness = batch.inputs[0].amax(1)  # shapes are above 0.7, and the background is mostly below 0.55
    if name == "instance_segmentation":
        values = brightness[:, 2::4, 2::4][batch.targets["masks"] > 0]
    else:
        points = batch.targets["keypoints"][:, :, 0] if name == "pose_estimation" else batch.targets["oriented_boxes"]
        image_indices, rows = (points[..., 2] > 0).nonzero().T
        x, y = points[image_indices, rows, :2].long().clamp(0, SIDE - 1).T
        values = brightness[image_indices, y, x]
    assert (values > 0.65).float().mean() > 0.85
    assert compute_scores(task, create_exact_outputs(task, batch), batch)[task.metrics[1].name] > 0.99


@pytest.mark.parametrize("flip_indices", [(0, 2, 1), None])
def test_keypoints_are_exchanged_in_a_mirror_image_or_else_not_flipped(samples, flip_indices):
    pose_samples = [
        Sample(sample.path, replace(sample.label, flip_indices=flip_indices)) for sample in samples["pose_estimation"]
    ]
    augmentation = Augmentation(flip=1, mosaic=0, scale=0, translate=0, degrees=0)
    batch = load_batch(create_task("pose_estimation"), pose_samples, augmentation)
    keypoints = batch.targets["keypoints"][:, 0]
    assert (keypoints[:, 1, 0] < keypoints[:, 2, 0]).all()  # the leftmost and the rightmost point
    x_fractions = np.array([sample.label.keypoints[0, 0, 0] for sample in batch.samples])
    assert keypoints[:, 0, 0].numpy() / SIDE == pytest.approx(
        1 - x_fractions if flip_indices else x_fractions, abs=1e-4
    )


def test_a_pose_model_with_another_keypoint_count_is_refused(samples):
    with pytest.raises(QpipeError, match="model has 17 keypoints, and the data has 3"):
        load_batch(create_task("pose_estimation", keypoint_shape=[17, 3]), samples["pose_estimation"])
    task = create_task("pose_estimation")
    batch = load_batch(task, samples["pose_estimation"])
    with pytest.raises(QpipeError, match="3 keypoints, but the model gives 8 values"):
        task.create_records({task.dense_role: create_exact_outputs(task, batch)[task.dense_role][:, :-1]}, batch)


@pytest.mark.parametrize(("options", "expected_score"), [({}, 1), (YOLO_SCORING_OPTIONS, 51 / 101)])
def test_an_object_without_keypoints_is_ignored_only_by_coco(options, expected_score):
    task = create_task("pose_estimation", classes=("a",), **options)
    boxes = np.array([[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]], np.float32)
    keypoints = np.array([[[0.25, 0.25, 2]], [[0, 0, 0]]], np.float32)
    label = KeypointLabel(np.zeros(2, np.int64), boxes, np.zeros(2, bool), np.zeros(2, bool), keypoints=keypoints)
    targets = {"keypoints": torch.from_numpy(keypoints)[None]}
    batch = Batch([], targets, torch.tensor([[0.0, 0, 100, 100]]), [Sample(Path("a"), label)])
    rows = torch.tensor([[[25, 25, 50, 50, 0.9, 25, 25], [75, 75, 50, 50, 0.8, 75, 75]]])
    assert compute_scores(task, {task.dense_role: rows.mT}, batch)["pose_map"] == pytest.approx(expected_score)


def test_objects_without_a_region_are_ignored_and_too_many_are_a_problem(samples):
    task = create_task("instance_segmentation")
    labels = [sample.label for sample in samples[task.name]]
    assert task.find_label_problem(labels) is None
    box_labels = [replace(label, regions=(None,) * len(label.classes)) for label in labels]
    assert "have a box but no polygon" in task.find_label_problem(box_labels)
    batch = load_batch(task, [Sample(samples[task.name][0].path, box_labels[0])])
    (record,) = task.create_records(create_exact_outputs(task, batch), batch)
    assert not record["object_classes"]
    assert record["box_record"]["object_classes"] == labels[0].classes.tolist()


def test_mask_ious_equal_those_of_upsampled_masks_in_the_coco_library():
    random = np.random.default_rng(0)
    size = (48, 64)
    prototypes = random.normal(size=(4, 12, 16)).astype(np.float32)
    boxes = np.sort(random.integers(0, 48, (20, 2, 2)), 1).reshape(-1, 4)
    detections = np.column_stack([boxes, np.ones(20), np.zeros(20), random.normal(size=(20, 4))]).astype(np.float32)
    regions = tuple(Polygons((random.uniform(-5, 60, (5, 2)),)) for _ in range(6))
    is_crowd = np.arange(6) == 0
    label = RegionLabel(np.zeros(6, np.int64), np.zeros((6, 4)), is_crowd, np.zeros(6, bool), regions=regions)
    decoder = masks.MaskDecoder(prototypes, size, size)
    actual = masks.compute_mask_ious(detections, decoder, masks.rasterize_regions(regions, size, size), label)

    logits = torch.from_numpy(np.tensordot(detections[:, 6:], prototypes, 1))
    bitmaps = functional.interpolate(logits[None], size, mode="bilinear")[0].numpy() > 0
    encoded_masks = []
    for bitmap, (left, top, right, bottom) in zip(bitmaps, boxes, strict=True):
        cropped_bitmap = np.zeros(size, np.uint8, order="F")
        cropped_bitmap[top:bottom, left:right] = bitmap[top:bottom, left:right]
        encoded_masks.append(coco_mask.encode(cropped_bitmap))
    object_masks = coco_mask.frPyObjects([region.parts[0].flatten().tolist() for region in regions], *size)
    expected = coco_mask.iou(encoded_masks, object_masks, is_crowd.astype(int).tolist())
    assert actual.max() > 0.1
    assert actual == pytest.approx(np.asarray(expected))


def test_oriented_ious_equal_those_of_rasterized_boxes_and_rectangles_round_trip():
    random = np.random.default_rng(0)
    angles = random.uniform(-math.pi / 4, 3 * math.pi / 4, 12)
    angles[:4] = (0, 0, math.pi / 2, math.pi / 2)
    boxes = np.column_stack([random.uniform(200, 400, (12, 2)), random.uniform((150, 40), (300, 140), (12, 2)), angles])
    corners = get_corners(boxes)
    assert np.array([fit_rectangle(points) for points in corners]) == pytest.approx(boxes)
    bitmaps = np.stack([Polygons((points,)).rasterize((600, 600)).flatten() for points in corners]).astype(np.float32)
    intersections = bitmaps @ bitmaps.T
    expected = intersections / (bitmaps.sum(1) + bitmaps.sum(1)[:, None] - intersections)
    assert compute_oriented_ious(boxes, boxes, np.zeros(12, bool)) == pytest.approx(expected, abs=0.005)
    assert fit_rectangle(np.array([[0.0, 0], [1, 1], [2, 2]])) == pytest.approx([1, 1, 8**0.5, 0, math.pi / 4])


def test_oriented_suppression_keeps_crossing_boxes_and_other_classes():
    task = create_task("oriented_detection", classes=("a", "b"))
    rows = torch.tensor(
        [
            [50, 50, 60, 10, 0.9, 0, 0.7],
            [51, 50, 60, 10, 0.8, 0, 0.7],
            [50, 50, 60, 10, 0.7, 0, -0.7],
            [50, 50, 60, 10, 0, 0.6, 0.7],
        ]
    )
    (detections,) = task.extract_detections({task.dense_role: rows.T[None]}, [0])
    assert detections[:, 4].tolist() == pytest.approx([0.9, 0.7, 0.6])


def test_multi_label_suppression_keeps_every_class_of_a_box():
    outputs = {"cxcywh_scores": torch.tensor([[[50, 50, 20, 20, 0.5, 0, 0.9]]])}
    for options, expected_classes in (({}, [2]), ({"multi_label": True}, [2, 0])):
        (detections,) = create_task("detection", **options).extract_detections(outputs, [0])
        assert detections[:, 5].tolist() == expected_classes


@pytest.mark.parametrize("layout", ["dense", "candidates", "selected"])
@pytest.mark.parametrize("name", ALL_TASKS)
def test_distillation_is_zero_at_the_teacher_and_reaches_every_value(samples, name, layout):
    torch.manual_seed(0)
    task = create_task(name, is_selected=layout != "dense")
    teacher = create_exact_outputs(task, load_batch(task, samples[name]))
    if layout == "selected":
        del teacher["candidates"]
    student = {role: (tensor + 0.1 * torch.rand_like(tensor)).requires_grad_() for role, tensor in teacher.items()}
    loss = task.compute_distillation_loss(student, teacher)
    assert task.compute_distillation_loss(teacher, teacher).abs() < min(0.005, loss / 10)
    loss.backward()
    gradient = student["candidates" if layout == "candidates" else task.signature.outputs[0].role].grad
    assert gradient.isfinite().all()
    is_reached = gradient.abs().sum((0, 1) if layout == "selected" else (0, 2)) > 0
    assert is_reached[:6].all()
    assert is_reached[-1] or name == "instance_segmentation"
    assert "mask_prototypes" not in student or student["mask_prototypes"].grad.any()


@pytest.mark.parametrize("score_range", [0.0, 1e-3, 0.9])
@pytest.mark.parametrize(("name", "extra_count"), list(zip(ALL_TASKS, (0, 4, 9, 1), strict=True)))
def test_comparing_selected_outputs_ignores_near_ties_but_not_wrong_values(name, extra_count, score_range):
    torch.manual_seed(0)
    task = create_task(name, is_selected=True)
    scores = 0.01 + score_range * torch.randint(8, (2, 1000, 1)) / 8
    boxes = 600 * torch.rand(2, 1000, 4)
    candidates = torch.cat([boxes, scores, torch.randint(3, (2, 1000, 1)), torch.rand(2, 1000, extra_count)], 2)

    def select_rows(changed_column=None):
        rows = candidates.clone()
        rows[..., 4] += 1e-7 * torch.randn(2, 1000)
        if changed_column is not None:
            rows[..., changed_column] += rows[..., changed_column].mean() / 4
        rows = rows.take_along_dim(rows[..., 4].topk(300).indices[..., None], 1)
        return task.get_comparable_outputs([rows, torch.ones(2, 4, 8, 8)][: len(task.signature.outputs)])

    assert compute_relative_error(select_rows(), select_rows()) < FLOAT_TOLERANCE / 2
    if score_range > 0.1:
        for column in (0, 4, 5, -1):
            assert compute_relative_error(select_rows(), select_rows(column)) > 0.02


@pytest.mark.parametrize("name", ALL_TASKS)
def test_embedded_nms_is_refused_where_it_would_lose_outputs(name):
    with pytest.raises(QpipeError, match="Unset nms"):
        create_task(name, is_selected=name == "detection").get_suppressed_output_names("flat")


def test_a_classifier_with_probabilities_equals_one_with_logits():
    task = get_task(create_task("detection").signature.replace(task=find_task_by_roles(["probabilities"]).name))
    logits = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    batch = Batch([], torch.tensor([0, 1, 2, 0]), torch.zeros(0), [Sample(Path("a"))] * 4)
    expected_loss = task.compute_loss({"logits": logits}, batch)
    for outputs in ({"probabilities": logits.softmax(1)}, {"probabilities": logits.softmax(1), "class_logits": logits}):
        torch.testing.assert_close(task.compute_loss(outputs, batch), expected_loss)
        confidences = [record["confidence"] for record in task.create_records(outputs, batch)]
        assert confidences == pytest.approx(logits.softmax(1).amax(1).tolist())


def test_source_roles_are_never_deployed():
    roles = ["selected_boxes", "source_features"]
    assert find_task_by_roles(roles).name == "detection"
    signature = create_task("detection").signature.replace(outputs=[OutputSpec(name=role, role=role) for role in roles])
    assert [output.deployed for output in signature.outputs] == [True, False]
