"""What is running now, on standard error: a live line in a terminal, and a line now and then elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from ...receipts.table import printable

HEARTBEAT_SECONDS = 30

Report = Callable[[str], None]


class Progress:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, soft_wrap=True)

    def say(self, line: str) -> None:
        self._console.print(Text(printable(line)))

    @contextmanager
    def task(self, label: str, quietly: bool = False) -> Iterator[Report]:
        """Yields a function to call, as often as you like, with the task's current phase."""
        start = spoken = time.monotonic()
        if not self._console.is_terminal and not quietly:
            self.say(f"{label} ...")
        # A slow refresh keeps this process off the cores that are being timed.
        with self._console.status(Text(printable(label)), refresh_per_second=2) as status:

            def report(phase: str) -> None:
                nonlocal spoken
                now = time.monotonic()
                if now - spoken < (0.5 if self._console.is_terminal else HEARTBEAT_SECONDS):
                    return
                spoken, line = now, f"{label}: {phase} ({now - start:.0f} s)"
                if self._console.is_terminal:
                    status.update(Text(printable(line)))
                else:
                    self.say(line)

            yield report
