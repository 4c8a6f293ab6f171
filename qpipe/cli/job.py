"""The task function that Hydra calls for a run, or for each trial of a sweep."""

import contextlib
import math
import sys
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log
from hydra.types import RunMode
from omegaconf import DictConfig

from qpipe._utils.allocator import retain_freed_memory
from qpipe._utils.cpus import share_cpus
from qpipe._utils.user_code import TRUST_CONFIGURATION
from qpipe.cli import failures, sweep_config
from qpipe.cli.redaction import install_redaction
from qpipe.cli.run import execute_job
from qpipe.cli.sweep_directory import SweepDirectory, TrialEntry
from qpipe.cli.sweep_worker import WorkerDiedError, call_in_worker, uses_worker
from qpipe.pipeline import summary as summaries
from qpipe.pipeline import tracking
from qpipe.pipeline.compose import DEFAULT_RECIPE_NAME


def run_job(config: DictConfig) -> float | list[float] | None:
    """Run the recipe in `config`. A single run that does not pass exits with code 1.

    Returns:
        In a sweep that has objectives, the trial's value of each. Otherwise None.
    """
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        return _run_trial(config)
    if _run_recipe(config, trial=None)["status"] != "passed":
        sys.exit(1)
    return None


def _run_recipe(config: DictConfig, trial: tracking.Trial | None) -> dict[str, Any]:
    """Return the run's summary. An error outside any node also ends in a summary, so that a sweep can list it."""
    retain_freed_memory()
    run_directory = Path(HydraConfig.get().runtime.output_dir)
    try:
        return execute_job(config, run_directory, _get_recipe_name(), trial)
    except Exception as error:
        message = failures.describe_error(error, run_directory)
        return _record_failure(message, config, trial)


def _run_trial(config: DictConfig) -> float | list[float] | None:
    """Run one trial in the worker process, and return its objectives. This runs in the launcher's process."""
    hydra = HydraConfig.get()
    sweep_directory = SweepDirectory(Path(hydra.runtime.cwd, hydra.sweep.dir))
    record = sweep_directory.read_record()
    sweep_config.register_secrets(config)
    trial = tracking.Trial(
        sweep_directory.path, sweep_config.get_trial_name(hydra.overrides.task, record.constant_keys)
    )
    trial_directory = Path(hydra.runtime.output_dir)
    job_count = sweep_config.count_parallel_jobs(hydra.launcher, record.max_job_count)
    try:
        if sweep_directory.stop_path.exists():
            raise KeyboardInterrupt
        # An earlier sweep's summary must not stand in for that of a trial that is killed.
        (trial_directory / summaries.SUMMARY_FILE).unlink(missing_ok=True)
        entry = sweep_directory.add_trial(hydra.job.num, trial_directory, trial.name)
        run = partial(_run_trial_in_worker, config, HydraConfig.instance().cfg, trial, entry, job_count)
        summary = call_in_worker(run, sweep_directory.stop_path)
    except WorkerDiedError as error:
        summary = _record_failure(str(error), config, trial)
    except KeyboardInterrupt:
        # joblib kills the other trials as soon as one raises.
        sweep_directory.stop_trials()
        raise
    return _get_sweeper_values(summary, record.directions)


def _run_trial_in_worker(
    config: DictConfig, hydra_config: Any, trial: tracking.Trial, entry: TrialEntry, job_count: int
) -> dict[str, Any]:
    if uses_worker():
        HydraConfig.instance().set_config(hydra_config)
        install_redaction()
        sweep_config.register_secrets(config)
        configure_log(hydra_config.hydra.job_logging, hydra_config.hydra.verbose, TRUST_CONFIGURATION)
    with FileLock(entry.lock_path), share_cpus(job_count):
        return _run_recipe(config, trial)


def _record_failure(message: str, config: DictConfig, trial: tracking.Trial | None) -> dict[str, Any]:
    run_directory = Path(HydraConfig.get().runtime.output_dir)
    settings = sweep_config.get_tracking_settings(config)
    # A relative tracking.uri starts from the command's directory, even with hydra.job.chdir or on a cluster.
    with contextlib.chdir(HydraConfig.get().runtime.cwd):
        summary = failures.record_failure(message, run_directory, _get_recipe_name(), trial, settings)
    summaries.show_summary(summary, run_directory)
    return summary


def _get_recipe_name() -> str:
    return HydraConfig.get().runtime.choices.get("recipe") or DEFAULT_RECIPE_NAME


def _get_sweeper_values(summary: dict[str, Any], directions: list[str]) -> float | list[float] | None:
    """Return the trial's objectives. A failed trial gets the worst values, so that a search avoids its settings."""
    if not directions:
        return None
    values = summary.get("objective")
    if values is None:
        values = [-math.inf if direction == "maximize" else math.inf for direction in directions]
    return values[0] if isinstance(values, list) and len(values) == 1 else values
