"""Runs a recipe to its summary. The run directory and the MLflow run stay truthful however the run ends."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from qpipe._utils import signals, timing_lock
from qpipe._utils.errors import QpipeError
from qpipe._utils.progress import console
from qpipe.cli import publishing
from qpipe.cli.conditions import describe_timings
from qpipe.cli.config import Config, load_config
from qpipe.cli.path_options import replace_path_arguments
from qpipe.cli.plugin_keys import describe_plugins
from qpipe.hardware.machine import get_machine_fingerprint
from qpipe.hardware.registry import use_hardware
from qpipe.pipeline import summary as summaries
from qpipe.pipeline import tracking, trimming
from qpipe.pipeline.compose import compose_config
from qpipe.pipeline.dag import SOURCE
from qpipe.pipeline.interpolations import find_environment_interpolations
from qpipe.pipeline.result import Job
from qpipe.pipeline.run_directory import RunDirectory, open_run_directory
from qpipe.pipeline.runner import Runner
from qpipe.pipeline.saved_config import CONFIG_FILE, format_config, iterate_strings
from qpipe.report import objective
from qpipe.stages.context import Context
from qpipe.stages.data import OpenedData, open_data
from qpipe.stages.ranks import get_process_count

_INTERRUPTED_MESSAGE = "The run was interrupted. The nodes that had finished are in the cache."


def run(recipe: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Run a recipe as the command line would, and return its summary.

    Args:
        recipe: The name of a built-in recipe, or of one in ./recipes.
        overrides: Settings as on the command line, such as `["data=voc", "data.root=/data/cells"]`.

    Raises:
        QpipeError: For an invalid configuration or dataset. A node that fails does not raise: the summary's `status`
            is then "failed".
    """
    overrides = [f"+recipe={recipe}", *([overrides] if isinstance(overrides, str) else overrides)]
    composed_config, run_directory, _ = compose_config(replace_path_arguments(overrides))
    return _run_in_directory(composed_config, run_directory, recipe, overrides, trial=None)


def execute_job(
    composed_config: DictConfig, run_directory: Path, recipe: str, trial: tracking.Trial | None = None
) -> dict[str, Any]:
    """Run Hydra's current job, and return its summary.

    Args:
        composed_config: The configuration that Hydra gives to the task function.
        run_directory: The job's absolute output directory.
        recipe: The name of the selected recipe.
        trial: The run's part in a sweep, or None for a single run.
    """
    hydra_config = HydraConfig.get()
    overrides: Any = OmegaConf.to_container(hydra_config.overrides.task)
    # With hydra.job.chdir=true, relative paths would otherwise give each job its own cache and store, and no data.
    with contextlib.chdir(hydra_config.runtime.cwd):
        return _run_in_directory(composed_config, run_directory, recipe, overrides, trial)


@contextmanager
def open_runner(
    config: Config, run_directory: RunDirectory, is_trial: bool = False
) -> Iterator[tuple[Runner, OpenedData]]:
    """Open the hardware and the dataset for the block, and yield a runner of the nodes with that dataset."""
    cache_directory = config.cache_directory
    with (
        timing_lock.register_process(cache_directory / "locks"),
        use_hardware(config.hardware),
        open_data(config.data, config.model.task, cache_directory, config.run.seed) as data,
    ):
        console.print(data.description)
        properties = {
            "data": data.digest,
            "target": config.run.target,
            "machine": get_machine_fingerprint(),
            "processes": get_process_count(),
            "recipe": config.run.recipe_name,
            "task": config.model.task,
            "sweep": is_trial,
        }

        def create_context(job: Job) -> Context:
            return Context(job, data.dataset, config.data, config.run.target, config.run.device, config.run.seed)

        runner = Runner(
            nodes=config.nodes,
            run_directory=run_directory,
            cache_directory=cache_directory,
            seed=config.run.seed,
            properties=properties,
            create_context=create_context,
            describe_plugins=partial(describe_plugins, config, data.dataset),
        )
        yield runner, data


def _run_in_directory(
    composed_config: DictConfig, path: Path, recipe: str, overrides: Sequence[str], trial: tracking.Trial | None
) -> dict[str, Any]:
    summary: dict[str, Any] = {"status": "failed", "mlflow_run_id": None, "recipe": recipe}
    if trial:
        summary["trial"] = trial.name
    with signals.raise_on_termination(), contextlib.ExitStack() as stack:
        # Loading imports plug-ins, which takes time, and a kill meanwhile must not leave an earlier run's verdict.
        existing_directory = stack.enter_context(open_run_directory(path)) if path.exists() else None
        try:
            config = load_config(composed_config, recipe, overrides)
            summary["recipe"] = config.run.recipe_name or recipe
            run_directory = existing_directory or stack.enter_context(open_run_directory(path))
            runner, data = stack.enter_context(open_runner(config, run_directory, is_trial=trial is not None))
            summary["data"] = data.counts
            summary["data_description"] = data.description
            runner.tracker = tracking.start_run(config.run.tracking, summary["recipe"], trial)
        except KeyboardInterrupt:
            with contextlib.suppress(OSError):
                summaries.write_summary(
                    {**summary, "stages": {}, "interrupted": True, "error": _INTERRUPTED_MESSAGE}, path
                )
            raise
        _run_and_publish(summary, config, composed_config, runner)
    trimming.trim_cache(config.cache_directory, config.run.cache_max_gb)
    return summary


def _run_and_publish(summary: dict[str, Any], config: Config, composed_config: DictConfig, runner: Runner) -> None:
    run_directory = runner.run_directory
    summary["mlflow_run_id"] = runner.tracker.run_id
    try:
        values = config.dump_values()
        setting_values = {text for _, text in iterate_strings(values)}
        run_directory.protect_inputs(setting_values - {node.name for node in config.nodes})
        with run_directory.create_file(CONFIG_FILE) as config_path:
            text = format_config(values, find_environment_interpolations(composed_config))
            config_path.write_text(text, encoding="utf-8")
        publishing.log_start(summary, run_directory.path, runner.tracker)
        runner.run_nodes()
    except KeyboardInterrupt:
        summary["interrupted"] = True
        summary["error"] = _INTERRUPTED_MESSAGE
        raise
    except OSError as error:
        summary["error"] = f"The run cannot write its files: {error}"
    except BaseException as error:
        summary["error"] = f"{type(error).__name__}: {error}"
        raise
    finally:
        with signals.defer_termination():
            _add_verdict(summary, config, runner)
            publishing.finish_run(summary, run_directory, runner.tracker)
            for line in describe_timings(config, summary):
                console.print(line)
            summaries.show_summary(summary, run_directory.path)


def _add_verdict(summary: dict[str, Any], config: Config, runner: Runner) -> None:
    """Add the nodes' outcomes and the objective to `summary`, and set its status."""
    nodes = {
        node.name: {"uses": node.stage.name, "inputs": node.inputs, **runner.outcomes[node.name].to_json()}
        for node in config.nodes
    }
    summary["model"] = nodes.pop(SOURCE)
    summary["stages"] = nodes
    failed_outcomes = [outcome for outcome in runner.outcomes.values() if outcome.status == "failed"]
    if "error" in summary or not all(outcome.missed_gate for outcome in failed_outcomes):
        return
    if config.run.objective:
        try:
            summary["objective"] = objective.measure_objective(config.run.objective, summary)
        except QpipeError as error:
            if not failed_outcomes:  # otherwise the objective's node may come after the missed gate
                summary["error"] = str(error)
                return
    if failed_outcomes:
        summary["missed_gate"] = True
    elif all(map(summaries.has_succeeded, nodes.values())):
        summary["status"] = "passed"
