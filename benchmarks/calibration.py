"""Time and peak memory of calibrating ResNet-18, with qpipe and with NNCF, each in a process of its own.

python -m benchmarks.calibration
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import qpipe
from benchmarks import zoo

MODEL_NAME = "timm/resnet18.a1_in1k"
QPIPE_BATCH_SIZE = 4


def time_qpipe(image_count):
    """Return the seconds that qpipe takes to quantize the model on `image_count` random images."""
    module, side = zoo.build_model(MODEL_NAME)
    model = qpipe.capture(module, torch.randn(1, 3, side, side))
    batches = (torch.randn(QPIPE_BATCH_SIZE, 3, side, side) for _ in range(image_count // QPIPE_BATCH_SIZE))
    start_time = time.perf_counter()
    qpipe.quantize(model, batches)
    return time.perf_counter() - start_time


def time_nncf(image_count):
    """Return the seconds that NNCF takes to quantize the model's ONNX file on `image_count` random images."""
    from benchmarks import peer_quantization  # here, so that importing NNCF does not add to qpipe's memory

    module, side = zoo.build_model(MODEL_NAME)
    images = list(torch.randn(image_count, 1, 3, side, side))
    with tempfile.TemporaryDirectory() as temporary_directory:
        float_path = Path(temporary_directory, "float.onnx")
        int8_path = Path(temporary_directory, "int8.onnx")
        peer_quantization.export_float_file(module, images[0], float_path)
        start_time = time.perf_counter()
        peer_quantization.quantize_with_nncf(float_path, int8_path, images, reduce_range=True)
        return time.perf_counter() - start_time


def measure_calibration(time_calibration, image_count):
    """Return the seconds that `time_calibration` reports, and this process's peak memory in MB."""
    seconds = time_calibration(image_count)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    cases = [
        ("qpipe", time_qpipe, 128),
        ("NNCF", time_nncf, 128),
        ("qpipe", time_qpipe, 100),
        ("qpipe", time_qpipe, 1000),
    ]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for label, time_calibration, image_count in cases:
            seconds, peak_memory_mb = pool.submit(measure_calibration, time_calibration, image_count).result()
            print(f"{label:6}{image_count:5} images {seconds:6.1f} s  peak {peak_memory_mb:5.0f} MB", flush=True)


if __name__ == "__main__":
    main()
