"""`train_model` on qpipe's own samples: float training, QAT and pruning."""

from pathlib import Path

import pytest
import torch

import qpipe
from qpipe.data.dataset import Sample
from qpipe.evaluation.scoring import score_model
from qpipe.ir.layers import compute_weight_sparsity
from qpipe.training.api import train_model
from qpipe.training.schedule import create_schedule
from qpipe.training.settings import TrainSettings
from tests.helpers import compute_difference, count_parameters, create_classifier, create_images
from tests.training.utils import create_untrained_model, find_changed_tensors, train_briefly


def test_a_detector_learns_from_scratch(detector, shapes):
    assert score_model(detector, shapes.val)["map50"] > 0.3


def test_training_is_repeatable_and_has_no_side_effects(model, dataset):
    original = model.copy()
    random_state = torch.get_rng_state()
    first, second, other_seed = (train_briefly(model, dataset, teacher=model, seed=seed) for seed in (0, 0, 1))
    assert not find_changed_tensors(first, second)
    assert find_changed_tensors(first, other_seed)
    assert not find_changed_tensors(original, model)
    assert model.history == original.history
    assert torch.equal(torch.get_rng_state(), random_state)


def test_as_needed_trains_only_an_untrained_model(model, dataset):
    trained = train_briefly(model, dataset, epochs="as_needed", longer=0.1)
    assert find_changed_tensors(model, trained)
    unchanged = train_briefly(trained, dataset, epochs="as_needed")
    assert not find_changed_tensors(trained, unchanged)
    assert unchanged.history == trained.history
    assert unchanged.report == {"epochs": 0}


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "sgd"])
def test_frozen_parameters_stay_frozen(model, dataset, optimizer):
    frozen_names = {name for name, _ in model.named_parameters() if name.startswith("stem")}
    for name in frozen_names:
        model.get_parameter(name).requires_grad_(False)
    trained = train_briefly(model, dataset, optimizer=optimizer, ema=True)
    assert frozen_names.isdisjoint(find_changed_tensors(model, trained))
    assert {name for name, parameter in trained.named_parameters() if not parameter.requires_grad} == frozen_names


def test_the_qat_schedule_derives_from_the_float_schedule(model, dataset):
    trained = train_model(model, dataset.train[:4], epochs=20, lr=0.01, batch_size=4)
    schedule = create_schedule(TrainSettings(), qpipe.quantize(trained, [create_images()]), 100)
    assert (schedule.epochs, schedule.batch_size, schedule.ema) == (2, 4, False)
    assert schedule.lr == pytest.approx(0.01 / 100)


def test_qat_without_labels_approaches_the_teacher_and_learns_ranges(dataset):
    teacher = create_untrained_model(create_classifier(), dataset.classes, side=16)
    student = qpipe.quantize(
        teacher, [create_images(32)], weight_bits=4, correction="none", rounding="nearest", max_damage=None
    )
    losses = []
    trained = train_model(
        student,
        dataset.train,
        teacher=teacher,
        epochs=4,
        lr=3e-4,
        label_weight=0,
        log_metrics=lambda _, metrics: losses.append(metrics["loss"]),
    )
    inputs = create_images(64)
    assert compute_difference(teacher, trained, inputs) < compute_difference(teacher, student, inputs)
    assert losses[-1] < losses[0]
    assert any(name.startswith("ranges") for name in find_changed_tensors(student, trained))


def test_qat_that_raises_the_loss_returns_its_input(model, quantized_model, dataset):
    trained = train_briefly(quantized_model, dataset, teacher=model, epochs=1, lr=0.1, label_weight=0)
    assert not find_changed_tensors(quantized_model, trained)


def test_a_run_without_any_loss_is_refused(model, dataset):
    with pytest.raises(qpipe.QpipeError, match="nothing to learn from"):
        train_briefly(model, dataset, label_weight=0)


def test_partly_labelled_samples_are_refused(model, dataset):
    with pytest.raises(qpipe.QpipeError, match=r"1 of 9 training samples have no label.*extra\.jpg"):
        train_model(model, [*dataset.train[:8], Sample(Path("extra.jpg"))])


@pytest.mark.parametrize("schedule", ["one_shot", "linear", "cubic"])
def test_channel_masks_hold_through_training(model, dataset, schedule):
    masked = qpipe.prune(model, 0.5, schedule=schedule)
    small = qpipe.speedup(train_briefly(masked, dataset, ema=True, epochs=4))
    assert (
        count_parameters(small)
        == count_parameters(qpipe.speedup(qpipe.prune(model, 0.5)))
        < count_parameters(model) / 2
    )
    assert count_parameters(train_briefly(small, dataset)) == count_parameters(small)


@pytest.mark.parametrize("schedule", ["one_shot", "cubic"])
def test_sparsity_holds_through_training_and_qat(model, dataset, schedule):
    sparse = qpipe.prune(model, 0.6, pattern="unstructured", schedule=schedule)
    trained = train_briefly(sparse, dataset, ema=True, epochs=4)
    assert compute_weight_sparsity(trained) == pytest.approx(0.6, abs=0.01)
    fine_tuned = train_briefly(qpipe.quantize(trained, [create_images()]), dataset)
    assert compute_weight_sparsity(fine_tuned) == pytest.approx(0.6, abs=0.02)
