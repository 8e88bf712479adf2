"""Run a group of commands under a time limit, and leave none of them behind. Knows nothing about training."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from . import guard

POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    log: Path
    """Receives standard output and standard error."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Added to this process's environment."""


@dataclass(frozen=True)
class Ending:
    """Why a group stopped early."""

    index: int | None
    """The first command to fail. None means that the time ran out."""
    code: int = 0
    out_of_memory: bool = False

    def __str__(self) -> str:
        if self.out_of_memory:
            return "was killed by the operating system, which ran out of memory"
        if self.code < 0:
            return f"was killed by signal {-self.code} ({signal.strsignal(-self.code)})"
        return f"exited with status {self.code}"


class Supervisor:
    """A context that owns a scratch folder and every process started through it."""

    def __enter__(self) -> Self:
        self.scratch = Path(tempfile.mkdtemp(prefix="gpu-receipts-"))
        self._guard = subprocess.Popen(
            [sys.executable, "-I", guard.__file__, self.scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        return self

    def __exit__(self, *error: object) -> None:
        self._guard.communicate()

    def run(
        self, commands: Sequence[Command], timeout_s: float, tick: Callable[[], None] = lambda: None
    ) -> Ending | None:
        """Start all at once. Returns None when all have succeeded; the first failure ends the rest."""
        deadline, kills = time.monotonic() + timeout_s, _oom_kills()
        processes: list[subprocess.Popen[bytes]] = []
        try:
            for command in commands:
                with command.log.open("wb") as log:
                    processes.append(
                        subprocess.Popen(
                            command.argv,
                            env={**os.environ, **command.env},
                            stdin=subprocess.DEVNULL,
                            stdout=log,
                            stderr=subprocess.STDOUT,
                            start_new_session=True,
                        )
                    )
                self._tell(f"+{processes[-1].pid}")
            while True:
                codes = [process.poll() for process in processes]
                for index, code in enumerate(codes):
                    if code:
                        return Ending(index, code, out_of_memory=code == -9 and _oom_kills() > kills)
                if None not in codes:
                    return None
                if time.monotonic() > deadline:
                    return Ending(None)
                tick()
                time.sleep(POLL_SECONDS)
        finally:
            for process in processes:
                guard.kill_tree(process.pid)
            for process in processes:
                process.wait()
                self._tell(f"-{process.pid}")

    def _tell(self, line: str) -> None:
        assert self._guard.stdin is not None
        self._guard.stdin.write(f"{line}\n".encode())


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(found[1])
    return 0
