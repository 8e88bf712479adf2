"""What a family gives the harness."""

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
class Turn:
    """One run of one arm, in processes of its own."""

    name: str
    round: int
    closing: bool = False

    @property
    def first(self) -> bool:
        """Parity is checked on an arm's first turn."""
        return self.round == 0 and not self.closing


@dataclass
class Run:
    """What a bench works with. It adds what it learns to `receipt`, arms aside."""

    receipt: Receipt
    supervisor: Supervisor
    progress: Progress
    out: Path


class Bench(ABC):
    """How one family runs its arms."""

    writes = True
    """False on all but one of the machines that share an experiment."""
    device: str | None = None
    """The torch device that every arm uses, or None where arms may use any."""

    @abstractmethod
    def prepare(self, run: Run) -> None:
        """Do what all arms share. Raises InputError for input that turns out to be unusable."""

    @abstractmethod
    def measure(self, run: Run, turn: Turn, report: Report) -> Arm:
        """The turn's raw results. An arm's failure is a row and never an exception."""

    def finish(self, run: Run) -> None:  # noqa: B027
        """Add what follows from all arms together, before the receipt is marked complete."""


@dataclass(frozen=True)
class Family:
    config: type[Config[Any]]
    bench: Callable[[Any], Bench]
    """Takes the config."""
    check: Callable[[Any, Findings, Findings], Findings] | None = None
    """Which of a config's arms can run here, given what CUDA and OpenCL offer."""
