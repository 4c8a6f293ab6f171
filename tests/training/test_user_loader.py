"""`train_model` on a user's own loader."""

import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import qpipe
from qpipe.training.api import train_model
from tests.helpers import (
    capture_module,
    compute_difference,
    count_parameters,
    create_chain,
    create_classifier,
    create_images,
)
from tests.training.user_code import StepCounter
from tests.training.utils import find_changed_tensors


@pytest.fixture(scope="module")
def captured_model():
    """A classifier that was never described."""
    torch.manual_seed(0)
    return capture_module(create_classifier())


@pytest.fixture
def examples():
    """Images whose class is their brightest channel."""
    labels = torch.arange(64) % 3
    return TensorDataset(create_images(64) + functional.one_hot(labels)[:, :, None, None], labels)


@pytest.fixture
def loader(examples):
    return DataLoader(examples, batch_size=8, shuffle=True)


def compute_accuracy(model, examples):
    inputs, labels = examples.tensors
    return (model(inputs).argmax(1) == labels).float().mean()


def test_a_captured_classifier_learns_from_class_indices(captured_model, examples, loader):
    trained = train_model(captured_model, loader, epochs=4, lr=0.01)
    assert compute_accuracy(captured_model, examples) < 0.7 < 0.95 < compute_accuracy(trained, examples)
    assert trained.signature == captured_model.signature
    assert not trained.training


def test_a_pruned_model_learns_from_labels_and_its_teacher(captured_model, examples, loader):
    teacher = train_model(captured_model, loader, epochs=4, lr=0.01)
    small = qpipe.speedup(qpipe.prune(teacher, ratio=0.7))
    assert compute_accuracy(train_model(small, loader, teacher=teacher), examples) > 0.95
    with_labels, without_labels = (
        train_model(small, loader, teacher=teacher, epochs=1, label_weight=weight) for weight in (1, 0)
    )
    assert find_changed_tensors(with_labels, without_labels)


def test_inputs_alone_suffice_for_a_pruning_schedule_and_for_qat(captured_model):
    batches = [create_images(8) for _ in range(8)]
    scheduled = qpipe.prune(captured_model, 0.5, schedule="cubic", batches=batches)
    small = qpipe.speedup(train_model(scheduled, batches, teacher=captured_model, epochs=2))
    assert count_parameters(small) < count_parameters(captured_model) / 2
    quantized = qpipe.quantize(small, batches, weight_bits=4, correction="none", rounding="nearest", max_damage=None)
    trained = train_model(quantized, batches, teacher=small, epochs=4, lr=3e-4)
    inputs = torch.cat(batches)
    assert compute_difference(small, trained, inputs) < compute_difference(small, quantized, inputs)


def test_a_callable_loss_gets_the_labels_and_callbacks_may_be_objects():
    inputs = torch.randn(64, 4)
    targets = inputs.sum(1, keepdim=True)
    regressor = qpipe.capture(nn.Linear(4, 1), (inputs[:2],))
    counter = StepCounter()
    batches = list(zip(inputs.split(8), targets.split(8), strict=True))
    trained = train_model(regressor, batches, loss=nn.MSELoss(), callbacks=[counter], epochs=10, lr=0.1)
    assert functional.mse_loss(trained(inputs), targets) < 0.01
    assert counter.step_count == 80


def test_a_detector_learns_from_padded_boxes(detector):
    targets = {"boxes": torch.tensor([[[8.0, 8, 40, 40]]] * 2), "labels": torch.tensor([[1], [2]])}
    losses = []
    batches = [(create_images(2, 64), targets)] * 4
    train_model(detector, batches, epochs=3, log_metrics=lambda _, metrics: losses.append(metrics["loss"]))
    assert losses[-1] < losses[0]


def test_a_loader_without_a_length_is_streamed(captured_model):
    live_batches = weakref.WeakSet()
    live_counts = []

    class BatchStream(IterableDataset):
        def __iter__(self):
            for _ in range(20):
                batch = create_images(2)
                live_batches.add(batch)
                live_counts.append(len(live_batches))
                yield batch

    counter = StepCounter()
    stream = DataLoader(BatchStream(), batch_size=None)
    train_model(captured_model, stream, teacher=captured_model, epochs=2, callbacks=[counter])
    assert counter.step_count == 40
    assert max(live_counts) <= 4


def test_a_last_batch_of_one_row_leaves_batch_norm_finite(examples):
    module = create_chain(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    trained = train_model(capture_module(module), DataLoader(examples, batch_size=9), epochs=1)
    assert trained(create_images()).isfinite().all()


def test_watch_is_measured_on_the_holdout_loader(captured_model, examples, loader):
    scores = []
    trained = train_model(
        captured_model,
        loader,
        holdout_loader=DataLoader(examples, batch_size=16),
        watch="top1",
        epochs=3,
        log_metrics=lambda _, metrics: scores.append(metrics["watched"]),
    )
    assert compute_accuracy(trained, examples) == max(scores)


def test_only_the_same_call_resumes_from_a_directory(captured_model, loader):
    def interrupt_third_epoch(state, _):
        if state.epoch == 3:
            raise KeyboardInterrupt

    def train_after_interruption(**settings):
        with pytest.raises(KeyboardInterrupt):
            train_model(captured_model, loader, epochs=4, directory="run", on_epoch=interrupt_third_epoch)
        epochs = []
        trained = train_model(
            captured_model,
            loader,
            epochs=4,
            directory="run",
            on_epoch=lambda state, _: epochs.append(state.epoch),
            **settings,
        )
        return trained, epochs

    resumed, epochs = train_after_interruption()
    assert epochs == [3, 4]
    assert not find_changed_tensors(resumed, train_model(captured_model, loader, epochs=4))
    assert not list(Path("run").iterdir())
    assert train_after_interruption(lr=0.02)[1] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"augment": {"flip": 0}}, "`augment` cannot apply"),
        ({"batch_size": 4}, "`batch_size` cannot apply"),
        ({"watch": "loss", "holdout": 0.2}, "`holdout` cannot apply"),
        ({"watch": "loss"}, "`watch` needs `holdout_loader`"),
        ({"holdout_loader": [create_images()]}, "`holdout_loader` needs `watch`"),
        ({"profile": True}, "`profile` needs `directory`"),
        ({"epoch": 1}, "Did you mean 'epochs'"),
        ({"loss": nn.CrossEntropyLoss}, "is a class"),
        ({"callbacks": [print]}, "has none of the methods"),
        ({"teacher": nn.Linear(1, 1)}, "takes a captured model"),
    ],
)
def test_arguments_that_cannot_apply_are_refused(captured_model, loader, arguments, message):
    with pytest.raises(qpipe.QpipeError, match=message):
        train_model(captured_model, loader, **arguments)


class SingleUseLoader:
    def __init__(self, batches):
        self.iterator = iter(batches)

    def __iter__(self):
        return self.iterator


@pytest.mark.parametrize(
    ("create_loader", "message"),
    [
        (iter, "one-shot iterator"),
        (SingleUseLoader, "yields no batches when it is iterated again"),
        (lambda loader: loader.dataset, "not TensorDataset"),
        (lambda _: [], "nothing to learn from"),
        (lambda _: [create_images()], "nothing to learn from"),
        (lambda _: [(create_images(), torch.full([4], 3))], "3 classes"),
    ],
)
def test_unusable_loaders_are_refused(captured_model, loader, create_loader, message):
    with pytest.raises(qpipe.QpipeError, match=message):
        train_model(captured_model, create_loader(loader))
