"""Time and peak memory of each recipe and library function, on a typical input and on one ten times as large.

python -m benchmarks.breadth [recipes] [verbs]

`recipes` trains a tiny model for one epoch, so that the cost of the data is visible. The recipes share a cache, and
the search is left out. `verbs` calls the library functions.
"""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch

import qpipe
from benchmarks import zoo
from benchmarks.command_line import NO_SPEED_GATE, create_parser, read_completed_summary, run_qpipe
from qpipe.data import demo

IMAGE_COUNTS = (2_000, 20_000)
MODEL_NAMES = ("resnet18", "vit_b_16")
PRINTED_NODE_COUNT = 4

DATASET_WRITERS = {"detection": demo.write_box_dataset, "classification": demo.write_class_dataset}
TASK_OVERRIDES = {
    "detection": ["data=yolo", "model.backbone=test_resnet", "model.width=16"],
    "classification": ["data=imagefolder", "model.name=test_resnet"],
}
COMMON_OVERRIDES = [
    "model.pretrained=false",
    "data.image_size=64",
    "stages.float.longer=1",
    "stages.validate.max_drop=1",
    NO_SPEED_GATE,
]
GENERIC_OVERRIDES = [
    "model._target_=timm.create_model",
    "model.model_name=test_resnet",
    "model.trained=true",  # the run would otherwise stop before any work, because its weights are random
    "data=images",
    "data.image_size=64",
    "stages.validate.max_error=1",
    NO_SPEED_GATE,
]
TRAIN_NODES = {  # by task and recipe
    "detection": {
        "yolo_ptq": ["float"],
        "yolo_qat": ["float", "qat"],
        "yolo_prune_qat": ["float", "recover", "qat"],
        "yolo_fast": ["float", "recover", "qat"],
    },
    "classification": {
        "classifier_ptq": ["float"],
        "classifier_qat": ["float", "qat"],
        "classifier_prune": ["float", "recover"],
        "classifier_fast": ["float", "recover", "qat"],
    },
}


def measure_recipe(recipe, overrides, working_directory):
    """Run `recipe`, and return a line with its duration, its peak memory and its slowest nodes."""
    run_directory = Path(tempfile.mkdtemp(dir=working_directory))
    result = run_qpipe([f"+recipe={recipe}", *overrides, f"hydra.run.dir={run_directory}"], working_directory)
    summary = read_completed_summary(run_directory, result.output)
    node_seconds = {name: node["seconds"] for name, node in summary["stages"].items()}
    slowest_names = sorted(node_seconds, key=node_seconds.get, reverse=True)[:PRINTED_NODE_COUNT]
    slowest_nodes = ", ".join(f"{name} {node_seconds[name]:.1f}" for name in slowest_names)
    return f"{result.seconds:6.1f} s{result.peak_memory_mb:6.0f} MB  {slowest_nodes}"


def create_overrides(task, recipe, data_root):
    """Return the overrides that make `recipe` train a tiny model for one epoch in each node."""
    overrides = [*TASK_OVERRIDES[task], f"data.root={data_root}", *COMMON_OVERRIDES]
    for node_name in TRAIN_NODES[task][recipe]:
        overrides += [f"stages.{node_name}.epochs=1", f"stages.{node_name}.batch_size=32"]
    if recipe.endswith("_fast"):
        overrides.append("stages.prune.speedup=1.2")
    return overrides


def benchmark_task(task, image_count, working_directory):
    """Print the cost of each recipe of `task` on `image_count` demo images, and of the last one when it is cached."""
    data_root = working_directory / f"{task}{image_count}"
    DATASET_WRITERS[task](data_root, train=image_count * 9 // 10, val=image_count // 10)

    def print_cost(label, recipe, overrides):
        print(f"{label:18}{image_count:6} images{measure_recipe(recipe, overrides, working_directory)}", flush=True)

    recipes = list(TRAIN_NODES[task])
    for recipe in recipes:
        print_cost(recipe, recipe, create_overrides(task, recipe, data_root))
    print_cost("  again, cached", recipes[-1], create_overrides(task, recipes[-1], data_root))
    if task == "classification":
        print_cost("generic_ptq", "generic_ptq", [*GENERIC_OVERRIDES, f"data.root={data_root}"])


def benchmark_recipes(working_directory):
    """Print the cost of each recipe at each dataset size."""
    for task in TRAIN_NODES:
        for image_count in IMAGE_COUNTS:
            benchmark_task(task, image_count, working_directory)


@contextmanager
def print_block_cost(label):
    """Print the duration of the block, and this process's peak memory during it. It needs Linux."""
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak resident set size
    start_time = time.perf_counter()
    yield
    seconds = time.perf_counter() - start_time
    process_status = Path("/proc/self/status").read_text()
    peak_memory_kb = int(process_status.partition("VmHWM:")[2].split()[0])
    print(f"  {label:16}{seconds:6.1f} s{peak_memory_kb / 1024:6.0f} MB", flush=True)


def benchmark_model(name, output_directory):
    """Print the cost of each library function on the model `name`."""
    print(name)
    module, side = zoo.build_model(name)
    zoo.randomize_batch_norms(module, side)
    calibration_batches = (torch.randn(8, 3, side, side) for _ in range(16))
    with print_block_cost("capture"):
        model = qpipe.capture(module, torch.randn(1, 3, side, side))
    with print_block_cost("rewrite"):
        qpipe.rewrite(model)
    with print_block_cost("prune"):
        masked_model = qpipe.prune(model)
    with print_block_cost("speedup"):
        qpipe.speedup(masked_model)
    del masked_model  # it must not count towards the later peaks
    with print_block_cost("export, float"):
        qpipe.export(model, output_directory / "model.onnx")
    with print_block_cost("quantize"):
        quantized_model = qpipe.quantize(model, calibration_batches)
    with print_block_cost("export, int8"):
        qpipe.export(quantized_model, output_directory / "model.onnx")
    with print_block_cost("save"):
        qpipe.save(quantized_model, output_directory / name)
    with print_block_cost("load"):
        qpipe.load(output_directory / name)


def benchmark_functions(output_directory):
    """Print the cost of each library function on each model."""
    for name in MODEL_NAMES:
        benchmark_model(name, output_directory)


def main():
    benchmarks_by_part = {"recipes": benchmark_recipes, "verbs": benchmark_functions}
    parser = create_parser(__doc__)
    parser.add_argument("parts", nargs="*", choices=list(benchmarks_by_part))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for part in options.parts or benchmarks_by_part:
            benchmarks_by_part[part](Path(temporary_directory))


if __name__ == "__main__":
    main()
