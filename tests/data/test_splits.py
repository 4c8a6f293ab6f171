"""Which samples train and which validate."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qpipe import QpipeError
from qpipe.data.dataset import Dataset, Sample, remap_classes
from qpipe.data.holdout import hold_out_samples
from qpipe.data.labels import ClassLabel
from qpipe.data.settings import DataSettings
from tests.data.fixtures import (
    list_paths,
    list_top_directories,
    read_data,
    write_class_images,
    write_images,
    write_text,
)


def write_splits(*splits):
    write_class_images(*(f"{split}/{name}" for split in splits for name in ("cat", "dog")))


@pytest.mark.parametrize("data_format", ["imagefolder", "images"])
@pytest.mark.parametrize(
    "splits",
    [
        ("training_set", "test_set"),
        ("Training", "Testing"),
        ("train", "eval"),
        ("train", "dev", "test"),
        ("seg_train", "seg_test"),
        ("TrainData", "ValData"),
        ("train", "val", "valid", "test"),
    ],
)
def test_splits_are_recognized_by_name(data_format, splits):
    write_splits(*splits)
    dataset = read_data(data_format)
    assert dataset.classes == (("cat", "dog") if data_format == "imagefolder" else ())
    assert list_top_directories(dataset.train) == [splits[0]]
    assert list_top_directories(dataset.val) == [splits[1]]


@pytest.mark.parametrize("data_format", ["imagefolder", "images"])
def test_settings_select_splits_with_any_name(data_format):
    write_splits("2023", "sets/north", "val")
    dataset = read_data(data_format, train=2023, val="sets/north/")
    assert list_top_directories(dataset.train) == ["2023"]
    assert list_top_directories(dataset.val) == ["sets"]
    with pytest.raises(QpipeError, match=r"data\.val: there is no split 'south'"):
        read_data(data_format, val="south")


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["train/cat", "train/dog", "other/cat"], "which split to validate on"),
        (["train/cat", "train/dog", "dev/cat", "eval/cat"], "same role"),
        (["north/cat", "north/dog", "south/cat", "south/dog"], "may be splits or classes"),
        (["cat", "dog", "val"], "no class directories"),
        (["train/cat", "train/dog", "val"], "no class directories"),
        (["train", "val"], "no class directories"),
        (["train/cat", "train/dog", "val/images"], "classes that 'train' lacks"),
        (["pets/cat", "pets/dog"], r"only the class 'pets'.*data\.root=.*pets"),
        (["pets/train/cat", "pets/train/dog", "pets/val/cat"], r"Set data\.root=.*pets"),
    ],
)
def test_ambiguous_class_layouts_are_refused(directories, message):
    write_class_images(*directories)
    with pytest.raises(QpipeError, match=message):
        read_data("imagefolder")


def test_classes_may_be_named_like_splits():
    write_class_images("bus", "test_tube", "train", "bullet_train")
    assert read_data("imagefolder").classes == ("bullet_train", "bus", "test_tube", "train")


def test_root_split_selects_classes_with_equal_subdirectories():
    write_class_images("cat/day", "cat/night", "dog/day", "dog/night")
    assert read_data("imagefolder", train=".").classes == ("cat", "dog")


@pytest.mark.parametrize("pattern", ["{name}/{split}", "{split}/{split}/{name}"])
def test_nested_class_layouts(pattern):
    write_class_images(*(pattern.format(name=name, split=split) for name in ("a", "b") for split in ("train", "val")))
    dataset = read_data("imagefolder")
    assert dataset.classes == ("a", "b")
    assert all("val/" in path for path in list_paths(dataset.val))


def test_unread_split_list_prevents_a_holdout():
    write_class_images("cat", "dog")
    write_text("meta/test.txt", "cat/0.png")
    with pytest.raises(QpipeError, match=r"test\.txt' looks like another"):
        read_data("imagefolder")


def test_val_fraction_is_used_or_refused():
    write_splits("train", "val")
    with pytest.raises(QpipeError, match=r"data\.val_fraction has no effect"):
        read_data("imagefolder", val_fraction=0.5)
    assert list_top_directories(read_data("imagefolder", train="train", val_fraction=0.5).val) == ["train"]


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"format": "demo", "val": "test"}, "val"),
        ({"format": "demo", "val_fraction": 0.2}, "val_fraction"),
        ({"format": "voc", "root": ".", "arguments": {"a": 1}}, "arguments"),
        ({"format": "voc", "root": ".", "_target_": "a.b"}, "_target_"),
        ({"format": "voc", "root": ".", "max_batches": 3}, "max_batches"),
        ({"format": "voc", "root": ".", "val": "a", "val_fraction": 0.1}, "val_fraction"),
        ({"format": "pairs", "root": ".", "ignore_value": 0}, "ignore_value"),
        ({"format": "custom", "_target_": "a.b", "image_size": 32}, "image_size"),
    ],
)
def test_settings_without_effect_are_refused(settings, name):
    with pytest.raises(QpipeError, match=rf"data\.{name} has no effect"):
        DataSettings.parse(settings, "data")


def test_validation_split_with_fewer_classes_keeps_the_indices():
    write_images("train/cat/a.png", "train/dog/a.png", "val/dog/b.png")
    assert read_data("imagefolder").val[0].label.index == 1


def test_class_names_are_unicode_normalized():
    composed = "caf\u00e9"
    decomposed = "cafe\u0301"
    write_images(f"train/{composed}/a.png", "train/tea/a.png", f"val/{decomposed}/b.png")
    dataset = read_data("imagefolder")
    assert dataset.classes == (composed, "tea")
    assert remap_classes(dataset, ["tea", decomposed]).val[0].label.index == 1


def test_holdout_does_not_depend_on_the_location():
    write_class_images("first/cat", "first/dog", "first/.hidden", count=10)
    shutil.copytree("first", "deeper/second")
    expected_paths = list_paths(read_data("imagefolder", "first").val, "first")
    assert len(expected_paths) == 4
    assert list_paths(read_data("imagefolder", "deeper/second").val, "deeper/second") == expected_paths


def select_holdout(class_indices):
    samples = [Sample(Path(f"{index}.png"), ClassLabel(label)) for index, label in enumerate(class_indices)]
    dataset = hold_out_samples(Dataset((), samples, []), DataSettings(format="demo"))
    return {int(sample.path.stem) for sample in dataset.val}


@given(st.lists(st.integers(0, 6), min_size=2, max_size=500))
def test_adding_an_image_moves_at_most_one_other(class_indices):
    moved_indices = select_holdout(class_indices) ^ select_holdout(class_indices[:-1])
    assert len(moved_indices - {len(class_indices) - 1}) <= 1


@pytest.mark.parametrize("class_count", [1, 2, 3, 4, 7, 12])
def test_holdout_of_50_images_has_10_and_every_class(class_count):
    val_indices = select_holdout([index % class_count for index in range(50)])
    assert 10 <= len(val_indices) < 10 + class_count
    assert {index % class_count for index in val_indices} == set(range(class_count))
