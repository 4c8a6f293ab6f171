import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import qpipe
from qpipe.quantization.calibration_loader import CalibrationLoader
from qpipe.quantization.observers import Histogram
from qpipe.quantization.range_search import RangeSearch
from tests.helpers import (
    Net,
    capture_module,
    compute_difference,
    create_block,
    create_chain,
    create_classifier,
    create_images,
)


def measure_largest_tensor_bytes(monkeypatch, model, batches):
    """Quantize `model`, and return the size of the largest value of any node in any forward pass."""
    run = qpipe.Model.run
    sizes = []

    def run_and_record_sizes(self, inputs, visit=None):
        def record_size(node, value):
            sizes.append(getattr(value, "nbytes", 0))
            return visit(node, value) if visit else None

        return run(self, inputs, record_size)

    with monkeypatch.context() as patch:
        patch.setattr(qpipe.Model, "run", run_and_record_sizes)
        qpipe.quantize(model, batches)
    return max(sizes)


@pytest.mark.parametrize("batch_size", [32, 256])
@pytest.mark.parametrize("image_size", [28, 40])
def test_memory_does_not_grow_with_the_image_count(monkeypatch, image_size, batch_size):
    model = capture_module(create_chain(create_block(3, 48), nn.Conv2d(48, 2, 1)), image_size)
    small_dataset_bytes = measure_largest_tensor_bytes(monkeypatch, model, [create_images(32, image_size)])
    large_dataset_bytes = measure_largest_tensor_bytes(
        monkeypatch, model, create_images(256, image_size).split(batch_size)
    )
    assert large_dataset_bytes == small_dataset_bytes


@pytest.mark.parametrize(("image_size", "expected_count"), [(8, 128), (224, 32), (640, 4)])
def test_held_image_count_follows_the_image_size(image_size, expected_count):
    model = capture_module(create_chain(nn.Conv2d(3, 2**13, 1, stride=image_size)), image_size)
    batch = create_images(4, image_size)
    loader = CalibrationLoader(model, [batch] * 1000)
    assert len(loader.concatenate_chunks()[0]) == expected_count


def test_batches_are_released_as_they_stream():
    live_batches = weakref.WeakSet()
    live_counts = []

    def generate_batches():
        for _ in range(40):
            batch = create_images(8, 64)
            live_batches.add(batch)
            live_counts.append(len(live_batches))
            yield batch, torch.zeros(8)

    qpipe.quantize(capture_module(create_chain(create_block(3, 4, stride=2)), 64), generate_batches())
    assert len(live_counts) == 40
    assert max(live_counts) <= 3


def test_batches_may_differ_in_a_dynamic_size():
    module = create_chain(create_block(3, 8), nn.Conv2d(8, 4, 3))
    model = qpipe.capture(module, (create_images(2),), dynamic_size=True)
    quantized_model = qpipe.quantize(model, [create_images(8, 16), create_images(0, 16), create_images(8, 24)])
    assert compute_difference(module, quantized_model, create_images(4, 20)) < 0.05


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("batch_index", [0, 9], ids=["held", "streamed"])
def test_non_finite_data_is_refused_with_its_batch_index(value, batch_index):
    batches = [create_images(8, 64) for _ in range(10)]
    batches[batch_index][3, 1, 2, 2] = value
    with pytest.raises(qpipe.QpipeError, match=f"batch {batch_index} has NaN or infinity in the input 'input_0'"):
        qpipe.quantize(capture_module(create_chain(create_block(3, 8)), 64), batches)


def test_additive_mask_may_hold_negative_infinity():
    def forward(module, x, mask):
        return module.output((module.scores(x) + mask).softmax(1) * x)

    module = Net(forward, scores=nn.Linear(4, 4), output=nn.Linear(4, 2))
    mask = torch.tensor([0, 0, 0, -math.inf]).repeat(64, 1)
    inputs = (torch.randn(64, 4), mask)
    quantized_model = qpipe.quantize(qpipe.capture(module, inputs), [inputs])
    assert compute_difference(module, quantized_model, *inputs) < 0.05


@pytest.mark.parametrize("layer_name", ["down.0", "head"])
def test_non_finite_weight_is_refused_with_its_layer_name(layer_name):
    model = capture_module(create_classifier())
    model.get_submodule(layer_name).weight.data[0] = math.nan
    with pytest.raises(qpipe.QpipeError, match=f"NaN or infinity at '{layer_name}'"):
        qpipe.quantize(model, [create_images()])


def test_overflow_in_a_streamed_batch_is_refused():
    module = Net(
        lambda module, x: module.second(module.first(x).exp()), first=create_block(3, 8), second=create_block(8, 8)
    )
    batches = [create_images(32, 64), 1e4 * create_images(2, 64)]
    with pytest.raises(qpipe.QpipeError, match="float model computes NaN or infinity"):
        qpipe.quantize(capture_module(module, 64), batches)


@given(st.lists(st.floats(1e-3, 1e4), min_size=1, max_size=5))
def test_histogram_keeps_counts_and_extremes_as_it_grows(scales):
    histogram = Histogram()
    batches = [torch.linspace(-scale / 2, scale, 100) + scale / 777 for scale in scales]  # the offset avoids zeros
    for batch in batches:
        histogram.add(batch)
    all_values = torch.cat(batches)
    assert histogram.counts.sum() == len(all_values)
    low, high = RangeSearch("minmax", 100, 8, "asymmetric").choose_range(histogram)
    assert low == pytest.approx(float(all_values.min()))
    assert high == pytest.approx(float(all_values.max()))


@pytest.mark.parametrize("method", ["percentile", "entropy", "mse"])
def test_clipping_method_removes_only_the_outlier(method):
    histogram = Histogram()
    for _ in range(100):
        histogram.add(torch.randn(60_000))
    histogram.add(torch.tensor([40.0]))
    low, high = RangeSearch(method, 99.99, 8, "asymmetric").choose_range(histogram)
    assert low < -2.5
    assert 2.5 < high < 35


def test_range_ends_where_the_next_activation_saturates():
    histogram = Histogram()
    histogram.add(torch.linspace(-100, 10, 5000))
    low, high = RangeSearch("minmax", 100, 8, "asymmetric", nn.functional.silu).choose_range(histogram)
    assert -10 < low < -5
    assert high == pytest.approx(10, abs=0.1)
