"""The Pascal VOC reader."""

import pytest

from qpipe import QpipeError
from tests.data.fixtures import BOX, assert_boxes, list_paths, read_data, write_images, write_text


def format_object(name="cat", corners=(11, 11, "50.0", 30), extra=""):
    tags = ("xmin", "ymin", "xmax", "ymax")
    box = "".join(f"<{tag}>{corner}</{tag}>" for tag, corner in zip(tags, corners, strict=True))
    return f"<object><name> {name} </name>{extra}<bndbox>{box}</bndbox><part><name>head</name></part></object>"


def format_annotation(*objects, size=(0, 0)):
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{''.join(objects)}</annotation>"


def read_annotation(text, encoding="utf-8", splits=("train", "val")):
    for split in splits:
        write_images(f"{split}/фото 1.JPG")
        write_text(f"{split}/фото 1.XML", text, encoding)
    return read_data("voc")


def test_split_lists_and_difficult_objects():
    write_images("JPEGImages/a.1.png", "JPEGImages/b.png", "JPEGImages/c.png", "SegmentationClass/b.png")
    objects = (format_object("dog"), format_object("cat", extra="<difficult>1</difficult>"))
    for stem in ("a.1", "c"):
        write_text(f"Annotations/{stem}.xml", format_annotation(*objects))
    write_text("ImageSets/Main/train.txt", "a.1\r\nb.png\r\n")
    write_text("ImageSets/Main/cat_train.txt", "a.1 1\nb -1")
    write_text("ImageSets/Main/eval.txt", "c")
    dataset = read_data("voc")
    assert dataset.classes == ("cat", "dog")
    assert [sample.label.difficult.tolist() for sample in dataset.train] == [[False, True], []]
    assert not dataset.train[0].label.crowd.any()
    assert list_paths(dataset.val) == ["JPEGImages/c.png"]

    write_text("ImageSets/Main/eval.txt", "\n")
    with pytest.raises(QpipeError, match="'eval' has no images"):
        read_data("voc")


@pytest.mark.parametrize(
    ("corners", "size", "expected_box"),
    [
        ((1, 1, 100, 50), (100, 50), [0, 0, 1, 1]),
        ((0, 0, 100, 50), (100, 50), [0, 0, 1, 1]),
        ((5, 1, 5, 50), (100, 50), [0.04, 0, 0.05, 1]),
        ((50, 30, 11, 11), (0, 0), BOX),
        ((11, 11, 50, 30), (640, 640), BOX),
        ((21, 21, 100, 60), (200, 100), BOX),
    ],
)
def test_corners_are_one_based_inclusive_and_follow_a_resized_image(corners, size, expected_box):
    dataset = read_annotation(format_annotation(format_object(corners=corners), size=size))
    assert_boxes(dataset.val[0], [expected_box])


def test_boxes_of_a_stretched_image_are_refused():
    with pytest.raises(QpipeError, match="states 640 x 640"):
        read_annotation(format_annotation(format_object(corners=(1, 1, 300, 300)), size=(640, 640)))


@pytest.mark.parametrize(
    ("declared_encoding", "encoding"),
    [("GB2312", "gbk"), ("Shift_JIS", "cp932"), ("Big5", "big5"), ("UTF-16", "utf-16"), ("UTF-8", "utf-8-sig")],
)
def test_declared_encodings(declared_encoding, encoding):
    text = f'<?xml version="1.0" encoding="{declared_encoding}"?>\r\n{format_annotation(format_object("犬"))}'
    assert read_annotation(text, encoding).classes == ("犬",)


def test_equal_objects_count_once():
    objects = (format_object("caf\u00e9"), format_object("cafe\u0301"))
    dataset = read_annotation(format_annotation(*objects), splits=("training_set", "Testing"))
    assert dataset.classes == ("caf\u00e9",)
    assert_boxes(dataset.val[0], [BOX])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<annotation>", "not valid XML"),
        (format_annotation(format_object("")), "without a <name>"),
        (format_annotation(format_object(corners=(1, 1, "nan", 5))), "must be numbers"),
    ],
)
def test_invalid_annotations_are_named(text, message):
    with pytest.raises(QpipeError, match=message):
        read_annotation(text)
