"""Which unmodified models shrink at ratio=0.3 with qpipe and with Torch-Pruning, and which `restore_module` restores.

python -m benchmarks.pruning_coverage             # twenty well-known models, also exported to ONNX
python -m benchmarks.pruning_coverage --random 60 # one architecture of each family, from timm and torchvision
"""

import argparse
import pickle
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path

import timm
import torch
import torchvision
from torch.utils._pytree import tree_leaves

import qpipe
from benchmarks import zoo
from qpipe.ir.equivalence import FLOAT_TOLERANCE, compute_relative_error
from qpipe.pruning.costs import count_parameters
from qpipe.pruning.restoration import restore_module

RATIO = 0.3
MAX_KEPT_FRACTION = 0.85  # of the parameters, for a model to count as shrunk
MAX_IMAGE_SIZE = 300  # of a randomly drawn model
PEER_TIMEOUT_SECONDS = 60  # Torch-Pruning loops forever on some graphs


def iterate_random_model_names(seed, max_parameter_count):
    """Yield a random small enough member of each model family, in a random order of the families."""
    names_by_family = defaultdict(list)
    for name in torchvision.models.list_models(torchvision.models):
        names_by_family[torchvision.models.get_model_builder(name).__module__].append(name)
    for family in timm.list_modules():
        names_by_family[family] = [f"timm/{name}" for name in timm.list_models(module=family)]
    generator = random.Random(seed)
    for family in generator.sample(sorted(names_by_family), len(names_by_family)):
        for name in generator.sample(names_by_family[family], len(names_by_family[family])):
            if is_small_enough(name, max_parameter_count):
                yield name
                break


def is_small_enough(name, max_parameter_count):
    try:
        with torch.device("meta"):
            module, image_size = zoo.build_model(name)
    except NotImplementedError, RuntimeError:  # its constructor reads a tensor's value
        module, image_size = zoo.build_model(name)
    return count_parameters(module) <= max_parameter_count and image_size <= MAX_IMAGE_SIZE


def list_tensors(outputs):
    return [output for output in tree_leaves(outputs) if isinstance(output, torch.Tensor)]


@torch.no_grad()
def compute_output_error(expected_module, actual_module, images):
    return compute_relative_error(list_tensors(expected_module(images)), list_tensors(actual_module(images)))


def classify_size(kept_fraction):
    return "shrinks" if kept_fraction <= MAX_KEPT_FRACTION else "stays large"


def describe_error(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def prune_with_qpipe(module, images, should_export):
    """Return the shrunk model, the outcome and its details."""
    model = qpipe.capture(module, (images,))
    start_time = time.perf_counter()
    masked_model = qpipe.prune(model, ratio=RATIO)
    shrunk_model = qpipe.speedup(masked_model)
    seconds = time.perf_counter() - start_time
    error = compute_output_error(masked_model, shrunk_model, images)
    if should_export:
        with tempfile.TemporaryDirectory() as output_directory:
            qpipe.export(shrunk_model, Path(output_directory, "model.onnx"))  # runs the file and compares it
    # The captured model is the reference, since it has dropped any branch that only training uses.
    kept_fraction = count_parameters(shrunk_model) / count_parameters(model)
    outcome = classify_size(kept_fraction) if error <= FLOAT_TOLERANCE else "wrong"
    return shrunk_model, outcome, f"{kept_fraction:.2f} kept, error {error:.0e}, {seconds:.1f} s"


def check_restoration(shrunk_model, module, images):
    """Restore, pickle and train one step. Return the outcome and its details."""
    start_time = time.perf_counter()
    try:
        restored = restore_module(shrunk_model, module)
    except qpipe.QpipeError as error:
        return "refuses", describe_error(error)
    seconds = time.perf_counter() - start_time
    restored = pickle.loads(pickle.dumps(restored))
    error = compute_output_error(shrunk_model, restored, images)
    train_one_step(restored, torch.cat([images, torch.randn_like(images)]))
    is_trained = FLOAT_TOLERANCE < compute_output_error(shrunk_model, restored, images) < float("inf")
    kept_fraction = count_parameters(restored) / count_parameters(module)
    outcome = "trains and pickles" if error <= FLOAT_TOLERANCE and is_trained else "wrong"
    return outcome, f"{kept_fraction:.2f} kept, {seconds:.1f} s"


def train_one_step(module, images):
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-3)
    module.train()
    if type(module).__module__.startswith("yolox."):  # in train mode it takes boxes and returns its losses
        boxes = torch.tensor([0.0, 100, 100, 50, 50]).expand(len(images), 1, 5)
        loss = module(images, boxes)["total_loss"]
    else:
        loss = sum(output.square().mean() for output in list_tensors(module(images)) if output.requires_grad)
    loss.backward()
    optimizer.step()
    module.eval()


def prune_with_peer(module, images):
    """Return the outcome and its details."""
    from benchmarks import peer_pruning

    signal.alarm(PEER_TIMEOUT_SECONDS)
    try:
        shrunk_module = peer_pruning.prune_module(module, images, RATIO)
    finally:
        signal.alarm(0)
    with torch.no_grad():
        expected_shapes = [output.shape for output in list_tensors(module(images))]
        actual_shapes = [output.shape for output in list_tensors(shrunk_module(images))]
    kept_fraction = count_parameters(shrunk_module) / count_parameters(module)
    return classify_size(kept_fraction) if actual_shapes == expected_shapes else "wrong", f"{kept_fraction:.2f} kept"


def run_check(check, *arguments):
    try:
        return check(*arguments)
    except Exception as error:
        return "crashes", describe_error(error)


def benchmark_model(name, should_export, should_run_peer):
    """Return each column's outcome and details."""
    module, image_size = zoo.build_model(name)
    zoo.randomize_batch_norms(module, image_size)
    images = torch.randn(1, 3, image_size, image_size)
    results = {}
    try:
        shrunk_model, outcome, details = prune_with_qpipe(module, images, should_export)
    except Exception as error:
        results["qpipe"] = ("crashes", describe_error(error))
    else:
        results["qpipe"] = (outcome, details)
        results["restore_module"] = run_check(check_restoration, shrunk_model, module, images)
    if should_run_peer:
        results["Torch-Pruning"] = run_check(prune_with_peer, module, images)
    return results


def raise_timeout(*_):
    raise TimeoutError(f"no result in {PEER_TIMEOUT_SECONDS} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="models to run instead of the twenty, without export")
    parser.add_argument("--random", type=int, default=0, help="the number of random models to run instead")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-parameters", type=float, default=40e6, help="of a random model")
    parser.add_argument("--no-peer", action="store_true", help="skip Torch-Pruning")
    options = parser.parse_args()
    if not options.no_peer:
        import torch_pruning  # noqa: F401  (a missing peer must not be counted as a crash)
    signal.signal(signal.SIGALRM, raise_timeout)

    names = options.names or zoo.COVERAGE_MODEL_NAMES
    if options.random and not options.names:
        names = islice(iterate_random_model_names(options.seed, options.max_parameters), options.random)
    outcome_counts = defaultdict(Counter)
    for name in names:
        results = benchmark_model(name, names is zoo.COVERAGE_MODEL_NAMES, not options.no_peer)
        columns = []
        for column, (outcome, details) in results.items():
            outcome_counts[column][outcome] += 1
            columns.append(f"{column} {outcome} ({details})")
        print(f"{name:34}", " | ".join(columns), flush=True)
    for column, counts in outcome_counts.items():
        print(column, dict(counts))


if __name__ == "__main__":
    main()
