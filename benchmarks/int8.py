"""qpipe's int8 files, with default settings, beside the peers': size, accuracy and speed on both runtimes.

python -m benchmarks.int8 DATA [MODEL ...]   # DATA holds coco/, flowers/ and yolox_nano.safetensors
"""

import re
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

import qpipe
from benchmarks import peer_quantization, zoo
from benchmarks.command_line import create_parser
from benchmarks.measurement import BenchmarkFile, load_images, measure_latencies_ms, score_predictor
from qpipe.data.dataset import draw_samples
from qpipe.data.reading import read_dataset
from qpipe.data.settings import DataSettings

UNTRAINED_DETECTORS = ("yolov8n", "yolo_nas_s")  # they are timed, but not scored
DETECTORS = ("yolox_nano", *UNTRAINED_DETECTORS)
CLASSIFIERS = ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "timm/mobilenetv2_100.ra_in1k", "vit_b_16.google")
RUNTIMES = ("onnxruntime", "openvino")
UNTRAINED_CALIBRATION_IMAGE_COUNT = 8
# As many flowers as COCO images, in each split.
FLOWER_TRAIN_COUNT = 100
FLOWER_VAL_COUNT = 250


def is_transformer(name):
    """Return whether the model `name` needs the peers' settings for transformers."""
    return name.startswith("vit")


def build_models(name, data_directory, coco_classes):
    """Return the model `name` twice: as a module for the peers, and captured for qpipe."""
    module, side = zoo.build_model(name)
    if name == "yolox_nano":
        module.load_state_dict(load_file(data_directory / "yolox_nano.safetensors"))
    if name in UNTRAINED_DETECTORS:
        zoo.randomize_batch_norms(module, side)
    if name == "yolov8n":
        module = zoo.FirstOutput(module).eval()

    model = qpipe.capture(module, torch.randn(1, 3, side, side))
    if name == "yolox_nano":
        model.signature = model.signature.replace(**zoo.get_yolox_signature_fields(coco_classes))
    elif is_transformer(name):
        model = qpipe.describe(model, preprocessing={"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)})
    else:
        model = qpipe.describe(model, preprocessing={"interpolation": "bicubic"})

    # qpipe gets YOLO-NAS unmodified. The peers get it with its branches fused, as its authors deploy it.
    for block in module.modules():
        if hasattr(block, "full_fusion"):
            block.full_fusion()
    return module, model


def select_samples(name, coco, options):
    """Return the calibration samples and the validation samples of the model `name`."""
    if name in UNTRAINED_DETECTORS:
        return coco.train[:UNTRAINED_CALIBRATION_IMAGE_COUNT], []
    if name in DETECTORS:
        return coco.train[: options.calibration], coco.val
    flowers = read_dataset(DataSettings(format="imagefolder", root=options.data / "flowers"))
    train_samples = [*coco.train, *draw_samples(flowers.train, FLOWER_TRAIN_COUNT, seed=0)]
    val_samples = [*coco.val, *draw_samples(flowers.val, FLOWER_VAL_COUNT, seed=0)]
    return draw_samples(train_samples, options.calibration, seed=0), draw_samples(val_samples, options.scored, seed=0)


def create_peer_files(name, module, images, output_directory, both_widths):
    """Return the paths of the float file and of the peers' int8 files, by label. Existing files are reused.

    Args:
        name: The model's name.
        module: The float module.
        images: The calibration images.
        output_directory: Where the files are stored.
        both_widths: Whether to make files with 8-bit and with 7-bit weights, or only those that suit this CPU.
    """
    float_path = output_directory / "float.onnx"
    if not float_path.exists():
        peer_quantization.export_float_file(module, images[0], float_path)
    paths = {"float": float_path}
    reduce_range_values = (False, True) if both_widths else (peer_quantization.NEEDS_REDUCED_RANGE,)
    for peer_name, quantize_file in peer_quantization.QUANTIZERS.items():
        for reduce_range in reduce_range_values:
            bit_count = 7 if reduce_range else 8
            path = output_directory / f"{peer_name}_{bit_count}_bits.onnx"
            if not path.exists():
                quantize_file(float_path, path, images, reduce_range=reduce_range, is_transformer=is_transformer(name))
            paths[f"{peer_name}, {bit_count} bits"] = path
    return paths


def create_qpipe_file(model, images, runtime, path):
    """Quantize `model` for `runtime` on the calibration `images`, and export it to `path`."""
    start_time = time.perf_counter()
    quantized_model = qpipe.quantize(model, images, runtime)
    seconds = time.perf_counter() - start_time
    float_layer_count = qpipe.export(quantized_model, path, images[0])["layers_faster_in_float"]
    print(f"  qpipe calibrated in {seconds:.1f} s and runs {float_layer_count} layers in float")


def open_runnable_files(paths, signature, runtime, image):
    """Return the files among `paths` that `runtime` can run on `image`, by label."""
    files = {}
    for label, path in paths.items():
        file = BenchmarkFile(path, signature, runtime)
        try:
            file.predict([image])
        except RuntimeError, qpipe.QpipeError:
            print(f"  {label:24}does not run")
        else:
            files[label] = file
    return files


def describe_accuracies(files, signature, samples):
    """Return each file's mAP as text, or for a classifier, how many top-1 predictions differ from the float file's."""
    if signature.task:
        return {label: f"mAP {score_predictor(file, samples)['map']:.3f}" for label, file in files.items()}
    images = load_images(samples, signature)
    predictions = {}
    for label, file in files.items():
        logits = torch.cat([file.predict([image])[0] for image in images])
        predictions[label] = logits.argmax(1)
    changed_counts = {label: int((predictions[label] != predictions["float"]).sum()) for label in files}
    return {label: f"{count}/{len(images)} changed" for label, count in changed_counts.items()}


def benchmark_model(name, options):
    """Print the size, latency and accuracy of each file of the model `name`, on each runtime."""
    coco = read_dataset(DataSettings(format="coco", root=options.data / "coco"))
    module, model = build_models(name, options.data, coco.classes)
    calibration_samples, val_samples = select_samples(name, coco, options)
    images = load_images(calibration_samples, model.signature)
    model_directory = options.output_directory / re.sub(r"\W", "_", name)
    model_directory.mkdir(parents=True, exist_ok=True)
    paths = create_peer_files(name, module, images, model_directory, options.both_widths)
    if options.peers_only:
        return

    for runtime in RUNTIMES:
        print(f"{name} on {runtime}")
        paths["qpipe"] = model_directory / f"qpipe_{runtime}.onnx"
        if not (options.reuse and paths["qpipe"].exists()):
            create_qpipe_file(model, images, runtime, paths["qpipe"])
        files = open_runnable_files(paths, model.signature, runtime, images[0])
        latencies_ms = measure_latencies_ms(files.values(), images[0], options.seconds)
        is_scored = val_samples and runtime in options.score_on
        accuracies = describe_accuracies(files, model.signature, val_samples) if is_scored else {}
        for (label, file), latency_ms in zip(files.items(), latencies_ms, strict=True):
            print(f"  {label:24}{file.size_mb:7.2f} MB{latency_ms:8.2f} ms  {accuracies.get(label, '')}", flush=True)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", default=[*DETECTORS, *CLASSIFIERS])
    parser.add_argument(
        "--output-directory", type=Path, default=Path("outputs/benchmarks"), help="the peers' files in it are reused"
    )
    parser.add_argument("--calibration", type=int, default=128, help="the number of calibration images")
    parser.add_argument("--scored", type=int, default=500, help="the number of images that a classifier is scored on")
    parser.add_argument("--score-on", nargs="*", default=RUNTIMES, help="the runtimes that accuracy is measured on")
    parser.add_argument("--seconds", type=float, default=4, help="the duration of each timing")
    parser.add_argument("--both-widths", action="store_true", help="give the peers both 7-bit and 8-bit weights")
    parser.add_argument("--reuse", action="store_true", help="reuse qpipe's files too")
    parser.add_argument("--peers-only", action="store_true", help="only make the peers' files")
    options = parser.parse_intermixed_args()
    for name in options.models:
        benchmark_model(name, options)


if __name__ == "__main__":
    main()
