"""The pipeline's own cost: a 12-trial sweep beside separate uncached runs, a trial's overhead, and start-up.

python -m benchmarks.sweep [--separate N]   # N of the 12 are run separately, and the total is estimated from their mean
"""

import itertools
import statistics
import tempfile
from pathlib import Path

from benchmarks.command_line import NO_SPEED_GATE, create_parser, read_completed_summary, run_qpipe

COMMON_OVERRIDES = [
    "+recipe=yolo_prune_qat",
    "model.backbone=test_resnet",
    "model.pretrained=false",
    "model.width=32",
    "data.image_size=64",
    "stages.float.epochs=12",
    "stages.recover.epochs=3",
    "stages.validate.max_drop=0.02",
    NO_SPEED_GATE,
]
GRID = {
    "stages.prune.ratio": ("0.2", "0.4", "0.6"),
    "stages.quantize.method": ("mse", "minmax", "percentile", "entropy"),
}
STARTUP_REPETITION_COUNT = 3
TRIAL_STRIDE = 5  # coprime with the number of trials, so that a few separate runs cover different values of both keys


def list_trial_overrides():
    """Return the overrides of each trial of the grid."""
    choices = [[f"{key}={value}" for value in values] for key, values in GRID.items()]
    return list(itertools.product(*choices))


def run_isolated(arguments, working_directory):
    """Run qpipe with its cache of timings in `working_directory` too, and return the ProcessResult."""
    return run_qpipe(arguments, working_directory, XDG_CACHE_HOME=str(working_directory))


def run_sweep(overrides, trial_count, sweep_directory):
    """Run a sweep in the parent of `sweep_directory`, and return its seconds and its trials' summaries."""
    arguments = ["-m", *COMMON_OVERRIDES, *overrides, f"hydra.sweep.dir={sweep_directory}"]
    result = run_isolated(arguments, sweep_directory.parent)
    summary_paths = list(sweep_directory.glob("*/summary.json"))
    if len(summary_paths) != trial_count:
        raise RuntimeError(f"Expected {trial_count} trials, but the sweep ran {len(summary_paths)}:\n{result.output}")
    return result.seconds, [read_completed_summary(path.parent, result.output) for path in summary_paths]


def benchmark_startup(working_directory):
    """Print the duration of two commands that run no node."""
    commands = {"--help": ["--help"], "a config error": [*COMMON_OVERRIDES, "stages.qat.epoch=1"]}
    for label, arguments in commands.items():
        durations = [run_isolated(arguments, working_directory).seconds for _ in range(STARTUP_REPETITION_COUNT)]
        print(f"{label}: {statistics.median(durations):.2f} s", flush=True)


def benchmark_sweep(working_directory):
    """Print the duration of the sweep with an empty cache, and the cost of a cached trial."""
    trial_overrides = list_trial_overrides()
    trial_count = len(trial_overrides)
    grid_overrides = [f"{key}={','.join(values)}" for key, values in GRID.items()]
    seconds, summaries = run_sweep(grid_overrides, trial_count, working_directory / "sweep")
    float_run_count = sum(summary["stages"]["float"]["status"] == "ran" for summary in summaries)
    print(f"sweep: {seconds:.0f} s; runs of `float`: {float_run_count}", flush=True)

    single_trial_seconds, _ = run_sweep(trial_overrides[0], 1, working_directory / "cached_trial")
    cached_sweep_seconds, _ = run_sweep(grid_overrides, trial_count, working_directory / "cached_sweep")
    seconds_per_trial = (cached_sweep_seconds - single_trial_seconds) / (trial_count - 1)
    print(
        f"fully cached: {single_trial_seconds:.1f} s, and {seconds_per_trial:.2f} s for each further trial", flush=True
    )


def benchmark_separate_runs(run_count):
    """Print the duration of all trials as separate runs with empty caches, estimated from `run_count` of them."""
    trial_overrides = list_trial_overrides()
    durations = []
    for run_index in range(run_count):
        overrides = trial_overrides[TRIAL_STRIDE * run_index % len(trial_overrides)]
        with tempfile.TemporaryDirectory() as working_directory:
            run_directory = Path(working_directory, "run")
            result = run_isolated([*COMMON_OVERRIDES, *overrides, f"hydra.run.dir={run_directory}"], working_directory)
            read_completed_summary(run_directory, result.output)
        durations.append(result.seconds)
    print(f"separate runs: {len(trial_overrides) * statistics.fmean(durations):.0f} s, from {run_count} of them")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--separate", type=int, default=12, help="how many trials are also run separately")
    parser.add_argument("--keep", type=Path, help="a working directory to keep, for inspection with `mlflow ui`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        working_directory = Path(options.keep or temporary_directory).absolute()
        working_directory.mkdir(parents=True, exist_ok=True)
        benchmark_startup(working_directory)
        benchmark_sweep(working_directory)
    if options.separate:
        benchmark_separate_runs(options.separate)


if __name__ == "__main__":
    main()
