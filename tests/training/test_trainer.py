"""The settings of a run: groups, accumulation, `watch`, losses, callbacks, checkpoints and profiling."""

import json
import math
from pathlib import Path

import pytest
import torch

import qpipe
from qpipe.tasks import metrics
from qpipe.tasks.loading import create_loader
from qpipe.training.checkpoints import CHECKPOINT_NAME
from qpipe.training.divergence import diagnose_divergence
from qpipe.training.early_stopping import BestEpochTracker
from qpipe.training.objective import Objective
from qpipe.training.settings import TrainSettings
from tests.helpers import compute_difference, create_images
from tests.training import user_code
from tests.training.utils import find_changed_tensors, train_briefly

USER_MODULE = user_code.__name__


def test_groups_have_their_own_optimizer_and_learning_rate(model, dataset):
    groups = {"stem": {"lr": 0}, "body": {"layers": ["inner.*", "down"], "optimizer": "sgd", "lr": 1e-12}}
    trained = train_briefly(model, dataset, groups=groups, batchnorm="frozen")
    updated_names = {
        name
        for name, parameter in trained.named_parameters()
        if not torch.allclose(parameter, model.get_parameter(name), atol=1e-7)
    }
    assert updated_names == {"head.1.weight", "head.1.bias"}
    assert not any("running" in name for name in find_changed_tensors(model, trained))
    assert all(parameter.requires_grad for parameter in trained.parameters())


def test_a_group_that_matches_nothing_is_refused(model, dataset):
    with pytest.raises(qpipe.QpipeError, match=r"groups\.stme.*matches no parameter"):
        train_briefly(model, dataset, groups={"stme": {"lr": 0}})


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "sgd"])
def test_only_weights_decay(model, dataset, optimizer):
    trained = train_briefly(
        model, dataset, optimizer=optimizer, weight_decay=1, loss=user_code.compute_zero_loss, batchnorm="frozen"
    )
    weight_names = {name for name, parameter in model.named_parameters() if parameter.dim() > 1}
    assert find_changed_tensors(model, trained) == weight_names


def test_accumulation_equals_a_larger_batch(model, dataset):
    for node in model.graph.find_nodes(op="call_function", target=torch.ops.aten.dropout.default):
        model.bypass_node(node)
    settings = {"optimizer": "sgd", "batchnorm": "frozen", "lr": 0.05}
    large_batch = train_briefly(model, dataset, batch_size=16, **settings)
    accumulated = train_briefly(model, dataset, batch_size=8, accumulate=2, **settings)
    assert (
        compute_difference(large_batch, accumulated, create_images())
        < 1e-4
        < compute_difference(large_batch, model, create_images())
    )


def test_clipping_bounds_a_step(model, dataset):
    settings = {"optimizer": "sgd", "lr": 0.05, "momentum": 0, "weight_decay": 0}
    trained = train_briefly(model, dataset, epochs=1, batch_size=32, clip_norm=0.01, **settings)
    updates = [(new - old).flatten() for old, new in zip(model.parameters(), trained.parameters(), strict=True)]
    assert torch.cat(updates).norm().item() == pytest.approx(0.05 * 0.01, rel=0.01)


def test_ranges_freeze_at_their_step(quantized_model, dataset):
    snapshots = []
    train_briefly(quantized_model, dataset, freeze_ranges=4, on_epoch=lambda _, live: snapshots.append(live.copy()))
    assert {name.startswith("ranges") for name in find_changed_tensors(quantized_model, snapshots[0])} == {True, False}
    assert {name.startswith("ranges") for name in find_changed_tensors(*snapshots)} == {False}


@pytest.mark.parametrize("watch", ["loss", "error_rate"])
def test_the_best_epoch_is_kept_and_patience_stops_the_run(model, dataset, monkeypatch, watch):
    monkeypatch.setattr(metrics, "_USER_METRICS", {})

    @metrics.register_metric("error_rate", task=model.signature.task, higher_is_better=False)
    def compute_errors(outputs, labels):
        return outputs["logits"].argmax(1) != labels

    values = []
    snapshots = []

    def record_epoch(state, live_model):
        values.append(state.metrics["watched"])
        snapshots.append(live_model.copy())

    settings = {"epochs": 30, "lr": 0.1, "watch": watch, "patience": 2, "holdout": 0.25}
    trained = train_briefly(model, dataset, on_epoch=record_epoch, **settings)
    best_index = values.index(min(values))
    assert trained.report == {"epochs": best_index + 3, "best_epoch": best_index + 1}
    assert not find_changed_tensors(snapshots[best_index], trained)


def test_a_watched_nan_is_never_the_best(model):
    tracker = BestEpochTracker(direction=1, patience=None)
    for epoch, value in enumerate([math.nan, 0.1, math.nan], 1):
        tracker.record_epoch(epoch, model, value)
    assert tracker.epoch == 2


def test_an_unknown_watch_is_refused(model, dataset):
    with pytest.raises(qpipe.QpipeError, match=r"no 'map'\. Choose from: loss, top1"):
        train_briefly(model, dataset, watch="map")


def test_losses_and_callbacks_are_created_from_targets(model, dataset):
    step_counts = []
    trained = train_briefly(
        model,
        dataset,
        epochs=9,
        lr=0.05,
        loss={"_target_": f"{USER_MODULE}.compute_fixed_class_loss", "class_index": 2},
        callbacks=[{"_target_": f"{USER_MODULE}.StepCounter", "stop_epoch": 2}],
        log_metrics=lambda _, values: step_counts.append(values["steps"]),
    )
    assert step_counts == [4, 8]
    assert (trained(create_images(8)).argmax(1) == 2).all()
    assert find_changed_tensors(model, train_briefly(model, dataset, loss={"_target_": "torch.nn.CrossEntropyLoss"}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": 1e30}, r"first value that is not finite is in '\w+.*Decrease `lr`"),
        ({"loss": user_code.compute_infinite_loss}, "step 1 of epoch 1.*outputs are finite, but the loss"),
        ({"loss": user_code.compute_loss_with_infinite_gradient}, "the gradient of 'head"),
    ],
)
def test_divergence_raises_with_its_cause(model, dataset, settings, message):
    with pytest.raises(qpipe.QpipeError, match=message):
        train_briefly(model, dataset, **settings)


def test_a_non_finite_input_is_diagnosed(model, dataset):
    batch = next(iter(create_loader(dataset.train, model.signature)))
    batch.inputs[0][0, 0, 0, 0] = torch.nan
    assert "Check the data" in diagnose_divergence(Objective(model, None, TrainSettings()), batch, 0.1)


@pytest.mark.parametrize("variant", ["pruning", "qat"])
def test_an_interrupted_run_resumes_to_the_same_result(model, quantized_model, dataset, variant):
    initial_model = qpipe.prune(model, 0.5, schedule="cubic") if variant == "pruning" else quantized_model
    settings = {
        "epochs": 5,
        "lr": 1e-4,
        "ema": True,
        "watch": "top1",
        "groups": {"head": {"optimizer": "sgd"}, "down": {"optimizer": "muon"}},
        "freeze_ranges": 0.7,
        "callbacks": [{"_target_": f"{USER_MODULE}.StepCounter"}],
    }

    def run_training(directory, interrupted_epoch=None):
        curve = []
        snapshots = []

        def record_epoch(state, live_model):
            snapshots.append(live_model.copy())
            if state.epoch == interrupted_epoch:
                raise KeyboardInterrupt

        trained = train_briefly(
            initial_model,
            dataset,
            directory=directory,
            keep_checkpoint=True,
            on_epoch=record_epoch,
            log_metrics=lambda _, values: curve.append((values["loss"], values["steps"])),
            **settings,
        )
        return trained, curve, snapshots

    expected_model, expected_curve, expected_snapshots = run_training(None)
    with pytest.raises(KeyboardInterrupt):
        run_training("progress", interrupted_epoch=3)
    resumed_model, curve, snapshots = run_training("progress")
    assert curve == expected_curve
    assert len(snapshots) == 3
    assert not find_changed_tensors(resumed_model, expected_model)
    assert not find_changed_tensors(snapshots[-1], expected_snapshots[-1])
    assert resumed_model.history == expected_model.history

    checkpoint_path = Path("progress", CHECKPOINT_NAME)
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-1] + b"x")
    _, _, snapshots_after_corruption = run_training("progress")
    assert len(snapshots_after_corruption) == 5


def test_the_profile_has_named_regions(model, dataset):
    train_briefly(model, dataset, directory="run", teacher=model, profile=True, watch="top1")
    names = {event.get("name") for event in json.loads(Path("run/trace.json").read_text())["traceEvents"]}
    assert {"data", "student", "loss", "teacher", "backward", "optimizer", "evaluation"} <= names


def test_bf16_leaves_the_decoding_in_float32(detector, shapes):
    batch = next(iter(create_loader(shapes.val, detector.signature, 2)))
    for model in (detector.copy(), qpipe.quantize(detector, batch.inputs, max_damage=None)):
        fp32_loss = Objective(model, None, TrainSettings(), use_bf16=False)(batch)
        mixed_loss = Objective(model, None, TrainSettings(), use_bf16=True)(batch)
        mixed_loss.backward()
        assert mixed_loss.dtype == torch.float32
        assert 0 < abs(mixed_loss - fp32_loss) < 0.05 * fp32_loss
