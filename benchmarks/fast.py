"""`yolo_fast` or `classifier_fast` beside the peers: their int8 files, and Torch-Pruning with equal training.

python -m benchmarks.fast yolo_fast data=voc data.root=DATA/bccd --split test --plot docs/fast.png
"""

from pathlib import Path

import timm
import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file

import qpipe
from benchmarks import peer_pruning, peer_quantization
from benchmarks.command_line import create_parser
from benchmarks.measurement import BenchmarkFile, load_images, measure_latencies_ms, score_predictor
from qpipe.cli.config import parse_config
from qpipe.data.dataset import draw_samples, remap_classes
from qpipe.data.reading import read_dataset
from qpipe.pipeline.compose import compose_config, resolve_config
from qpipe.sources.timm import TimmSource
from qpipe.sources.yolo import YoloSource
from qpipe.sources.yolo.network import Yolo
from qpipe.tasks.registry import get_task

BASELINE_LABEL = "float, trained on"
CALIBRATION_METHODS = ("MinMax", "Percentile")
CALIBRATION_IMAGE_COUNT = 128
SELECTION_IMAGE_COUNT = 128  # training images on which a peer's calibration method is chosen
PEER_PRUNING_RATIOS = (0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.7, 0.8)
PEER_CHANNEL_MULTIPLE = 16
LATENCY_TOLERANCE = 1.05  # a latency within this factor counts as equal, so that noise does not prune the peer further
SEARCH_TIMING_SECONDS = 5
FINAL_TIMING_SECONDS = 20


def run_recipe(recipe, overrides):
    """Run `recipe`, and return the path of its int8 file, its float model, and the epochs that it trained afterwards.

    A missed gate is accepted, since the table shows the drop.
    """
    nodes = qpipe.run(recipe, [*overrides, "tracking=none"])["stages"]
    if not nodes["export"]["files"]:
        raise SystemExit(f"The recipe '{recipe}' failed before its `export` node wrote a file.")
    later_train_nodes = [node for name, node in nodes.items() if node["uses"] == "train" and name != "float"]
    epochs = sum(node["metrics"]["epochs"] for node in later_train_nodes)
    return Path(nodes["export"]["files"]["onnx"]), qpipe.load(nodes["float"]["files"]["model"]), int(epochs)


def restore_eager_module(model, source):
    """Return the float `model` of a built-in `source` as an ordinary module, which Torch-Pruning needs."""
    class_count = len(model.signature.classes)
    if isinstance(source, YoloSource):
        backbone = timm.create_model(source.backbone, features_only=True)
        module = Yolo(backbone, class_count, model.signature.preprocessing.size, source.width)
    else:
        module = timm.create_model(source.name, num_classes=class_count)
    return qpipe.restore_module(model, module.eval())


def copy_with_weights(model, weights_path):
    """Return a copy of `model` with the weights of a safetensors file, which must hold every parameter."""
    result = model.copy()
    missing_keys = result.load_state_dict(load_file(weights_path), strict=False).missing_keys
    missing_parameters = [name for name, _ in result.named_parameters() if name in missing_keys]
    if missing_parameters:
        raise SystemExit(f"--longer: {weights_path} lacks the parameters {', '.join(missing_parameters)}.")
    return result


class PeerPipeline:
    """Makes the files that the recipe's file is compared with.

    Args:
        float_model: The recipe's float model, from which every peer starts.
        train_samples: The training split.
        epochs: The epochs that the recipe trained after its float model. Each peer gets as many.
        output_directory: Where files and trained models are stored. Trained models that are there are reused.
    """

    def __init__(self, float_model, train_samples, epochs, output_directory):
        self.signature = float_model.signature
        self.train_samples = train_samples
        self.epochs = epochs
        self.output_directory = output_directory
        calibration_samples = draw_samples(train_samples, CALIBRATION_IMAGE_COUNT, seed=0)
        self.calibration_images = load_images(calibration_samples, self.signature)
        self.selection_samples = draw_samples(train_samples, SELECTION_IMAGE_COUNT, seed=1)

    def load_or_train_model(self, name, create_model, **settings):
        """Return the model stored as `name`. If there is none, train `create_model()` with `settings` and store it."""
        model_directory = self.output_directory / name
        if not model_directory.exists():
            trained_model = qpipe.train_model(create_model(), self.train_samples, epochs=self.epochs, **settings)
            qpipe.save(trained_model, model_directory)
        return qpipe.load(model_directory)

    def export_float_file(self, model, name):
        """Return qpipe's float file of `model`, stored as `name`.onnx."""
        path = self.output_directory / f"{name}.onnx"
        qpipe.export(model, path)
        return BenchmarkFile(path, self.signature)

    def create_int8_file(self, quantize_file, model, name, image_count=None, **options):
        """Return a peer's int8 file of `model`, stored as `name`.onnx.

        Args:
            quantize_file: One of the quantizers in `peer_quantization`.
            model: The float model.
            name: The file's name without its suffix.
            image_count: How many of the calibration images are used. By default all.
            **options: Further arguments of `quantize_file`.
        """
        path = self.output_directory / f"{name}.onnx"
        qpipe.export(model, path, batch=1, opset=peer_quantization.OPSET)
        peer_quantization.preprocess_file(path)
        images = self.calibration_images[:image_count]
        quantize_file(path, path, images, reduce_range=peer_quantization.NEEDS_REDUCED_RANGE, **options)
        return BenchmarkFile(path, self.signature)

    def create_tuned_file(self, model, name):
        """Return ONNX Runtime's int8 file of `model`, with the calibration method that scores best."""
        files = [
            self.create_int8_file(peer_quantization.quantize_with_onnxruntime, model, f"{name}_{method}", method=method)
            for method in CALIBRATION_METHODS
        ]
        metric = get_task(self.signature).metrics[0]
        return max(files, key=lambda file: score_predictor(file, self.selection_samples)[metric.name])

    def prune_to_latency(self, module, qpipe_file):
        """Return Torch-Pruning's widest model whose int8 file is as fast as `qpipe_file`, or else as its fastest."""
        image = self.calibration_images[0]
        models = []
        files = []
        for ratio in PEER_PRUNING_RATIOS:
            pruned_module = peer_pruning.prune_module(module, image, ratio, round_to=PEER_CHANNEL_MULTIPLE)
            model = qpipe.describe(
                qpipe.capture(pruned_module, image),
                preprocessing=self.signature.preprocessing.model_dump(),
                outputs=[output.role for output in self.signature.outputs],
                classes=self.signature.classes,
            )
            models.append(model)
            # These files are only timed, so one calibration image is enough.
            quantize_file = peer_quantization.quantize_with_onnxruntime
            files.append(self.create_int8_file(quantize_file, model, f"ratio_{ratio}", image_count=1))

        *latencies_ms, qpipe_latency_ms = measure_latencies_ms([*files, qpipe_file], image, SEARCH_TIMING_SECONDS)
        max_latency_ms = LATENCY_TOLERANCE * max(qpipe_latency_ms, min(latencies_ms))
        selected_index = next(index for index, latency_ms in enumerate(latencies_ms) if latency_ms <= max_latency_ms)
        rounded_latencies = [round(latency_ms, 2) for latency_ms in latencies_ms]
        print(
            f"Torch-Pruning at {PEER_PRUNING_RATIOS[selected_index]}, of {PEER_PRUNING_RATIOS}: "
            f"{rounded_latencies} ms against {qpipe_latency_ms:.2f}"
        )
        return models[selected_index]


def create_peer_files(peers, float_model, qpipe_file, config, longer_weights_path):
    """Return the float files and the peers' int8 files, by label.

    Args:
        peers: The PeerPipeline.
        float_model: The recipe's float model.
        qpipe_file: The recipe's int8 file, whose latency Torch-Pruning must match.
        config: The recipe's parsed configuration.
        longer_weights_path: For a model that is not built in, its weights after equal training.
    """
    if is_built_in(config.model):
        longer_model = peers.load_or_train_model("longer", lambda: float_model)
    else:
        longer_model = copy_with_weights(float_model, longer_weights_path)
    files = {
        "float": peers.export_float_file(float_model, "float"),
        BASELINE_LABEL: peers.export_float_file(longer_model, "longer"),
        "quantize_static": peers.create_tuned_file(longer_model, "longer"),
        "NNCF": peers.create_int8_file(peer_quantization.quantize_with_nncf, longer_model, "nncf"),
    }
    if is_built_in(config.model):
        recover_settings = next(node.settings for node in config.nodes if node.name == "recover")
        pruned_model = peers.load_or_train_model(
            "pruned",
            lambda: peers.prune_to_latency(restore_eager_module(float_model, config.model), qpipe_file),
            lr=recover_settings.lr,
            optimizer=recover_settings.optimizer,
        )
        files["Torch-Pruning, quantize_static"] = peers.create_tuned_file(pruned_model, "pruned")
    return files


def is_built_in(source):
    """Return whether the model of `source` is one that qpipe can train on labels alone, as the peers need."""
    return isinstance(source, YoloSource | TimmSource)


def compare_files(files, samples, image, metric):
    """Print the score of each file on `samples` and its latency on `image`, and return both by label."""
    latencies_ms = measure_latencies_ms(files.values(), image, FINAL_TIMING_SECONDS)
    results = {}
    for (label, file), latency_ms in zip(files.items(), latencies_ms, strict=True):
        metrics = score_predictor(file, samples, against=files[BASELINE_LABEL])
        score = metrics[metric.name]
        interval = f"drop {metrics['drop_low']:+.3f} to {metrics['drop_high']:+.3f}"
        print(f"  {label:32}{metric.name} {score:.3f} ({interval}){latency_ms:7.2f} ms{file.size_mb:6.2f} MB")
        results[label] = (score, latency_ms)
    return results


def plot_results(results, metric, path):
    """Save a scatter plot of `results`, which holds a score and a latency for each label."""
    max_latency_ms = max(latency_ms for _, latency_ms in results.values())
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="latency (ms)", ylabel=metric.title, xlim=(0, 1.15 * max_latency_ms))
    for (label, (score, latency_ms)), marker in zip(results.items(), "os^vD*", strict=False):
        axes.scatter(latency_ms, score, label=label, marker=marker, s=70, zorder=3)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", fontsize=8)
    figure.savefig(path, dpi=130)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="+")
    parser.add_argument(
        "--output-directory",
        type=Path,
        default=Path("outputs/benchmarks/fast"),
        help="the peers' trained models in it are reused",
    )
    parser.add_argument("--split", help="the split to score on, instead of the recipe's validation split")
    parser.add_argument("--longer", type=Path, help="for your own model: its weights after equal training")
    parser.add_argument("--plot", type=Path, help="the image file to plot the results in")
    options = parser.parse_intermixed_args()
    composed_config, _, _ = compose_config([f"+recipe={options.recipe}", *options.overrides])
    config = parse_config(resolve_config(composed_config))
    if not (is_built_in(config.model) or options.longer):
        parser.error("A custom model needs --longer: its weights after as many more epochs as the recipe trains.")

    torch.manual_seed(0)
    qpipe_path, float_model, epochs = run_recipe(options.recipe, options.overrides)
    signature = float_model.signature
    data_settings = config.data.model_copy(update={"val": options.split or config.data.val})
    dataset = remap_classes(read_dataset(data_settings), signature.classes)
    options.output_directory.mkdir(parents=True, exist_ok=True)
    peers = PeerPipeline(float_model, dataset.train, epochs, options.output_directory)
    qpipe_file = BenchmarkFile(qpipe_path, signature)
    files = create_peer_files(peers, float_model, qpipe_file, config, options.longer)
    files[options.recipe] = qpipe_file

    print(f"{epochs} epochs after the float model; scored on {len(dataset.val)} images")
    metric = get_task(signature).metrics[0]
    results = compare_files(files, dataset.val, peers.calibration_images[0], metric)
    if options.plot:
        plot_results(results, metric, options.plot)


if __name__ == "__main__":
    main()
