"""The commands other than running a recipe."""

import argparse
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from qpipe._utils.errors import QpipeError, format_suggestion
from qpipe._utils.progress import console
from qpipe._utils.secrets import has_masked_credential, redact_secrets
from qpipe.cli import publishing, sweeps
from qpipe.cli.config import import_plugins, load_config
from qpipe.cli.path_options import replace_path_arguments
from qpipe.cli.run import open_runner
from qpipe.cli.settings_page import format_settings_page
from qpipe.cli.sweep_directory import RECORD_FILE
from qpipe.pipeline import summary as summaries
from qpipe.pipeline import tracking, trimming
from qpipe.pipeline.compose import BROKEN_RECIPE_KEY, compose_config, list_options, resolve_config
from qpipe.pipeline.recipes import find_recipe_files, read_purpose
from qpipe.pipeline.reference import describe_fields, format_value
from qpipe.pipeline.registry import STAGES, load_plugins
from qpipe.pipeline.run_directory import RunDirectory
from qpipe.pipeline.saved_config import CONFIG_FILE, read_config
from qpipe.pipeline.settings import RunSettings


def run_command(arguments: Sequence[str]) -> None:
    """Run the command that `arguments` starts with. An expected error exits with its message."""
    options = vars(_create_parser().parse_args(arguments))
    function = options.pop("function")
    try:
        function(**options)
    except (QpipeError, OSError) as error:
        sys.exit(redact_secrets(str(error)))


def show_recipes(name: str | None) -> None:
    """List the recipes, or show one with all its settings."""
    paths = find_recipe_files()
    if name is None:
        _print_table(("recipe", "purpose"), [(key, read_purpose(paths[key])) for key in sorted(paths)])
        return
    if name not in paths:
        raise QpipeError(f"There is no recipe '{name}'. {format_suggestion(name, paths)}")
    values = resolve_config(compose_config([f"+recipe={name}"])[0])
    problems = [values[BROKEN_RECIPE_KEY]] if BROKEN_RECIPE_KEY in values else import_plugins(values.get("plugins"))
    if problems:
        raise QpipeError("\n".join(problems))
    console.print(read_purpose(paths[name]))
    for node_name, entry in values["stages"].items():
        if isinstance(entry, dict):
            _print_stage_settings(entry.get("uses", node_name), entry, f"stages.{node_name}")


def show_stages(name: str | None, plugins: list[str]) -> None:
    """List the stages with their settings."""
    load_plugins(plugins)
    for stage_name in [name] if name else sorted(STAGES):
        _print_stage_settings(stage_name, {}, stage_name)


def show_settings(plugins: list[str]) -> None:
    """Print the reference of every setting, as Markdown."""
    sys.stdout.write(format_settings_page(plugins))


def show_plan(overrides: list[str]) -> None:
    """Show what a run would compute and what it would find in the cache."""
    composed_config, _, recipe = compose_config(replace_path_arguments(overrides))
    config = load_config(composed_config, recipe, overrides)
    with tempfile.TemporaryDirectory() as directory, open_runner(config, RunDirectory(Path(directory))) as (runner, _):
        states = runner.plan_nodes()
    rows = [(node.name, node.stage.name, ", ".join(node.inputs.values()), states[node.name]) for node in config.nodes]
    _print_table(("node", "stage", "reads", ""), rows)


def show_cache(cache_directory: Path, max_gigabytes: float | None) -> None:
    """Show the cache, or trim it. Past runs keep their files."""
    if max_gigabytes is not None:
        if not max_gigabytes >= 0:
            raise QpipeError(f"--trim must be at least 0 GB, and it is {max_gigabytes}.")
        console.print(f"Freed {trimming.trim_cache(cache_directory, max_gigabytes) / 1e6:.1f} MB")
    entries = trimming.list_entries(cache_directory)
    entry_counts = Counter(entry.stage for entry in entries)
    byte_counts = Counter[str]()
    for entry in entries:
        byte_counts[entry.stage] += entry.size_bytes
    rows = [(stage, str(entry_counts[stage]), f"{size / 1e6:.1f}") for stage, size in byte_counts.most_common()]
    rows.append(("all", str(len(entries)), f"{byte_counts.total() / 1e6:.1f}"))
    _print_table(("stage", "results", "MB"), rows)


def log_directory(directory: Path, uri: str | None) -> None:
    """Log a run's or a sweep's directory to MLflow, if it is not there yet."""
    sweep_directory = directory.absolute() if (directory / RECORD_FILE).exists() else None
    candidates = sweeps.list_trial_directories(sweep_directory) if sweep_directory else [directory.absolute()]
    run_directories = [path for path in candidates if _is_finished_run(path)]
    if not run_directories:
        raise QpipeError(f"'{directory}' holds no finished run or sweep.")
    settings = _get_tracking_settings(read_config(run_directories[0])["tracking"], uri)
    checks_store = bool(uri) and not sweep_directory
    results = [publishing.log_finished_run(path, settings, sweep_directory, checks_store) for path in run_directories]
    if not any(results):
        console.print("Every run is in MLflow already.")
    if sweep_directory:
        sweeps.close_sweep(sweep_directory, settings)


def _create_parser() -> argparse.ArgumentParser:
    options = "\n".join(f"  {group + '=':10}{', '.join(names)}" for group, names in list_options().items())
    parser = argparse.ArgumentParser(
        "qpipe",
        "qpipe [-m] +recipe=NAME [SETTING=VALUE ...]\n       qpipe COMMAND ...",
        f"Turn a PyTorch model into a smaller, faster ONNX file. -m sweeps over values given as A,B.\n\n{options}",
        "--cfg job prints the composed configuration, and --hydra-help lists Hydra's other flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    subparsers = parser.add_subparsers(title="commands", prog="qpipe", required=True)

    def add_command(name: str, function: Callable[..., None]) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=function.__doc__, description=function.__doc__)
        command.set_defaults(function=function)
        return command

    command = add_command("recipes", show_recipes)
    command.add_argument("name", nargs="?")

    command = add_command("stages", show_stages)
    command.add_argument("name", nargs="?")
    command.add_argument("--plugins", nargs="*", default=[], metavar="MODULE")

    command = add_command("settings", show_settings)
    command.add_argument("--plugins", nargs="*", default=[], metavar="MODULE")

    command = add_command("plan", show_plan)
    command.add_argument("overrides", nargs="+", metavar="SETTING=VALUE")

    command = add_command("cache", show_cache)
    command.add_argument("--dir", dest="cache_directory", type=Path, default=RunSettings().cache_dir, metavar="DIR")
    trim_help = "remove the least recently used results, down to this size"
    command.add_argument("--trim", dest="max_gigabytes", type=float, metavar="GB", help=trim_help)

    command = add_command("log", log_directory)
    command.add_argument("directory", type=Path)
    command.add_argument("--uri", help="by default the run's own tracking.uri")

    # `main` passes this command to Hydra, so it is declared here only for its help.
    rerun_help = "Run a run directory's config.yaml again."
    command = subparsers.add_parser("rerun", help=rerun_help, description=rerun_help)
    command.add_argument("directory", type=Path)
    command.add_argument("overrides", nargs="*", metavar="SETTING=VALUE")
    return parser


def _is_finished_run(path: Path) -> bool:
    """Return whether `path` holds a run that reached its nodes."""
    has_files = (path / CONFIG_FILE).exists() and summaries.is_summary_file(path / summaries.SUMMARY_FILE)
    return has_files and bool(summaries.read_summary(path)["stages"])


def _get_tracking_settings(saved_values: Mapping[str, Any], uri: str | None) -> tracking.TrackingSettings:
    """Return a run's `tracking` section, enabled, and with `uri` if it is given."""
    saved_uri = saved_values.get("uri") or ""
    if not uri and (has_masked_credential(saved_uri) or "${" in saved_uri):
        uri = os.environ.get("MLFLOW_TRACKING_URI")
        if not uri:
            raise QpipeError(f"The run's tracking.uri is saved as {saved_uri}. Give --uri, or set MLFLOW_TRACKING_URI.")
    values = {**saved_values, "enabled": True, "uri": uri or saved_uri or None}
    return tracking.TrackingSettings.parse(values, "tracking")


def _print_stage_settings(stage_name: str, values: Mapping[str, Any], title: str) -> None:
    if stage_name not in STAGES:
        raise QpipeError(f"There is no stage '{stage_name}'. {format_suggestion(stage_name, STAGES)}")
    console.print(title, style="bold")
    for setting in describe_fields(STAGES[stage_name].settings):
        value = format_value(values[setting.key]) if setting.key in values else setting.default
        console.print(f"  {setting.key} = {value}  ({setting.accepted_values})")
        if setting.sentence:
            console.print(f"      {setting.sentence}", style="dim")
    console.print()


def _print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    console.print(table)
