"""The one console that qpipe prints to, and its progress bars."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from qpipe._utils import timing_lock
from qpipe._utils.secrets import redact_secrets

_LOG_INTERVAL_SECONDS = 30  # signs of progress in a log file, against its length


class _RunConsole(Console):
    """Prints no secrets, and goes silent instead of ending the run when its terminal or pipe is closed."""

    def print(self, *objects: Any, **options: Any) -> None:
        redacted_objects = [redact_secrets(item) if isinstance(item, str) else item for item in objects]
        try:
            super().print(*redacted_objects, **options)
        except OSError:
            self.quiet = True

    def on_broken_pipe(self) -> None:
        try:
            super().on_broken_pipe()
        except SystemExit:
            self.quiet = True


# Markup is off so that users' names and paths stay text.
console = _RunConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)


def track_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Yield `items` under a progress bar, and pause between them while another run takes a timing.

    Args:
        items: The units of work.
        description: The bar's label. A log file gets an occasional line with it instead of a bar.
        total: The number of items.
    """
    items = _pause_for_timings(items)
    if console.is_terminal:
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True) as bar:
            yield from bar.track(items, total=total, description=description)
        return
    last_line_time = time.monotonic()
    for index, item in enumerate(items):
        if time.monotonic() - last_line_time > _LOG_INTERVAL_SECONDS:
            console.print(f"  {description}: {index}/{total}")
            last_line_time = time.monotonic()
        yield item


def _pause_for_timings[Item](items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        timing_lock.yield_to_timing()
        yield item
