"""Batches from the user's own function."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from qpipe import QpipeError
from qpipe.data import tensors
from tests.data.fixtures import open_dataset


def create_batches(counts):
    return {split: (torch.randn(2, 3) for _ in range(count)) for split, count in counts.items()}


def create_endless_batches():
    return (torch.randn(2, 3) for _ in itertools.count())


def create_shuffled_loaders():
    examples = [(torch.randn(3), index % 2) for index in range(40)]
    return {split: DataLoader(examples, batch_size=4, shuffle=True) for split in ("train", "val")}


def create_overlapping_batches():
    batches = list(torch.randn(8, 2, 3))
    return {"train": batches[:4], "val": batches[3:]}


def create_repeated_batches():
    return list(torch.randn(10, 2, 3)) * 3


def open_batches(function, arguments=None, **settings):
    return open_dataset(
        "custom", None, _target_=f"{__name__}.{function.__name__}", arguments=arguments or {}, **settings
    )


@pytest.mark.parametrize("val_key", ["val", "valid", "test"])
def test_all_batches_are_read(val_key):
    data = open_batches(create_batches, {"counts": {"train": 2, val_key: 300}})
    assert (data.counts["train"], data.counts["val"]) == (2, 300)


def test_unknown_key_is_refused_until_it_is_selected():
    arguments = {"counts": {"train": 5, "night": 3}}
    with pytest.raises(QpipeError, match=r"'night', 'train'\. Set data\.val"):
        open_batches(create_batches, arguments)
    assert open_batches(create_batches, arguments, val="night").counts["val"] == 3


def test_empty_split_is_refused():
    with pytest.raises(QpipeError, match=r"'val'.* has no batches"):
        open_batches(create_batches, {"counts": {"train": 5, "val": 0}})


@pytest.mark.parametrize("limit_name", ["_MAX_UNSIZED_BATCH_COUNT", "_MAX_UNSIZED_BYTE_COUNT"])
def test_endless_iterator_needs_max_batches(limit_name, monkeypatch):
    monkeypatch.setattr(tensors, limit_name, 20)
    with pytest.raises(QpipeError, match=r"may be endless\. Set data\.max_batches"):
        open_batches(create_endless_batches)
    data = open_batches(create_endless_batches, max_batches=50)
    assert (data.counts["train"], data.counts["val"], data.counts["max_batches"]) == (40, 10, 50)
    assert "cut at data.max_batches=50" in data.description


def test_shuffled_copy_of_the_training_data_is_refused():
    with pytest.raises(QpipeError, match=r"10 of the 10 validation batches .* are copies"):
        open_batches(create_shuffled_loaders)


def test_copied_batch_is_left_out_of_validation():
    counts = open_batches(create_overlapping_batches).counts
    assert (counts["val"], counts["excluded_copies"]) == (4, 1)


def test_holdout_does_not_separate_repeated_batches():
    counts = open_batches(create_repeated_batches).counts
    assert (counts["train"], counts["val"]) == (24, 2)
