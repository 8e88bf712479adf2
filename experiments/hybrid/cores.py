"""Give a CPU's OpenCL driver and torch separate cores, so that one machine stands in for two devices."""

import os
from typing import Literal

from ...optim.errors import Unsupported
from ..machine.cores import physical_cores
from ..worker.job import Job
from .settings import HybridConfig, OpenCL

_ALLOWED: list[int] = []
"""One logical core of each physical core that the process had before it was first pinned."""


def settings_of(job: Job) -> OpenCL:
    assert isinstance(job.config, HybridConfig)
    return job.config.opencl


def pin(cores_each: int | None, side: Literal["opencl", "torch"]) -> None:
    """Moves this thread, and the threads that it starts from now on, to that side's cores."""
    if cores_each is None:
        return
    if not hasattr(os, "sched_setaffinity"):
        raise Unsupported("opencl.cores_each pins threads to cores, which needs Linux")
    _ALLOWED[:] = _ALLOWED or [siblings[0] for siblings in physical_cores()]
    if len(_ALLOWED) < 2 * cores_each:
        raise Unsupported(
            f"opencl.cores_each={cores_each} needs {2 * cores_each} physical cores, found {len(_ALLOWED)}"
        )
    os.sched_setaffinity(0, _ALLOWED[:cores_each] if side == "opencl" else _ALLOWED[-cores_each:])
