"""The entry point: `qpipe +recipe=qat` goes to Hydra, and `qpipe plan ...` and the like to `commands`."""

import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import hydra
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from qpipe._utils.allocator import retain_freed_memory
from qpipe._utils.cpus import export_timing_thread_count
from qpipe._utils.errors import QpipeError
from qpipe._utils.secrets import redact_secrets
from qpipe._utils.user_code import TRUST_CONFIGURATION
from qpipe.cli import commands
from qpipe.cli.job import run_job
from qpipe.cli.path_options import replace_path_arguments
from qpipe.cli.redaction import install_redaction
from qpipe.cli.sweep_config import get_mode_overrides
from qpipe.pipeline.compose import convert_composition_error, prepare_composition
from qpipe.pipeline.recipes import CONFIG_DIRECTORY
from qpipe.pipeline.saved_config import CONFIG_FILE
from qpipe.stages.ranks import run_as_rank

_INTERRUPTED_EXIT_CODE = 130
_SAVED_RECIPE_NAME = "saved_config"


def main() -> None:
    """Run the command line in `sys.argv`."""
    arguments = sys.argv[1:]
    is_command = bool(arguments) and arguments[0].isalpha()  # no override is a bare word
    asks_for_help = bool({"-h", "--help"}.intersection(arguments))
    try:
        if is_command and arguments[0] == "rerun" and len(arguments) > 1 and not asks_for_help:
            _rerun_config(Path(arguments[1]), arguments[2:])
        elif is_command:
            commands.run_command(arguments)
        elif asks_for_help:
            commands.run_command(["--help"])  # Hydra's takes seconds
        else:
            arguments = replace_path_arguments(arguments)
            prepare_composition(arguments)
            _run_hydra(arguments)
    except QpipeError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_EXIT_CODE)


def _rerun_config(path: Path, arguments: Sequence[str]) -> None:
    config_path = path / CONFIG_FILE if path.is_dir() else path
    if not config_path.is_file():
        raise QpipeError(f"'{path}' is neither a run directory nor its {CONFIG_FILE}.")
    if replace_path_arguments(arguments) != list(arguments):
        raise QpipeError("rerun keeps the saved `model` and `data`. Give another path in model.weights or data.root.")
    arguments = [f"+recipe={_SAVED_RECIPE_NAME}", *arguments]
    prepare_composition(arguments, {_SAVED_RECIPE_NAME: config_path})
    _run_hydra(arguments)


def _run_hydra(arguments: Sequence[str]) -> None:
    sys.argv[1:] = [*get_mode_overrides(arguments), *arguments]
    install_redaction()
    export_timing_thread_count()
    shows_tracebacks = os.environ.get("HYDRA_FULL_ERROR") == "1"
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, instead of printing them with their secrets
    command = hydra.main(str(CONFIG_DIRECTORY), "config", execution_whitelist=TRUST_CONFIGURATION)(run_job)
    try:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ:
            retain_freed_memory()
            run_as_rank(command)
        else:
            command()
    except QpipeError:
        raise
    except Exception as error:
        if isinstance(error, HydraException | OmegaConfBaseException) and not shows_tracebacks:
            raise convert_composition_error(error) from None
        sys.exit(redact_secrets(traceback.format_exc()))
