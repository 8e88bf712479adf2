"""The processes that share an experiment: this one alone, or one for each that torchrun started.

Each runs the whole harness and starts its own share of the ranks. They exchange every outcome, so that all take the
same turns, and only the first writes the receipt.
"""

import itertools
import os
from collections import Counter
from datetime import timedelta
from typing import Any

from ..config.errors import InputError, first_line

VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
JOIN_SECONDS = 300
_experiments = itertools.count()  # the jobs of a sweep use one store, one after another


def launched_together() -> bool:
    return all(name in os.environ for name in VARIABLES) and os.environ["WORLD_SIZE"] != "1"


class Lost(Exception):
    """Another agent did not answer."""


class Agents:
    """The only agent."""

    index, count = 0, 1
    name = ""
    """Sets this experiment's keys in the store apart."""

    def exchange(self, topic: str, value: str, timeout_s: float) -> list[str]:
        """Every agent's value, in order. Raises Lost."""
        return [value]

    def raise_alarm(self, topic: str) -> None:
        """Tell the others that this agent's ranks have failed."""

    def alarmed(self, topic: str) -> bool:
        return False


class TorchrunAgents(Agents):
    _store: Any = None
    """One connection for the life of the process, as the first agent may be the store's host."""

    def __init__(self) -> None:
        import torch.distributed as dist

        if TorchrunAgents._store is None:
            try:
                TorchrunAgents._store = next(dist.rendezvous("env://", timeout=timedelta(seconds=JOIN_SECONDS)))[0]
            except (RuntimeError, ValueError) as error:
                raise InputError(f"cannot join the other torchrun processes: {first_line(error)}") from None
        self.index, self.count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.name = f"gpu-receipts/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_experiments)}"
        self._rounds: Counter[str] = Counter()
        self._lost: Lost | None = None

    def exchange(self, topic: str, value: str, timeout_s: float) -> list[str]:
        self._rounds[topic] += 1
        keys = [f"{self.name}/{topic}/{self._rounds[topic]}/{agent}" for agent in range(self.count)]
        if self._lost:
            raise self._lost
        try:
            self._store.set(keys[self.index], value)
            self._store.wait(keys, timedelta(seconds=timeout_s))
            values = [value.decode() for value in self._store.multi_get(keys)]
            # The store's host must not leave while another agent is still reading.
            self._store.set(f"{keys[self.index]}/read", "")
            if self.index == 0:
                self._store.wait([f"{key}/read" for key in keys], timedelta(seconds=timeout_s))
        except RuntimeError:
            self._lost = Lost(f"{self._silent(keys)} did not answer")
            raise self._lost from None
        return values

    def raise_alarm(self, topic: str) -> None:
        if not self._lost:
            try:
                self._store.set(f"{self.name}/{topic}/alarm", "")
            except RuntimeError:
                self._lost = Lost("torchrun's store did not answer")

    def alarmed(self, topic: str) -> bool:
        try:
            return self._store.check([f"{self.name}/{topic}/alarm"])
        except RuntimeError:
            return True

    def _silent(self, keys: list[str]) -> str:
        try:
            missing = [str(agent) for agent, key in enumerate(keys) if not self._store.check([key])]
        except RuntimeError:
            return "torchrun's store"
        return f"torchrun process {', '.join(missing)}" if missing else "another torchrun process"
