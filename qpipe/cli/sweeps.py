"""Starts and ends a sweep, however it ends: the Hydra callback, the signal handlers and the exit code."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from qpipe._utils import signals
from qpipe._utils.errors import QpipeError
from qpipe._utils.secrets import redact_secrets
from qpipe.cli import failures, sweep_config, sweep_results
from qpipe.cli.config import import_plugins
from qpipe.cli.sweep_directory import SweepDirectory
from qpipe.cli.sweep_worker import INTERRUPTED_EXIT_CODE, WorkerDiedError, call_in_worker, stop_worker, uses_worker
from qpipe.pipeline import tracking
from qpipe.report.sweep_page import remove_sweep_page

# This is not an attribute of the callback, since launchers pickle that.
_signal_handlers = contextlib.ExitStack()


class SweepReport(Callback):
    """Hydra's callback for a sweep.

    Hydra turns a callback's exceptions into warnings and carries on, so errors here are raised as SystemExit.
    """

    def __init__(self) -> None:
        self._directory: SweepDirectory | None = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Check the objective, configure the sweeper, and create the sweep directory."""
        try:
            record = sweep_config.prepare_sweep(config)
            directory = SweepDirectory(Path(config.hydra.sweep.dir).absolute())
            directory.initialize(record)
            # An earlier sweep in this directory has its own parent run, and its page must not outlive its trials.
            tracking.reset_parent_run(directory.path)
            remove_sweep_page(directory.path)
        except Exception as error:
            sys.exit(failures.describe_error(error))
        self._directory = directory
        _signal_handlers.enter_context(_stop_trials_on_signal(directory))

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        """Report the sweep, and exit with a non-zero code unless it completed, had no failure and ships a trial."""
        if self._directory is None:
            return
        # Hydra calls this method from a `finally` block.
        sweeper_error = sys.exception()
        with _signal_handlers:
            try:
                exit_status = _end_sweep(self._directory, config, sweeper_error)
            except Exception as error:
                exit_status = f"The sweep's result cannot be written: {failures.describe_error(error)}"
        if exit_status:
            sys.exit(exit_status)


def list_trial_directories(sweep: Path) -> list[Path]:
    """Return the directories of the trials that the sweep in the directory `sweep` has started, in order."""
    return [entry.directory for entry in SweepDirectory(sweep).list_trials()]


def close_sweep(sweep: Path, settings: tracking.TrackingSettings | None) -> str | None:
    """Report a sweep from its stored results, on its page, in MLflow and on the console. Nothing is timed.

    Args:
        sweep: The sweep directory.
        settings: Where the sweep's MLflow runs are, or None to leave MLflow out.

    Returns:
        Why the sweep has failed, or None if it has not.
    """
    return sweep_results.report_sweep(SweepDirectory(sweep), settings)


def _end_sweep(directory: SweepDirectory, config: DictConfig, error: BaseException | None) -> str | int | None:
    """Return the argument for `sys.exit`, or None to let the process end with `error` or with success."""
    settings = sweep_config.get_tracking_settings(config)
    closing_failure = None
    if error is None and not directory.stop_path.exists():
        plugin_modules = sweep_config.get_plugin_modules(config)
        complete = partial(_complete_sweep, directory, settings, plugin_modules)
        try:
            # The worker has imported the libraries already, and a timing that runs out of memory ends only the worker.
            return call_in_worker(complete, directory.stop_path)
        except KeyboardInterrupt as interrupt:
            error = interrupt
        except WorkerDiedError as death:
            closing_failure = f"The trials cannot be compared. {death}"

    # Ray raises SystemExit for SIGTERM, and wraps a trial's KeyboardInterrupt in an error of its own.
    is_interrupted = isinstance(error, KeyboardInterrupt | SystemExit) or directory.stop_path.exists()
    if not directory.stop_path.exists():
        directory.stop_trials()
    stop_worker()
    if is_interrupted:
        directory.update_record(status="interrupted")
    else:
        directory.update_record(status="aborted", error=closing_failure or redact_secrets(str(error)))
    sweep_results.report_sweep(directory, settings)
    return INTERRUPTED_EXIT_CODE if is_interrupted else closing_failure


def _complete_sweep(
    directory: SweepDirectory, settings: tracking.TrackingSettings | None, plugin_modules: list[str]
) -> str | None:
    """Time the trials' files together, report the sweep, and return why it has failed, if it has."""
    try:
        import_plugins(plugin_modules)  # they may register a target or a hardware
        timing = sweep_results.time_sweep(directory)
        directory.update_record(status="completed", latencies_ms=timing.latencies_ms, timing_converged=timing.converged)
    except Exception as error:
        message = f"The trials' files cannot be timed: {failures.describe_error(error, directory.path)}"
        directory.update_record(status="aborted", error=message)
    try:
        return sweep_results.report_sweep(directory, settings)
    except (OSError, QpipeError) as error:
        return f"The sweep's result cannot be written: {failures.describe_error(error)}"


@contextlib.contextmanager
def _stop_trials_on_signal(directory: SweepDirectory) -> Iterator[None]:
    """Within the block, Ctrl-C, SIGTERM and SIGHUP let the running trials close, and then raise KeyboardInterrupt.

    The handler itself waits for the trials, because joblib kills their processes as soon as it sees the exception.
    """
    if not uses_worker() or threading.current_thread() is not threading.main_thread():
        with signals.raise_on_termination():
            yield
        return

    is_stopping = False

    def handle_signal(signal_number: int, _frame: object) -> None:
        nonlocal is_stopping
        if not is_stopping:
            is_stopping = True
            directory.stop_trials()
            raise KeyboardInterrupt
        # A second Ctrl-C ends the wait. A repeated SIGTERM does not: `timeout` and schedulers send several.
        if signal_number == signal.SIGINT:
            stop_worker()
            raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # An ignored signal, as under nohup, stays ignored.
            if signal.getsignal(signal_number) in (signal.SIG_DFL, signal.default_int_handler):
                previous_handler = signal.signal(signal_number, handle_signal)
                stack.callback(signal.signal, signal_number, previous_handler)
        yield
