"""Accuracy and speed at half the MACs, with qpipe and with Torch-Pruning, after the same fine-tuning.

python -m benchmarks.pruning_accuracy DATA MODEL   # an imagefolder dataset, and the `float` node's ResNet-18 for it
"""

import tempfile
from pathlib import Path

import timm

import qpipe
from benchmarks import peer_pruning
from benchmarks.command_line import create_parser
from benchmarks.measurement import BenchmarkFile, measure_latencies_ms, score_predictor
from qpipe.data.dataset import draw_samples, remap_classes
from qpipe.data.reading import read_dataset
from qpipe.data.settings import DataSettings
from qpipe.pruning.costs import count_macs
from qpipe.tasks.loading import create_loader

MAC_FRACTION = 0.5
PEER_PRUNING_PERCENTAGES = range(26, 50)  # MACs fall with the square of the width, so about 29% halves them
IMPORTANCE_IMAGE_COUNT = 128
TIMING_SECONDS = 4


def prune_with_qpipe(model, train_samples):
    """Return `model` within the MAC budget, by Taylor importance on unlabelled images and without refitting."""
    samples = draw_samples(train_samples, IMPORTANCE_IMAGE_COUNT, seed=0)
    batches = [batch.inputs for batch in create_loader(samples, model.signature, batch_size=4)]
    return qpipe.speedup(qpipe.prune(model, macs=MAC_FRACTION, batches=batches, refit=False))


def prune_with_peer(model):
    """Return `model` pruned by Torch-Pruning, at the lowest ratio that meets the MAC budget."""
    module = timm.create_model("resnet18", num_classes=len(model.signature.classes))
    module = qpipe.restore_module(model, module.eval())
    (image,) = model.create_sample_inputs(1)
    max_macs = MAC_FRACTION * count_macs(model)
    for percentage in PEER_PRUNING_PERCENTAGES:
        pruned_model = qpipe.capture(peer_pruning.prune_module(module, image, percentage / 100), image)
        if count_macs(pruned_model) <= max_macs:
            pruned_model.signature = model.signature
            return pruned_model
    raise RuntimeError(f"Torch-Pruning keeps more than {MAC_FRACTION:.0%} of the MACs even at {percentage}% pruning.")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--epochs", type=int, default=2, help="the epochs of fine-tuning")
    options = parser.parse_args()
    float_model = qpipe.load(options.model)
    signature = float_model.signature
    dataset = remap_classes(read_dataset(DataSettings(format="imagefolder", root=options.data)), signature.classes)
    models = {
        "float": float_model,
        "qpipe": prune_with_qpipe(float_model, dataset.train),
        "Torch-Pruning": prune_with_peer(float_model),
    }

    lines = []
    files = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for label, model in models.items():
            mac_fraction = count_macs(model) / count_macs(float_model)
            line = f"{label:14} MACs {mac_fraction:.3f}  top-1 {score_predictor(model, dataset.val)['top1']:.3f}"
            if model is not float_model:
                model = qpipe.train_model(model, dataset.train, epochs=options.epochs)
                line += f", fine-tuned {score_predictor(model, dataset.val)['top1']:.3f}"
            lines.append(line)
            path = Path(temporary_directory, f"{label}.onnx")
            qpipe.export(model, path)
            files.append(BenchmarkFile(path, signature))
        (image,) = float_model.create_sample_inputs(1)
        latencies_ms = measure_latencies_ms(files, image, TIMING_SECONDS)
    for line, latency_ms in zip(lines, latencies_ms, strict=True):
        print(f"{line}  {latency_ms:.2f} ms")


if __name__ == "__main__":
    main()
