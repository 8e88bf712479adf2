"""What spoils a measurement: other work on its devices, battery power, and throttling."""

import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import psutil

from . import nvidia
from .claims import Claim
from .cores import CPUS, cores

SAMPLE_SECONDS = 0.5
LINGER_SECONDS = 1.0  # the driver lists a worker for a moment after it has ended
BUSY_SHARE = 0.2  # of the cores that this process may use

Usage = dict[psutil.Process, tuple[float, int]]  # CPU seconds so far, and the parent


class Watch:
    """Collects warnings about the devices of one experiment. `claim` must be entered for others to see it."""

    def __init__(self, device: str | None = None) -> None:
        """`device` is a torch device's name, or None where arms may use anything."""
        self._gpus = nvidia.visible()
        if device is not None:
            first = int(device.partition(":")[2] or 0)
            self._gpus = [] if device == "cpu" else self._gpus[first : first + 1]
        # One GPU leaves the cores free for the experiment on the next. A shortage of them shows as load.
        held = [] if device and self._gpus else cores()
        self.claim = Claim({gpu.uuid for gpu in self._gpus} | {f"core-{core}" for core in held})
        self._seen: dict[str, list[str]] = {}

    @property
    def causes(self) -> list[str]:
        return list(self._seen)

    @property
    def warnings(self) -> list[str]:
        return [f"{cause} (during {', '.join(arms)})." for cause, arms in self._seen.items()]

    @contextlib.contextmanager
    def during(self, *names: str) -> Iterator[None]:
        """Enter it while no worker is alive, so that every other process is someone else's."""
        found: set[str] = set()
        done = threading.Event()

        def sample() -> None:
            found.update(self._passing_causes())
            while not done.wait(SAMPLE_SECONDS):
                found.update(self._passing_causes())

        found.update(self._shared_gpus())
        start, used, throttles = time.monotonic(), _cpu_seconds(), _cpu_throttles()
        (sampler := threading.Thread(target=sample, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            sampler.join()
        found.update(self._passing_causes(), self._shared_gpus())
        if _cpu_throttles() > throttles:
            found.add("The CPU was throttled by heat")
        seconds = time.monotonic() - start
        if seconds >= 1 and _used_by_others(used) > BUSY_SHARE * seconds * len(cores()):
            found.add(f"Other processes used over {BUSY_SHARE:.0%} of the CPU")
        for cause in sorted(found):
            self._seen[cause] = list(dict.fromkeys([*self._seen.get(cause, []), *names]))

    def _passing_causes(self) -> Iterator[str]:
        if self.claim.contested():
            yield "Another gpu-receipts experiment ran on the same device"
        if _on_battery():
            yield "The machine ran on battery power"
        for gpu in self._gpus:
            yield from (f"{gpu.name} was throttled by {cause}" for cause in gpu.throttled_by())

    def _shared_gpus(self) -> Iterator[str]:
        for gpu in self._gpus:
            if gpu.other_processes():
                time.sleep(LINGER_SECONDS)
                if gpu.other_processes():
                    yield f"Other processes held {gpu.name}"


def _on_battery() -> bool:
    """Containers and WSL may have no folder of power supplies, and some batteries leave out readings."""
    with contextlib.suppress(Exception):
        return (battery := psutil.sensors_battery()) is not None and battery.power_plugged is False
    return False


@cache
def _ancestors(pid: int) -> set[int]:
    """As first seen: a run under `nohup` loses them when its shell exits, and their past is not new work."""
    return {1, *(parent.pid for parent in psutil.Process(pid).parents())}


def _cpu_seconds() -> Usage:
    """Ended children count, as a build is made of them. Not so for our ancestors, who inherit our own orphans."""
    used, above = {}, _ancestors(os.getpid())
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            ended = 0.0 if process.pid in above else times.children_user + times.children_system
            used[process] = times.user + times.system + ended, process.ppid()
    return used


def _used_by_others(before: Usage) -> float:
    """CPU seconds since `before`, of the processes that may run on our cores."""
    total, ours, now = 0.0, set(cores()), _cpu_seconds()
    parents, living = {process.pid: parent for process, (_, parent) in before.items()}, {p.pid for p in now}
    earlier: dict[int, float] = defaultdict(float)
    for process, (seconds, _) in before.items():
        heir = process.pid  # what a process had used before passes to the parent that saw it end
        for _ in parents:
            if heir in living:
                break
            heir = parents.get(heir, 0)
        earlier[heir] += seconds
    for process, (seconds, _) in now.items():
        if process.pid not in (0, os.getpid()) and (used := seconds - earlier[process.pid]) > 0:
            with contextlib.suppress(psutil.Error, OSError):
                theirs = set(cores(process.pid))
                total += used * len(ours & theirs) / len(theirs)
    return total


def _cpu_throttles() -> int:
    with contextlib.suppress(OSError, ValueError):
        return sum(int(path.read_text()) for path in CPUS.glob("cpu*/thermal_throttle/*_throttle_count"))
    return 0
