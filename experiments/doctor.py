"""`gpu-receipts doctor`: the devices, the arms that can run on them, and what would spoil a measurement now."""

import time
from multiprocessing.pool import ThreadPool
from typing import get_args

from ..receipts.table import grid, line, show
from . import environment, nvidia
from .conditions import Watch
from .probe import Findings, Topic, every_arm, probe
from .progress import Progress

WATCH_SECONDS = 1.0
NEEDS_CUDA = "needs a CUDA GPU"


def doctor() -> int:
    watch, topics = Watch(), get_args(Topic)
    with Progress().task("asking the drivers"):
        with watch.during("doctor"):
            time.sleep(WATCH_SECONDS)
        with ThreadPool(len(topics)) as pool:
            found = dict(zip(topics, pool.map(probe, topics), strict=True))
    cuda, opencl = found["cuda"], found["opencl"]
    _show_devices({"CUDA": cuda, "OpenCL": opencl})
    families = {"native": found["native"], "hybrid": _hybrid(cuda, opencl), "pipeline": found["pipeline"]}
    rows = [row for family, arms in families.items() for row in _fates(family, arms, cuda)]
    show("", line("Arms", "bold"), grid(["experiment", "arms", "here"], rows))
    show("", line("Conditions", "bold"))
    show(*[line(f"Warning: {cause}.", "yellow") for cause in watch.causes] or [line("Nothing spoils a measurement.")])
    return 0


def _show_devices(apis: dict[str, Findings]) -> None:
    cpu = environment.cpu()
    rows = [["host", "cpu", cpu.name, f"{(cpu.memory_bytes or 0) / 2**30:.1f} GiB, {cpu.count} cores"]]
    rows += [[api, device.kind, device.name, device.limits] for api, found in apis.items() for device in found.devices]
    show(line("Devices", "bold"), grid(["api", "type", "name", "limits"], rows))
    show(*(line(f"{api}: {found.problem}", "yellow") for api, found in apis.items() if found.problem))
    unseen = [] if apis["CUDA"].devices else nvidia.visible()
    show(*(line(f"The NVIDIA driver has {gpu.name}, which torch does not see.", "yellow") for gpu in unseen))


def _hybrid(cuda: Findings, opencl: Findings) -> Findings:
    shared = opencl.gpus and opencl.gpus[0].name in [gpu.name for gpu in cuda.gpus]
    needs = {"cpu": None, "cuda": None if shared else f"{NEEDS_CUDA} that is also the OpenCL device"}
    arms = every_arm("hybrid").arm
    return Findings(arms={name: needs.get(arm.runs_on, opencl.problem) for name, arm in arms.items()})


def _fates(family: str, found: Findings, cuda: Findings) -> list[list[str]]:
    """Arms that share a fate share a row, and those that can run come first."""
    fates: dict[str, list[str]] = {}
    for name, problem in sorted((found.arms or {"all": found.problem}).items(), key=lambda item: bool(item[1])):
        if problem and cuda.problem and NEEDS_CUDA in problem:
            problem = f"{NEEDS_CUDA}, and {cuda.problem}"
        fates.setdefault(f"cannot run: {problem}" if problem else "can run", []).append(name)
    return [[family, ", ".join(names), fate] for fate, names in fates.items()]
