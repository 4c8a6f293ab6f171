"""Polygons, run-length masks and keypoints in YOLO and COCO labels."""

import json

import numpy as np
import pytest
from faster_coco_eval.core import mask as coco_mask

from qpipe._utils.errors import QpipeError
from qpipe.data.geometry import RunLengthMask
from qpipe.data.labels import BoxLabel, RegionLabel
from qpipe.data.readers.coco_geometry import parse_region
from qpipe.tasks.registry import find_tasks_for_dataset
from tests.data.fixtures import read_data, write_images, write_text

BOX_ROW = "0 0.5 0.5 0.5 0.5"
TRIANGLE_ROW = "0 0.1 0.1 0.9 0.1 0.5 0.8"


def read_yolo(root, train_rows, val_rows, extra_yaml=""):
    for split, rows in (("train", train_rows), ("val", val_rows)):
        write_images(root / "images" / split / "a.jpg")
        write_text(root / "labels" / split / "a.txt", rows)
    write_text(root / "data.yaml", f"train: images/train\nval: images/val\nnames: [a]\n{extra_yaml}")
    return read_data("yolo", root)


def write_coco(root, prefix, annotations, **category):
    for split in ("train2017", "val2017"):
        write_images(root / split / "a.jpg", size=(40, 20))
        document = {
            "images": [{"id": 1, "file_name": "a.jpg", "width": 80, "height": 40}],
            "categories": [{"id": 1, "name": "a", **category}],
            "annotations": [
                {"image_id": 1, "category_id": 1, "bbox": [index, 0, 40, 20], **annotation}
                for index, annotation in enumerate(annotations)
            ],
        }
        write_text(root / "annotations" / f"{prefix}_{split}.json", json.dumps(document))


def list_task_names(dataset):
    return [task.name for task in find_tasks_for_dataset(dataset)]


def test_yolo_polygons_serve_detection_first_and_stay_with_their_boxes(tmp_path):
    assert read_yolo(tmp_path, BOX_ROW, BOX_ROW).label_type is BoxLabel
    dataset = read_yolo(tmp_path, "", f"{BOX_ROW}\n{BOX_ROW}\n{TRIANGLE_ROW}")
    assert dataset.label_type is RegionLabel
    assert list_task_names(dataset)[0] == "detection"
    assert set(list_task_names(dataset)[1:]) == {"instance_segmentation", "oriented_detection"}
    label = dataset.val[0].label
    assert label.regions[0] is None
    assert label.regions[1].get_vertices().flatten() == pytest.approx([0.1, 0.1, 0.9, 0.1, 0.5, 0.8])
    assert "1 boxes without a polygon" in RegionLabel.summarize_labels([label])[1]


def test_the_fingerprint_follows_a_vertex_a_keypoint_and_the_flip_indices(tmp_path):
    pose_yaml = "kpt_shape: [2, 2]\n"
    variants = [
        (TRIANGLE_ROW, ""),
        (TRIANGLE_ROW.replace("0.5", "0.6"), ""),
        (f"{BOX_ROW} 0.1 0.1 0.2 0.2", pose_yaml),
        (f"{BOX_ROW} 0.1 0.1 0.2 0.3", pose_yaml),
        (f"{BOX_ROW} 0.1 0.1 0.2 0.3", f"{pose_yaml}flip_idx: [1, 0]"),
    ]
    labels = [read_yolo(tmp_path, rows, rows, extra_yaml).val[0].label for rows, extra_yaml in variants]
    assert len({json.dumps(label.get_fingerprint()) for label in labels}) == len(variants)


@pytest.mark.parametrize(("shape", "values"), [("[2, 3]", "0.4 0.6 1 0.3 0.3 0"), ("[2, 2]", "0.4 0.6 -1 -1")])
def test_yolo_keypoints_have_a_visibility(tmp_path, shape, values):
    dataset = read_yolo(tmp_path, BOX_ROW, f"{BOX_ROW} {values}", f"kpt_shape: {shape}\nflip_idx: [1, 0]")
    assert list_task_names(dataset) == ["detection", "pose_estimation"]
    assert dataset.val[0].label.keypoints.flatten() == pytest.approx([0.4, 0.6, 1, 0, 0, 0])
    assert dataset.val[0].label.flip_indices == (1, 0)
    assert not dataset.train[0].label.keypoints.any()
    with pytest.raises(QpipeError, match="flip_idx"):
        read_yolo(tmp_path, BOX_ROW, BOX_ROW, f"kpt_shape: {shape}\nflip_idx: [1, 2]")


def test_coco_segmentations_follow_the_declared_size_and_malformed_ones_are_missing(tmp_path):
    expected = np.zeros((40, 80), bool)
    expected[:20, :40] = True
    compressed_counts = coco_mask.encode(np.asfortranarray(expected, np.uint8))["counts"].decode()
    segmentations = [
        [[0, 0, 20, 0, 20, 20, 0, 20], [20, 0, 40, 0, 40, 20, 20, 20]],
        {"size": [40, 80], "counts": RunLengthMask.from_bitmap(expected).run_lengths.tolist()},
        {"size": [40, 80], "counts": compressed_counts},
    ]
    malformed_values = [[], None, [[1, 2]], [[1] * 7], [[1e9] * 6], [1, 2, 3], {"size": [0, 0], "counts": []}]
    write_coco(tmp_path, "instances", [{"segmentation": value} for value in segmentations + malformed_values])
    regions = read_data("coco", tmp_path).val[0].label.regions
    for region in regions[:3]:
        scaled_region = region.transform(np.diag([80.0, 40.0]), np.zeros(2))
        assert (scaled_region.rasterize((40, 80)) == expected).all()
        assert scaled_region.get_vertices().max(0) == pytest.approx([40, 20])
    assert regions[3:] == (None,) * len(malformed_values)


def test_compressed_run_lengths_decode_as_in_the_coco_library():
    bitmap = np.random.default_rng(0).random((30, 50)).cumsum(0) % 7 < 3
    counts = coco_mask.encode(np.asfortranarray(bitmap, np.uint8))["counts"].decode()
    region = parse_region({"size": [30, 50], "counts": counts})
    assert (region.transform(np.diag([50.0, 30.0]), np.zeros(2)).rasterize((30, 50)) == bitmap).all()
    with pytest.raises(QpipeError, match="must add up"):
        parse_region({"size": [30, 51], "counts": counts}).get_vertices()


def test_coco_keypoint_files_are_read_when_alone_or_named(tmp_path):
    annotations = [{"keypoints": [8, 4, 2, 0, 0, 0, 40, 20, 1], "segmentation": [[0, 0, 9, 0, 9, 9]]}, {}]
    write_coco(tmp_path, "person_keypoints", annotations, keypoints=["nose", "left_eye", "right_eye"])
    dataset = read_data("coco", tmp_path)
    assert {"detection", "pose_estimation", "instance_segmentation"} <= set(list_task_names(dataset))
    label = dataset.val[0].label
    assert label.keypoints[0].flatten() == pytest.approx([0.1, 0.1, 2, 0, 0, 0, 0.5, 0.5, 1])
    assert not label.keypoints[1].any()
    assert label.flip_indices == (0, 2, 1)

    write_coco(tmp_path, "instances", [{}])
    assert read_data("coco", tmp_path).label_type is BoxLabel
    dataset = read_data("coco", tmp_path, train="person_keypoints_train2017", val="person_keypoints_val2017")
    assert "pose_estimation" in list_task_names(dataset)
    assert dataset.val[0].path.parent.name == "val2017"
