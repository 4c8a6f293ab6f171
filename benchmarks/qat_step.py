"""One SGD step at batch 16 and 224 pixels, in a plain loop: float, qpipe's QAT and the peers', timed in rotation.

python -m benchmarks.qat_step [MODEL ...]
"""

import copy
import itertools
import math
import statistics
import time

import timm
import torch
from torch.utils._pytree import tree_leaves

import qpipe
from benchmarks import zoo
from benchmarks.command_line import create_parser
from qpipe.sources.yolo.network import Yolo
from qpipe.training.precision import has_bf16

MODEL_NAMES = ["mobilenet_v2", "resnet18", "yolo", "regnet_y_400mf"]
MEMORY_FORMATS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
BATCH_SIZE = 16
IMAGE_SIDE = 224
LEARNING_RATE = 1e-7  # the loss is arbitrary, so the weights must barely change


class TrainingStep:
    """One SGD step of `model` on `images`, under bf16 autocast if `use_bf16`."""

    def __init__(self, model, images, use_bf16):
        self.model = model
        self.images = images
        self.use_bf16 = use_bf16
        self.optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)

    def measure_duration_ms(self):
        """Run the step, and return its duration."""
        start_time = time.perf_counter()
        self.optimizer.zero_grad()
        with torch.autocast(self.images.device.type, torch.bfloat16, enabled=self.use_bf16):
            outputs = tree_leaves(self.model(self.images))
        loss = sum(output.float().square().mean() for output in outputs if output.requires_grad)
        loss.backward()
        self.optimizer.step()
        torch.get_device_module(self.images.device).synchronize()
        return 1000 * (time.perf_counter() - start_time)

    def measure_peak_memory_mb(self):
        """Run the step, and return the size of the parameters plus the peak of the tensors that it allocates."""
        self.optimizer.zero_grad()
        with torch.profiler.profile(profile_memory=True) as profile:
            self.measure_duration_ms()
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        size_changes = [event.nbytes() for event in events if event.name() == "[memory]"]
        peak_bytes = max(itertools.accumulate(size_changes))
        parameter_bytes = sum(parameter.nbytes for parameter in self.model.parameters())
        return (peak_bytes + parameter_bytes) / 1e6


def build_module(name):
    """Return a model of the zoo, or for "yolo" the built-in detector, with realistic BatchNorm statistics."""
    if name != "yolo":
        return zoo.randomize_batch_norms(*zoo.build_model(name))
    backbone = timm.create_model("mobilenetv4_conv_small", features_only=True)
    detector = Yolo(backbone, class_count=3, size=(IMAGE_SIDE, IMAGE_SIDE), width=64)
    return zoo.randomize_batch_norms(detector, IMAGE_SIDE)


def add_precision_suffix(label, use_bf16):
    """Return `label`, with a suffix if the step runs in bf16."""
    return f"{label}, bf16" if use_bf16 else label


def create_qpipe_steps(module, images, bf16_choices):
    """Return the steps of the float `module` and of qpipe's QAT, by label, for each value in `bf16_choices`."""
    float_model = qpipe.capture(module, images[:2])
    quantized_model = qpipe.quantize(float_model, [images[:4]], max_damage=None, rounding="nearest")
    steps = {}
    for use_bf16 in bf16_choices:
        frozen_model = quantized_model.copy()
        frozen_model.ranges.requires_grad_(False)
        models = {"float": copy.deepcopy(module), "qpipe": quantized_model.copy(), "qpipe, ranges frozen": frozen_model}
        for label, model in models.items():
            steps[add_precision_suffix(label, use_bf16)] = TrainingStep(model.train(), images, use_bf16)
    return steps


def create_peer_steps(module, images, bf16_choices):
    """Return each peer's step in its fastest memory format and precision, by label. Failures are printed."""
    from benchmarks.peer_qat import PREPARE_FUNCTIONS  # here, so that --no-peers runs without them

    steps = {}
    for peer_name, prepare_module in PREPARE_FUNCTIONS.items():
        fastest_step_by_label = {}
        min_duration_ms = math.inf
        for (format_name, memory_format), use_bf16 in itertools.product(MEMORY_FORMATS.items(), bf16_choices):
            label = add_precision_suffix(f"{peer_name}, {format_name}", use_bf16)
            batch = images.contiguous(memory_format=memory_format)
            try:
                prepared_module = prepare_module(copy.deepcopy(module).to(memory_format=memory_format), batch)
                step = TrainingStep(prepared_module, batch, use_bf16)
                duration_ms = min(step.measure_duration_ms() for _ in range(2))  # the first one warms up
            except Exception as error:
                print(f"  {label} fails: {type(error).__name__}: {str(error)[:70]!r}")
                continue
            if duration_ms < min_duration_ms:
                min_duration_ms = duration_ms
                fastest_step_by_label = {label: step}
        steps.update(fastest_step_by_label)
    return steps


def benchmark_model(name, options):
    """Print the median duration and the peak memory of each step of the model `name`."""
    print(name)
    images = torch.randn(BATCH_SIZE, 3, IMAGE_SIDE, IMAGE_SIDE, device=options.device)
    images = images.contiguous(memory_format=torch.channels_last)
    module = build_module(name).to(options.device, memory_format=torch.channels_last)
    bf16_choices = (False, True) if has_bf16(images.device) else (False,)
    steps = create_qpipe_steps(module, images, bf16_choices)
    if not options.no_peers:
        steps.update(create_peer_steps(module, images, bf16_choices))

    peak_memory_mb = {}
    for label, step in steps.items():
        step.measure_duration_ms()  # warms up
        peak_memory_mb[label] = step.measure_peak_memory_mb()
    durations_ms = {label: [] for label in steps}
    for _ in range(options.rounds):
        for label, step in steps.items():
            durations_ms[label].append(step.measure_duration_ms())
    for label in steps:
        print(
            f"  {label:32}{statistics.median(durations_ms[label]):7.0f} ms{peak_memory_mb[label]:7.0f} MB", flush=True
        )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("models", nargs="*", default=MODEL_NAMES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5, help="how many times each step is timed")
    parser.add_argument("--no-peers", action="store_true", help="time only float and qpipe")
    options = parser.parse_args()
    for name in options.models:
        benchmark_model(name, options)


if __name__ == "__main__":
    main()
