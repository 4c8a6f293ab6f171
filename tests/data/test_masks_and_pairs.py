"""The readers whose labels are image files."""

import numpy as np
import pytest
from PIL import Image

from qpipe import QpipeError
from tests.data.fixtures import create_parent, list_paths, open_dataset, read_data, write_images, write_text

SIZE = (4, 2)


def write_mask(path, row, mode="L"):
    Image.fromarray(np.array([row, row], np.uint8)).convert(mode).save(create_parent(path))


def write_mask_dataset(row, class_names=None, mode="L"):
    for split in ("train", "val"):
        write_images(f"images/{split}/a.jpg", size=SIZE)
        write_mask(f"masks/{split}/a.png", row, mode)
    if class_names:
        write_text("classes.txt", "\r\n".join(class_names))


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern"),
    [
        ("images/{}/a.jpg", "masks/{}/a.png"),
        ("{}/images/a.jpg", "{}/labels/a_mask.png"),
        ("{}_images/a.jpg", "{}_masks/a.png"),
        ("img_dir/{}/city/a.jpg", "ann_dir/{}/city/a.png"),
        ("{}/a.jpg", "{}/a_mask.png"),
        ("{}/a_sat.jpg", "{}/a_mask.png"),
        ("{}/a.jpg", "{}_masks/a.png"),
        ("images/{}/a_img.jpg", "masks/{}/a_img_mask.png"),
    ],
)
def test_mask_layouts(image_pattern, mask_pattern):
    for split in ("train", "val"):
        write_images(image_pattern.format(split), size=SIZE)
        write_mask(mask_pattern.format(split), [0, 1, 2, 2])
    (sample,) = read_data("masks").val
    assert list_paths([sample, sample.label]) == [image_pattern.format("val"), mask_pattern.format("val")]


def test_unsplit_masks_use_a_holdout_or_split_lists():
    for index in range(5):
        write_images(f"JPEGImages/{index}.jpg", size=SIZE)
        write_mask(f"SegmentationClass/{index}.png", [0, 1, 2, 2])
    assert len(read_data("masks").val) == 1
    write_images("JPEGImages/unlisted.jpg")
    write_text("ImageSets/Segmentation/train.txt", "0\n1\n2")
    write_text("ImageSets/Segmentation/val.txt", "3\n4")
    assert list_paths(read_data("masks").val) == ["JPEGImages/3.jpg", "JPEGImages/4.jpg"]


@pytest.mark.parametrize(
    ("row", "class_names", "settings", "expected_classes", "expected_row"),
    [
        ([0, 1, 2, 255], None, {}, ("0", "1", "2"), [0, 1, 2, -1]),
        ([0, 0, 255, 255], None, {}, ("background", "foreground"), [0, 0, 1, 1]),
        ([0, 0, 255, 255], ["road"], {}, ("background", "road"), [0, 0, 1, 1]),
        ([0, 0, 1, 255], ["road"], {}, ("background", "road"), [0, 0, 1, -1]),
        ([0, 128, 255, 255], None, {"ignore_value": 128}, ("background", "foreground"), [0, -1, 1, 1]),
        ([0, 1, 1, 2], ["sky", "road"], {}, ("sky", "road"), [0, 1, 1, -1]),
        ([0, 1, 2, 2], ["void", "a", "b"], {"ignore_value": 0}, ("void", "a", "b"), [-1, 1, 2, 2]),
        ([0, 128, 255, 0], ["0 sky", "255 car", "128 road"], {}, ("sky", "road", "car"), [0, 1, 2, 0]),
    ],
)
def test_mask_values(row, class_names, settings, expected_classes, expected_row):
    write_mask_dataset(row, class_names)
    dataset = read_data("masks", **settings)
    assert dataset.classes == expected_classes
    assert dataset.val[0].label.read_classes().tolist() == [expected_row] * 2


@pytest.mark.parametrize("mode", ["P", "RGB", "RGBA", "I;16"])
def test_mask_modes(mode):
    write_mask_dataset([0, 1, 2, 2], mode=mode)
    assert read_data("masks").val[0].label.read_classes()[0].tolist() == [0, 1, 2, 2]


@pytest.mark.parametrize(
    ("row", "class_names", "value"),
    [
        ([0, 1, 1, 7], ["a", "b", "c"], 7),
        ([0, 0, 1, 2], ["cat", "dog"], 2),  # the class file may omit the background
        ([1, 1, 2, 3], ["a", "b", "c"], 3),  # the values may count from 1
        ([0, 38, 75, 75], None, 38),
    ],
)
def test_unknown_mask_value_is_named(row, class_names, value):
    write_mask_dataset(row, class_names)
    with pytest.raises(QpipeError, match=rf"{value} occurs in '.*a\.png'.*data\.ignore_value={value}"):
        read_data("masks")


def test_unlabelled_value_is_reported():
    write_mask_dataset([0, 1, 1, 2], ["sky", "road"])
    assert "mask value 2 is unlabelled" in open_dataset("masks").description


def test_invalid_masks_are_named():
    write_mask_dataset([0, 1, 2, 2], mode="P")
    mask = Image.open("masks/val/a.png").copy()
    mask.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
    for image, message in (
        (mask, "one palette"),
        (mask.convert("RGB"), "colour mask"),
        (mask.resize((8, 4)), "has 8 x 4 pixels, but its image"),
    ):
        image.save("masks/val/a.png")
        with pytest.raises(QpipeError, match=message):
            read_data("masks")
    write_images("images/val/b.jpg")
    with pytest.raises(QpipeError, match=r"no mask of the same name for '.*b\.jpg'"):
        read_data("masks")


@pytest.mark.parametrize(
    ("input_pattern", "target_pattern"),
    [
        ("{}/input/a.png", "{}/target/a.png"),
        ("LR_x2/{}/ax2.png", "HR/{}/a.png"),
        ("{}A/1_A.png", "{}B/1_B.png"),
        ("{}/noisy/b/1.jpg", "{}/clean/b/1.png"),
    ],
)
def test_pair_layouts(input_pattern, target_pattern):
    for split in ("train", "test"):
        write_images(input_pattern.format(split), size=(8, 4))
        write_images(target_pattern.format(split), size=(16, 8))
    (sample,) = read_data("pairs").val
    assert list_paths([sample, sample.label]) == [input_pattern.format("test"), target_pattern.format("test")]


@pytest.mark.parametrize(
    ("target_size", "message"), [((12, 6), "not an integer multiple"), ((4, 2), "multiple"), ((16, 8), "same factor")]
)
def test_invalid_target_sizes_are_named(target_size, message):
    write_images("low/a.png", "low/b.png", "high/a.png", size=(8, 4))
    write_images("high/b.png", size=target_size)
    with pytest.raises(QpipeError, match=message):
        read_data("pairs")
