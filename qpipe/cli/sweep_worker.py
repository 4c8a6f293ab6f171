"""Calls functions in a child process, so that a sweep outlives a trial that is killed.

The worker is reused from call to call, because importing torch and MLflow takes longer than a cached trial. It is a
plain interpreter rather than a `multiprocessing` child: it imports no `__main__` module, it can be started from a
launcher's daemonic process, and the code that it runs can start processes just as in a single run.
"""

import atexit
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton

from qpipe._utils.errors import QpipeError
from qpipe.stages.ranks import get_process_count

INTERRUPTED_EXIT_CODE = 130

# A shorter interval passes on Ctrl-C sooner, but wakes a thread more often during timings.
_POLL_SECONDS = 0.5
# The time that an idle worker gets to run its exit handlers before it is killed.
_EXIT_TIMEOUT_SECONDS = 10
_BOOTSTRAP_CODE = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m.serve_calls(int(sys.argv[1]))"


class WorkerDiedError(QpipeError):
    """The worker process ended during a call."""


def uses_worker() -> bool:
    """Return whether `call_in_worker` starts a child process, or calls the function in this one."""
    # torchrun's process group belongs to this process, and only POSIX passes a file descriptor to a child.
    return os.name == "posix" and get_process_count() == 1


def call_in_worker[Result](function: Callable[[], Result], stop_path: Path) -> Result:
    """Return the result of `function`, called in the worker with this process's working directory and environment.

    Args:
        function: A picklable function that handles its own exceptions.
        stop_path: When this file exists, or when this process ends, the worker receives SIGTERM.

    Raises:
        KeyboardInterrupt: If the worker was interrupted.
        WorkerDiedError: If the worker was killed or crashed. The next call starts a new one.
    """
    global _worker
    if not uses_worker():
        return function()
    if _worker is None or not _worker.is_reusable():
        stop_worker()
        _worker = _Worker()
    return _worker.call(function, stop_path)


@atexit.register
def stop_worker() -> None:
    """End this process's worker, if it has one."""
    global _worker
    if _worker is not None:
        _worker.stop()
        _worker = None


class _Worker:
    """The parent's handle on a worker process."""

    def __init__(self) -> None:
        from joblib import wrap_non_picklable_objects

        self._environment = dict(os.environ)
        self._is_busy = False
        self._connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            warning_options = [f"-W{option}" for option in sys.warnoptions]
            import_paths = [str(Path(path).absolute()) for path in sys.path]
            command = [sys.executable, *warning_options, "-c", _BOOTSTRAP_CODE, str(descriptor), *import_paths]
            self._process = subprocess.Popen(command, pass_fds=[descriptor])
        # As in Hydra's own launchers, this carries the registered resolvers, which may be lambdas.
        self._hydra_state = wrap_non_picklable_objects(Singleton.get_state(), keep_wrapper=False)

    def is_reusable(self) -> bool:
        # Libraries read variables such as CUDA_VISIBLE_DEVICES once, and hydra.job.env_set may vary them by trial.
        return self._process.poll() is None and not self._is_busy and self._environment == dict(os.environ)

    def call(self, function: Callable[[], Any], stop_path: Path) -> Any:
        self._is_busy = True
        sys.stdout.flush()
        try:
            self._connection.send((function, self._hydra_state, Path.cwd(), stop_path))
            self._hydra_state = None
            # A process that the worker has forked keeps the connection open, so its end alone does not show a death.
            while not self._connection.poll(_POLL_SECONDS):
                if self._process.poll() is not None:
                    raise EOFError
            result = self._connection.recv()
        except EOFError, ConnectionError:
            raise _create_exit_error(self._process.wait()) from None
        self._is_busy = False
        return result

    def stop(self) -> None:
        self._connection.close()
        try:
            self._process.wait(0 if self._is_busy else _EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


_worker: _Worker | None = None


def _create_exit_error(exit_code: int) -> BaseException:
    if exit_code in (INTERRUPTED_EXIT_CODE, -signal.SIGINT, -signal.SIGTERM, -signal.SIGHUP):
        return KeyboardInterrupt()
    if exit_code == -signal.SIGKILL:
        return WorkerDiedError("The process was killed by SIGKILL, which usually means that it ran out of memory.")
    if exit_code < 0:
        return WorkerDiedError(f"The process was killed by signal {-exit_code} ({signal.strsignal(-exit_code)}).")
    return WorkerDiedError(f"The process exited with code {exit_code} before it had finished.")


def serve_calls(descriptor: int) -> None:
    """Run the worker's main loop, until the parent closes the connection with the file descriptor `descriptor`."""
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    interrupter = _Interrupter()
    try:
        while True:
            function, hydra_state, working_directory, stop_path = connection.recv()
            if hydra_state is not None:
                Singleton.set_state(hydra_state)
            os.chdir(working_directory)
            interrupter.stop_path = stop_path
            result = function()
            interrupter.stop_path = None
            sys.stdout.flush()
            connection.send(result)
    except EOFError, ConnectionError:
        return
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_EXIT_CODE)


class _Interrupter:
    """Turns Ctrl-C, the stop file and the parent's death into one SIGTERM for this process.

    Ctrl-C reaches the worker both directly and through the stop file, and a second interrupt would abort the cleanup
    that the first has begun.
    """

    def __init__(self) -> None:
        self.stop_path: Path | None = None
        self._parent_id = os.getppid()
        self._is_interrupted = threading.Event()
        # A launcher's process may have ignored or blocked the signal, which a child inherits.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._interrupt)
        threading.Thread(target=self._poll_for_stop, daemon=True).start()

    def _poll_for_stop(self) -> None:
        while not self._is_interrupted.wait(_POLL_SECONDS):
            stop_path = self.stop_path
            if os.getppid() != self._parent_id or (stop_path is not None and stop_path.exists()):
                self._interrupt()

    def _interrupt(self, *_: object) -> None:
        if not self._is_interrupted.is_set():
            self._is_interrupted.set()
            os.kill(os.getpid(), signal.SIGTERM)
