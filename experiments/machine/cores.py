"""The logical cores that a process may use, and which are hyperthreads of one physical core."""

import os
from pathlib import Path

CPUS = Path("/sys/devices/system/cpu")


def cores(pid: int = 0) -> list[int]:
    """The logical cores that a process, by default this one, may use."""
    return sorted(os.sched_getaffinity(pid) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def physical_cores() -> list[list[int]]:
    """The logical cores that this thread may use, in order, in one list for each physical core.

    Where the system does not tell, each logical core counts as a physical one.
    """
    groups: dict[str | int, list[int]] = {}
    for core in cores():
        try:
            siblings = (CPUS / f"cpu{core}/topology/thread_siblings").read_text(encoding="utf-8").strip()
        except OSError:
            siblings = ""
        groups.setdefault(siblings or core, []).append(core)
    return list(groups.values())
