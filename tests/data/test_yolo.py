"""The YOLO text reader."""

import json
from pathlib import Path

import pytest

from qpipe import QpipeError
from qpipe.data import demo
from tests.data.fixtures import (
    BOX,
    assert_boxes,
    list_top_directories,
    open_dataset,
    read_data,
    write_images,
    write_text,
)

BOX_ROW = "0 .3 .4 .4 .4"
DESCRIPTION = "train: train/images\nval: val/images\nnames: {0: no, 1: dog}\n"


def write_dataset(rows=BOX_ROW, description=DESCRIPTION, root="."):
    write_text(f"{root}/data.yaml", description)
    for split in ("train", "val"):
        write_images(*(f"{root}/{split}/images/{name}.JPG" for name in ("a", "empty", "missing")))
        write_text(f"{root}/{split}/images/._a.jpg", "not an image")
        write_text(f"{root}/{split}/labels/a.txt", rows)
        write_text(f"{root}/{split}/labels/empty.txt", "")


def test_boxes_polygons_and_backgrounds():
    write_dataset("\ufeff1 0.3 0.4 0.4 0.4\r\n\r\n0.0\t0.1 0.2 0.5 0.2 0.3 0.6\r\n1 0.5 0.5 0 0.1\n1 1 1 0.4 0.4")
    dataset = read_data("yolo")
    assert dataset.classes == ("no", "dog")
    assert [sample.label.classes.tolist() for sample in dataset.train] == [[1, 0, 1], [], []]
    assert_boxes(dataset.train[0], [BOX, BOX, [0.8, 0.8, 1, 1]])


@pytest.mark.parametrize(
    ("rows", "keypoint_shape"),
    [
        (f"{BOX_ROW} .2 .3 2 .5 .7 2", [2, 3]),
        (f"{BOX_ROW} .2 .3 .5 .7", [2, 2]),
        (f"{BOX_ROW} .2 .3 2 7", [1, 3]),
        (f"{BOX_ROW} 7", None),
        (f"{BOX_ROW} .93", None),
        (f"{BOX_ROW} .93 1\n{BOX_ROW} .93 12", None),
        ("0 .1 .2 .5 .2 .5 .6 .1 .6 7", None),
        (f"{BOX_ROW}\n{BOX_ROW}\n0 0.30 0.40 0.40 0.40", None),
    ],
)
def test_rows_give_their_box_once(rows, keypoint_shape):
    write_dataset(rows, DESCRIPTION + (f"kpt_shape: {keypoint_shape}" if keypoint_shape else ""))
    assert_boxes(read_data("yolo").val[0], [BOX])


def test_triangle_may_end_on_the_border():
    write_dataset("0 .1 .2 .5 .2 .3 1")
    assert_boxes(read_data("yolo").val[0], [[0.1, 0.2, 0.5, 1]])


@pytest.mark.parametrize(
    ("row", "extra_description", "message"),
    [
        ("2 .5 .5 .1 .1", "", "class 2"),
        ("0 50 20 10 10", "", "not pixels"),
        ("0 .5 .5", "", "expected"),
        ("0 0,5 0,5 0,1 0,1", "", "0,5"),
        (f"{BOX_ROW} -1.57", "", "confidence or a track id"),
        (f"{BOX_ROW} .2 .3 2 .5 .7 2", "", "no `kpt_shape`"),
        (f"{BOX_ROW} .2 .3 2", "kpt_shape: [2, 3]", "6 values that `kpt_shape` states"),
    ],
)
def test_invalid_rows_are_located(row, extra_description, message):
    write_dataset(f"{BOX_ROW}\n{row}", DESCRIPTION + extra_description)
    with pytest.raises(QpipeError, match=f"a.txt', line 2: .*{message}"):
        read_data("yolo")


def test_counts_are_reported():
    write_dataset(f"{BOX_ROW}\n{BOX_ROW}\n0 .5 .5 0 .1")
    assert open_dataset("yolo").description == (
        "yolo data: 3 training and 3 validation images, 2 classes, 4 backgrounds, 2 boxes dropped for having no area, "
        "2 duplicate boxes dropped"
    )


@pytest.mark.parametrize(
    "paths",
    [
        "train: /content/pets/Images/train",
        "train: C:\\Users\\x\\pets\\Images\\train\nval: null",
        "path: D:\\pets\ntrain: Images\\train",
        "path: ../datasets/pets\ntrain: Images/train",
        "train: ../Images/train",
        "train: list.txt",
    ],
)
def test_paths_of_another_machine(paths):
    write_text("DATA.YAML", f"\ufeff{paths}\nnames: [cat]\n".replace("\n", "\r\n"))
    write_text("list.txt", "E:\\x\\Images\\train\\a b.PNG\r\n./Images/train/b.png\r\n")
    for name in ("a b.PNG", "b.png"):
        write_images(f"Images/train/{name}")
        write_text(f"Labels/train/{Path(name).stem}.TXT", BOX_ROW)
    dataset = read_data("yolo")
    assert_boxes(dataset.train[0], [BOX])
    assert_boxes(dataset.val[0], [BOX])


@pytest.mark.parametrize(("data_directory", "other_directory"), [("pets", "configs/pets"), ("store/pets", "configs")])
def test_relative_path_is_resolved_as_in_ultralytics(data_directory, other_directory, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(Path.cwd()))
    write_text("Ultralytics/settings.json", json.dumps({"datasets_dir": str(Path("store").absolute())}))
    write_dataset(root=data_directory)
    write_text("configs/pets.yaml", f"path: pets\n{DESCRIPTION}")
    assert list_top_directories(read_data("yolo", "configs/pets.yaml").val) == [data_directory.partition("/")[0]]

    write_dataset(root=other_directory)
    with pytest.raises(QpipeError, match="'path: pets' may mean any of"):
        read_data("yolo", "configs/pets.yaml")


@pytest.mark.parametrize(("declared_split", "other_split"), [("train", "val"), ("val", "train")])
def test_undeclared_split_directory_prevents_a_holdout(declared_split, other_split):
    write_dataset(description=f"{declared_split}: {declared_split}/images\nnames: [cat]")
    with pytest.raises(QpipeError, match=f"{other_split}' looks like another"):
        read_data("yolo")


def test_empty_validation_directory_is_refused():
    write_dataset(description=DESCRIPTION.replace("val/images", "val/labels"))
    with pytest.raises(QpipeError, match="'val' has no images"):
        read_data("yolo")


def test_limits():
    write_dataset(f"{BOX_ROW}\n" * 5001)
    with pytest.raises(QpipeError, match="5,001 boxes"):
        read_data("yolo")
    write_text("train/labels/a.txt", " " * 11_000_000)
    with pytest.raises(QpipeError, match="limit for such a file is 10 MB"):
        read_data("yolo")
    nested_aliases = "".join(f"a{depth + 1}: &a{depth + 1} [{f'*a{depth}, ' * 9}]\n" for depth in range(30))
    write_text("data.yaml", f"a0: &a0 x\n{nested_aliases}train: train/images\nnames: *a30")
    with pytest.raises(QpipeError, match="must be one name"):
        read_data("yolo")


@pytest.mark.parametrize("text", ["", "just words", "- a list"])
def test_yaml_without_keys_is_named(text):
    write_text("data.yaml", text)
    with pytest.raises(QpipeError, match=r"data\.yaml.*no keys"):
        read_data("yolo")


def test_demo_data_is_seeded():
    for directory in ("first", "second"):
        demo.write_box_dataset(Path(directory), train=2, val=2)
    assert Path("first/images/val/0001.jpg").read_bytes() == Path("second/images/val/0001.jpg").read_bytes()
    assert read_data("yolo", "first").classes == demo.CLASSES
