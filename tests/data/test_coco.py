"""The COCO reader."""

import json

import pytest
from PIL import Image

from qpipe import QpipeError
from tests.data.fixtures import BOX, assert_boxes, list_top_directories, read_data, write_images, write_text

CATEGORIES = [{"id": 1, "name": "cat"}]


def format_document(categories=CATEGORIES, category_id=1, size=(100, 50), **annotation):
    images = [
        {"id": "a", "file_name": "a.jpg", "width": size[0], "height": size[1]},
        {"id": 7, "file_name": "d\\b.jpg"},
    ]
    annotations = [{"image_id": "a", "category_id": category_id, "bbox": [10, 10, 40, 20], **annotation}]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def write_split(annotation_path, image_directory, **options):
    write_images(f"{image_directory}/a.jpg", f"{image_directory}/b.jpg")
    write_text(annotation_path, "\ufeff" + format_document(**options))


def write_roboflow_dataset(**options):
    for split in ("train", "valid"):
        write_split(f"{split}/_annotations.coco.json", split, **options)


def test_unused_parent_category_is_no_class():
    categories = [
        {"id": 0, "name": "pets", "supercategory": "none"},
        {"id": 1, "name": "cat", "supercategory": "pets"},
        {"id": 2, "name": "dog", "supercategory": "pets"},
    ]
    write_roboflow_dataset(categories=categories, category_id=2)
    dataset = read_data("coco")
    assert dataset.classes == ("cat", "dog")
    assert [sample.label.classes.tolist() for sample in dataset.val] == [[1], []]
    assert_boxes(dataset.val[0], [BOX])


def test_categories_are_matched_by_name_and_crowds_are_flagged():
    for split, ids in (("train2017", (0, 10)), ("val2017", ("90", "3"))):
        categories = [{"id": ids[0], "name": "cat"}, {"id": ids[1], "name": "dog"}]
        write_split(
            f"annotations/instances_{split}.json",
            split,
            categories=categories,
            category_id=ids[0],
            iscrowd=split == "train2017",
        )
    write_text("annotations/captions_train2017.json", "{}")
    dataset = read_data("coco")
    assert dataset.classes == ("cat", "dog")
    assert dataset.train[0].label.classes.tolist() == dataset.val[0].label.classes.tolist() == [0]
    assert dataset.train[0].label.crowd.all()
    assert not dataset.train[0].label.difficult.any()


@pytest.mark.parametrize("val_directory", ["images_val", "val_images", "validation"])
def test_splits_that_share_file_names_get_their_own_images(val_directory):
    write_split("train.json", "images")
    write_split("val.json", val_directory)
    dataset = read_data("coco")
    assert list_top_directories(dataset.train) == ["images"]
    assert list_top_directories(dataset.val) == [val_directory]


def test_missing_image_is_not_taken_from_another_split():
    write_split("train.json", "images")
    write_text("val.json", format_document())
    write_images("images_val/a.jpg")
    with pytest.raises(QpipeError, match=r"'b\.jpg', which is not with the others"):
        read_data("coco")


def test_ambiguous_image_directories_are_refused():
    write_split("train.json", "north")
    write_split("val.json", "south")
    with pytest.raises(QpipeError, match="may be any of"):
        read_data("coco")


def test_unknown_annotation_file_prevents_a_holdout():
    write_split("train.json", "images")
    write_text("metadata.json", "{}")
    write_text("night.json", format_document())
    with pytest.raises(QpipeError, match=r"are 'night', 'train'\. Set data\.val"):
        read_data("coco")


@pytest.mark.parametrize(
    ("size", "bbox"), [((400, 200), [40, 40, 160, 80]), ((50, 25), [5, 5, 20, 10]), ((1, 1), [10, 10, 40, 20])]
)
def test_boxes_follow_an_image_that_was_resized(size, bbox):
    write_roboflow_dataset(size=size, bbox=bbox)
    assert_boxes(read_data("coco").val[0], [BOX])


def test_other_aspect_ratio_is_refused():
    write_roboflow_dataset(size=(200, 200))
    with pytest.raises(QpipeError, match=r"states 200 x 200 pixels.*has 100 x 50"):
        read_data("coco")


def test_labels_that_ignore_the_exif_rotation_are_refused():
    write_roboflow_dataset()
    exif = Image.Exif()
    exif[0x0112] = 6
    write_images("valid/a.jpg", exif=exif)
    with pytest.raises(QpipeError, match="50 x 100 when upright"):
        read_data("coco")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid COCO JSON"),
        (format_document(categories=[]), "category id 1"),
        (format_document(bbox=[1, 2]), "four numbers"),
        (format_document(image_id=9), "image id 9"),
        (format_document().replace("a.jpg", "c.jpg"), r"image 'c\.jpg'"),
    ],
)
def test_invalid_documents_are_named(text, message):
    write_roboflow_dataset()
    write_text("valid/_annotations.coco.json", text)
    with pytest.raises(QpipeError, match=message):
        read_data("coco")
