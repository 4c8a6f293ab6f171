"""Export: int8 ResNet-18 with its checks beside plain torch.onnx.export in float, then three models at three opsets.

python -m benchmarks.export
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import onnx
import torch

import qpipe
from benchmarks import qat_step, zoo
from qpipe.hardware.runtimes import open_session, run_tensors
from qpipe.ir.equivalence import compute_relative_error

MODEL_NAMES = ("yolo", "resnet18", "mobilenet_v2")
OPSETS = (13, 17, 21)
RUNTIME_TITLES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
ROUND_COUNT = 5  # the first includes the imports, and is reported separately


def benchmark_export_time(output_directory, images):
    """Print the duration of qpipe's int8 export and of torch's float export, which alternate."""
    module = zoo.randomize_batch_norms(*zoo.build_model("resnet18"))
    quantized_model = qpipe.quantize(qpipe.capture(module, images), [images], max_damage=None)

    def export_with_torch():
        torch.onnx.export(module, (images[:1],), output_directory / "float.onnx", verbose=False)

    def export_with_qpipe():
        # With an empty measurement cache, each export includes the timing of its float regions.
        os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=output_directory)
        qpipe.export(quantized_model, output_directory / "int8.onnx")

    exporters = {"torch.onnx.export, float": export_with_torch, "qpipe.export, int8": export_with_qpipe}
    durations = {label: [] for label in exporters}
    for _ in range(ROUND_COUNT):
        for label, export_model in exporters.items():
            start_time = time.perf_counter()
            export_model()
            durations[label].append(time.perf_counter() - start_time)
    for label, (first_seconds, *later_seconds) in durations.items():
        median_seconds = statistics.median(later_seconds)
        print(f"{label:26}{median_seconds:5.2f} s, after {first_seconds:.2f} s with its imports", flush=True)


@torch.no_grad()
def describe_export_errors(model, images, opset, path):
    """Export `model` to `path` at `opset`, and return the file's relative error on each runtime as text."""
    qpipe.export(model, path, images, opset=opset, float_where_slower=False)
    file_opset = onnx.load(path).opset_import[0].version
    if file_opset != opset:
        raise RuntimeError(f"opset={opset} was requested, but the file has opset {file_opset}.")
    expected_outputs = model.run([images])
    descriptions = []
    for runtime, title in RUNTIME_TITLES.items():
        outputs = run_tensors(open_session(runtime, path), [images])
        descriptions.append(f"{compute_relative_error(expected_outputs, outputs):.0e} on {title}")
    return ", ".join(descriptions)


def benchmark_opsets(output_directory, images):
    """Print the error of each model's float and int8 files at each opset."""
    for name in MODEL_NAMES:
        float_model = qpipe.capture(qat_step.build_module(name), images)
        quantized_model = qpipe.quantize(float_model, [images], max_damage=None, rounding="nearest")
        for precision, model in (("float", float_model), ("int8", quantized_model)):
            for opset in OPSETS:
                errors = describe_export_errors(model, images[:2], opset, output_directory / "model.onnx")
                print(f"{name:13}{precision:6}opset {opset}: error {errors}", flush=True)


def main():
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_export_time(Path(temporary_directory), torch.randn(4, 3, 224, 224))
        benchmark_opsets(Path(temporary_directory), torch.randn(4, 3, 224, 224))


if __name__ == "__main__":
    main()
