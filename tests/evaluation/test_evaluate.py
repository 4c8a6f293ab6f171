"""`evaluate_model` on users' modules, files and loaders."""

import json
import math
from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qpipe
from qpipe.evaluation.evaluate import evaluate_model
from qpipe.evaluation.evidence import find_misnumbered_classes
from qpipe.evaluation.predictors import Predictor
from qpipe.tasks.metrics import register_metric
from qpipe.tasks.registry import get_metrics
from tests.evaluation.user_code import ColourClassifier, create_examples

IMAGES, LABELS = create_examples(40)
BATCHES = list(zip(IMAGES.split(16), LABELS.split(16), strict=True))
CLASSIFIER = ColourClassifier().requires_grad_(False)


@cache
def capture_classifier():
    return qpipe.capture(CLASSIFIER, (IMAGES[:2],))


class FunctionPredictor(Predictor):
    """A function of the images, with the signature of the undescribed classifier."""

    def __init__(self, function, **changes):
        self.function = function
        self.signature = capture_classifier().signature.replace(**changes)
        self.target = None

    def predict(self, inputs):
        outputs = self.function(*inputs)
        return list(outputs) if isinstance(outputs, tuple) else [outputs]


def compare_functions(function, baseline=CLASSIFIER, batches=BATCHES, **settings):
    return evaluate_model(FunctionPredictor(function), batches, FunctionPredictor(baseline), seconds=0, **settings)


def test_a_file_against_a_plain_module_gives_the_metrics_of_validate():
    qpipe.export(capture_classifier(), "model.onnx", batch=4)
    module = ColourClassifier().train()
    loader = DataLoader(TensorDataset(IMAGES[:38], LABELS[:38]), batch_size=7)
    metrics = evaluate_model("model.onnx", iter(loader), against=module, seconds=0.01)
    assert (metrics["top1"], metrics["baseline_top1"], metrics["drop"]) == (1, 1, 0)
    assert metrics["output_error"] < 1e-5
    assert metrics["speedup_low"] < metrics["speedup"] < metrics["speedup_high"]
    assert metrics["latency_ms_low"] < metrics["latency_ms"] < metrics["latency_ms_high"]
    assert metrics.keys() >= {"size_mb", "baseline_size_mb", "baseline_latency_ms", "integer_share"}
    assert (metrics.problems, len(metrics.records[0]), module.training) == ([], 38, True)
    assert json.loads(json.dumps(metrics)) == metrics
    with pytest.raises(qpipe.QpipeError, match="fixed at 4"):
        evaluate_model("model.onnx", loader, batch_size=2)


@pytest.mark.parametrize(
    "batches",
    [
        [{"images": IMAGES, "labels": LABELS}],
        [[IMAGES, LABELS.tolist(), ["name"] * 40]],
        [(tuple(IMAGES), LABELS[:, None].int())],
    ],
)
def test_each_form_of_batch_is_scored(batches):
    assert evaluate_model(capture_classifier(), batches, seconds=0) == {"top1": 1}


def test_a_detector_is_scored_on_torchvision_targets():
    box = torch.tensor([[1.0, 1, 6, 6]])

    def detect(images):
        return box.repeat(len(images), 1, 1), CLASSIFIER(images).softmax(1)[:, None]

    outputs = [{"name": role, "role": role} for role in ("boxes", "scores")]
    detector = FunctionPredictor(detect, task="detection", outputs=outputs, classes=list("abcd"))
    targets = [{"boxes": box, "labels": label[None]} for label in LABELS]
    assert evaluate_model(detector, [(IMAGES, targets)], seconds=0)["map"] == pytest.approx(1)
    swapped_labels = torch.tensor([1, 0, 2, 3])[LABELS]
    padded_targets = {"boxes": box.repeat(40, 1, 1), "labels": swapped_labels[:, None]}
    assert "'a' as 'b'" in evaluate_model(detector, [(IMAGES, padded_targets)], seconds=0).problems[0]


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no batches"),
        ([(IMAGES, LABELS + 1)], "class index 4"),
        ([BATCHES[0], IMAGES], "others have none"),
        ([IMAGES[:, :2]], "has shape"),
    ],
)
def test_bad_batches_are_refused(batches, message):
    with pytest.raises(qpipe.QpipeError, match=message):
        evaluate_model(capture_classifier(), batches, seconds=0)


def test_without_labels_there_is_an_output_error_and_no_drop():
    metrics = compare_functions(lambda images: 1.25 * CLASSIFIER(images), batches=[IMAGES])
    assert metrics == pytest.approx({"output_error": 0.25})


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_the_output_error_shows_bad_examples_of_any_magnitude_however_they_are_batched(scale):
    images = IMAGES.clone()
    images[32:] *= scale

    def zero_last_examples(batch):
        is_bad = (batch[:, None] == images[32:]).flatten(2).all(2).any(1)
        return CLASSIFIER(batch) * ~is_bad[:, None]

    errors = [compare_functions(zero_last_examples, batches=images.split(size))["output_error"] for size in (1, 13, 39)]
    assert errors == pytest.approx([errors[0]] * 3)
    assert errors[0] > 0.44  # the root of one fifth


def test_the_drop_has_a_paired_interval():
    metrics = compare_functions(lambda images: CLASSIFIER(images) - torch.tensor([9, 0, 0, 0]))
    standard_error = math.sqrt(0.25 * 0.75 / 39)
    assert metrics["drop"] == 0.25
    assert metrics["drop_high"] - 0.25 == pytest.approx(2.023 * standard_error, rel=1e-3)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("title", ["model", "baseline"])
@pytest.mark.parametrize("batches", [BATCHES, [IMAGES]])
def test_one_non_finite_output_invalidates_every_score(value, title, batches):
    def corrupt(images):
        return CLASSIFIER(images).masked_fill((images == IMAGES[-1]).flatten(1).all(1)[:, None], value)

    functions = (corrupt, CLASSIFIER) if title == "model" else (CLASSIFIER, corrupt)
    metrics = compare_functions(*functions, batches)
    assert f"The {title} gives NaN or infinite outputs for 1 of 40" in metrics.problems[0]
    assert all(map(math.isnan, metrics.values()))


@pytest.mark.parametrize(
    ("baseline", "batches", "message"),
    [
        (lambda images: torch.ones(len(images), 4), [IMAGES], "same outputs for all 40"),
        (lambda images: torch.zeros(0, 7), [IMAGES], "same outputs for all 40"),
        (lambda images: images[:, 0, 0, :4], BATCHES, "not significantly better than chance"),
        (CLASSIFIER, [(IMAGES[::4], LABELS[::4])], "not significantly better than chance"),
        (ColourClassifier(order=(1, 2, 3, 0)), BATCHES, "in another order"),
        (ColourClassifier(order=(0, 1, 3, 2)), BATCHES, "predicts '2' as '3', '3' as '2'"),
        (CLASSIFIER, [IMAGES[:9]], "at least 10 validation examples, and the data has 9"),
    ],
)
def test_a_comparison_without_evidence_is_a_problem(baseline, batches, message):
    assert message in " ".join(compare_functions(baseline, baseline, batches).problems)


def test_ten_correct_examples_are_evidence():
    assert compare_functions(CLASSIFIER, batches=[(IMAGES[:10], LABELS[:10])]).problems == []


@pytest.mark.parametrize(("class_count", "examples_per_class"), [(3, 4), (10, 5), (100, 2), (1000, 5), (1000, 50)])
def test_confusable_classes_are_not_taken_for_a_wrong_order(class_count, examples_per_class):
    random = np.random.default_rng(0)
    expected = np.repeat(np.arange(class_count), examples_per_class)
    for _ in range(10):
        predicted = np.where(random.random(len(expected)) < 0.35, expected ^ 1, expected)
        assert find_misnumbered_classes(Counter(zip(expected.tolist(), predicted.tolist(), strict=True))) == []


def test_two_swapped_classes_among_a_hundred_are_found():
    confusions = Counter({(index, index): 20 for index in range(2, 100)})
    confusions.update({(0, 1): 17, (0, 0): 1, (0, 5): 2, (1, 0): 20})
    assert find_misnumbered_classes(confusions) == [(0, 1), (1, 0)]


def test_a_registered_metric_has_a_baseline_and_a_drop_in_its_own_direction():
    @register_metric("log_loss", task="classification", higher_is_better=False)
    def compute_log_loss(outputs, targets):
        return nn.functional.cross_entropy(outputs["logits"], targets, reduction="none")

    metrics = compare_functions(lambda images: CLASSIFIER(images) / 4, metric="log_loss")
    assert not get_metrics()["log_loss"].higher_is_better
    assert metrics["baseline_log_loss"] == pytest.approx(nn.functional.cross_entropy(CLASSIFIER(IMAGES), LABELS).item())
    assert metrics["drop"] == pytest.approx(metrics["log_loss"] - metrics["baseline_log_loss"])
    assert 0 < metrics["drop_low"] < metrics["drop"] < metrics["drop_high"]


def test_a_metric_for_a_model_without_a_task_gets_the_whole_batch():
    @register_metric("worst_error", task=None, higher_is_better=False, reduce=np.max)
    def compute_errors(outputs, batch):
        (predictions,) = outputs.values()
        return (predictions - batch[1]).abs()

    batches = [(IMAGES, CLASSIFIER(IMAGES))]
    assert "drop" not in compare_functions(CLASSIFIER, batches=batches)
    metrics = compare_functions(lambda images: CLASSIFIER(images) + 2, batches=batches, metric="worst_error")
    assert metrics["drop"] == pytest.approx(2)


def test_a_baseline_that_scores_zero_in_the_gated_metric_is_a_problem():
    register_metric("rare_recall", task="classification")(lambda outputs, targets: targets > 9)
    assert "rare_recall is 0" in compare_functions(CLASSIFIER, metric="rare_recall").problems[0]


def test_bad_metrics_are_refused():
    for name in ("top1", "drop", "baseline_f1", "mAP@0.5"):
        with pytest.raises(qpipe.ConfigError, match=name):
            register_metric(name, task="classification")
    with pytest.raises(qpipe.QpipeError, match="Did you mean 'classification'"):
        register_metric("f1", task="clasification")
    with pytest.raises(qpipe.QpipeError, match="Did you mean 'top1'"):
        compare_functions(CLASSIFIER, metric="top")
    register_metric("batch_mean", task="classification")(lambda outputs, targets: outputs["logits"].mean())
    with pytest.raises(qpipe.QpipeError, match="one value for each of the batch's 16 examples"):
        compare_functions(CLASSIFIER)
