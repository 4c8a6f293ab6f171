"""Treats SIGTERM and SIGHUP like Ctrl-C, unless the program handles or ignores them itself."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def raise_on_termination() -> Iterator[None]:
    """Within the block, a termination signal raises KeyboardInterrupt."""
    with _replace_handlers(signal.SIG_DFL, signal.default_int_handler):
        yield


@contextmanager
def defer_termination() -> Iterator[None]:
    """Inside `raise_on_termination`, finish the block before raising.

    torchrun sends SIGTERM just as a run that lost a rank is writing its summary.
    """
    received_signals: list[int] = []
    with _replace_handlers(signal.default_int_handler, lambda number, _: received_signals.append(number)):
        yield
    if received_signals:
        raise KeyboardInterrupt


@contextmanager
def _replace_handlers(expected_handler: Any, handler: Any) -> Iterator[None]:
    """Install `handler` for each termination signal that has `expected_handler`."""
    numbers = []
    if threading.current_thread() is threading.main_thread():
        numbers = [number for number in _TERMINATION_SIGNALS if signal.getsignal(number) is expected_handler]
    for number in numbers:
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, expected_handler)
