"""What a family gives the harness."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...receipts.schema import Arm, Receipt
from ..config.settings import Config
from ..machine.drivers import Findings
from .processes import Supervisor
from .progress import Progress, Report


@dataclass(frozen=True)
class Visit:
    """One launch of one arm, in fresh processes."""

    name: str
    round: int
    first: bool = False
    """The arm has not run yet, so the evidence of its parity is gathered."""
    closing: bool = False
    spare: bool = False
    """Beyond `protocol.rounds`. If it fails to run, the arm keeps what it has."""


@dataclass
class Run:
    """What a bench works with. It adds what it learns to `receipt`, arms aside."""

    receipt: Receipt
    supervisor: Supervisor
    progress: Progress
    out: Path
    fresh: bool = False
    """Whether to pass over the trials that earlier runs have left in `out`."""

    def keep_log(self, name: str, log: bytes) -> None:
        """A log is not scrubbed, so it stays beside the receipt and out of it."""
        with contextlib.suppress(OSError):
            (folder := self.out / "logs").mkdir(parents=True, exist_ok=True)
            number = len(list(folder.glob(f"{self.receipt.id}-*")))
            kept = folder / f"{self.receipt.id}-{re.sub(r'[^A-Za-z0-9-]', '_', name)[:60]}-{number}.log"
            kept.write_bytes(log)
            self.progress.say(f"Log of {name}: {kept}")


class Bench(ABC):
    """How one family runs its arms."""

    writes = True
    """False on all but one of the machines that share an experiment."""
    device: str | None = None
    """The torch device that every arm uses, or None where arms may use any."""
    schedule: Callable[[Any], None] | None = None
    """Takes the rows, and measures every arm in an order of its own, in place of turns and rounds."""

    def preview(self) -> list[str]:
        """What `--dry-run` shows, in plain lines."""
        return []

    @abstractmethod
    def prepare(self, run: Run) -> None:
        """Do what all arms share. Raises InputError for input that turns out to be unusable."""

    @abstractmethod
    def measure(self, run: Run, visit: Visit, report: Report) -> Arm:
        """The raw results of whole processes. An arm's failure is a row and never an exception."""

    def settle(self, run: Run, arm: Arm) -> None:  # noqa: B027
        """Complete an arm's row, each time that a visit has added to it."""

    def agreed(self, seconds: float) -> float:
        """The same figure on every machine that shares the experiment, so that all decide alike."""
        return seconds

    def close(self) -> None:  # noqa: B027
        """End any process that `prepare` has left alive."""

    def finish(self, run: Run) -> None:  # noqa: B027
        """Add or show what follows from all arms together. Their figures have been derived by now."""


@dataclass(frozen=True)
class Family:
    config: type[Config[Any]]
    bench: Callable[[Any], Bench]
    """Takes the config."""
    check: Callable[[Any, Findings, Findings], Findings] | None = None
    """Which of a config's arms can run here, given what CUDA and OpenCL offer."""
