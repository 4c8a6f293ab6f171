"""Validation images that are copies, and what other ranks reuse of the inspection."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFile

from qpipe import QpipeError
from qpipe.data import duplicates
from tests.data.fixtures import create_parent, list_paths, open_dataset, write_images


def write_splits(count=6):
    write_images(*(f"{split}/{index}.png" for split in ("train", "val") for index in range(count)), size=(256, 192))


def forbid_decoding(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("An image was decoded."))


def test_copies_are_left_out_of_validation():
    write_splits()
    Path("val/link.png").symlink_to("../train/0.png")
    shutil.copy("train/1.png", "val/bytes.png")
    Image.open("train/2.png").save("val/encoded.jpg", quality=60)
    Image.open("train/3.png").resize((128, 128)).save("val/resized.jpg")
    shutil.copy("val/0.png", "val/repeated.png")
    data = open_dataset("images")
    assert list_paths(data.dataset.val) == [f"val/{index}.png" for index in range(6)]
    assert len(data.dataset.train) == 6
    assert data.counts["excluded_copies"] == 5
    assert "5 copies left out of validation" in data.description


def test_validation_split_of_mostly_copies_is_refused():
    write_splits()
    for index in range(4):
        Image.open(f"train/{index}.png").resize((200, 150)).save(f"val/{index}.png")
    with pytest.raises(QpipeError, match=r"4 of the 6 validation images.*val/0\.png' repeats '.*train/0\.png"):
        open_dataset("images")


def test_holdout_does_not_separate_copies():
    for index in range(20):
        write_images(f"{index}_a.png", size=(128, 128))
        Image.open(f"{index}_a.png").save(f"{index}_b.jpg")
    dataset = open_dataset("images").dataset
    train_names = {path.partition("_")[0] for path in list_paths(dataset.train)}
    val_names = [path.partition("_")[0] for path in list_paths(dataset.val)]
    assert len(val_names) == len(set(val_names)) == 4
    assert train_names.isdisjoint(val_names)


def test_fixed_camera_images_are_no_copies_and_cost_linear_time(monkeypatch):
    write_images(".background.png", size=(256, 256))
    for index in range(30):
        image = Image.open(".background.png")
        ImageDraw.Draw(image).circle((10 + 4 * index, 100), 4, "white", "black")
        image.save(create_parent(f"frames/{index}.png"))
    decoded_paths = []
    read_pixels = duplicates._read_reduced_image
    monkeypatch.setattr(
        duplicates, "_read_reduced_image", lambda path, side: decoded_paths.append(path) or read_pixels(path, side)
    )
    assert open_dataset("images").inspection["duplicate_groups"] == []
    assert 0 < len(decoded_paths) <= 2 * 30


def test_flat_and_noisy_images_are_no_copies():
    random = np.random.default_rng(0)
    for index in range(10):
        Image.new("RGB", (32, 32), (100 + index, 100, 100)).save(f"flat{index}.png")
        Image.fromarray(random.integers(120, 136, (128, 128, 3), np.uint8)).save(f"noise{index}.png")
    assert open_dataset("images").inspection["duplicate_groups"] == []


def test_second_run_decodes_nothing(monkeypatch):
    write_splits()
    Image.open("train/2.png").save("val/encoded.jpg")
    expected_digest = open_dataset("images").digest
    forbid_decoding(monkeypatch)
    assert open_dataset("images").digest == expected_digest


def test_other_rank_gets_the_same_data_without_decoding(monkeypatch):
    for index in range(10):
        write_images(f"images/{index}.png", size=(64, 64))
        Image.fromarray(np.eye(64, dtype=np.uint8) * 255).save(create_parent(f"masks/{index}.png"))
        Image.open(f"images/{index}.png").save(f"images/copy{index}.jpg", quality=95)
        shutil.copy(f"masks/{index}.png", f"masks/copy{index}.png")
    expected = open_dataset("masks")
    inspection = json.loads(json.dumps(expected.inspection))
    shutil.rmtree(".cache")
    forbid_decoding(monkeypatch)
    actual = open_dataset("masks", inspection=inspection)
    assert actual.digest == expected.digest
    assert actual.counts == expected.counts
    assert actual.counts["excluded_copies"] == 2

    Path("images/0.png").unlink()
    Path("masks/0.png").unlink()
    with pytest.raises(QpipeError, match="differs from the first rank's"):
        open_dataset("masks", inspection=inspection)
