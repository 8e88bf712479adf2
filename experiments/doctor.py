"""`gpu-receipts doctor`: the devices, the arms that can run on them, and what would spoil a measurement now."""

import time

from ..receipts.table import grid, line, show
from . import environment, nvidia
from .conditions import Watch
from .probe import Findings, every_arm, probe
from .progress import Progress


def doctor() -> int:
    watch = Watch()
    with Progress().task("asking the drivers"):
        with watch.during("doctor"):
            time.sleep(1)
        cuda, opencl = probe("cuda"), probe("opencl")
        families = {"native": probe("native"), "hybrid": _hybrid(cuda, opencl), "pipeline": probe("pipeline")}
    cpu = environment.cpu()
    rows = [["host", "cpu", cpu.name, f"{(cpu.memory_bytes or 0) / 2**30:.1f} GiB, {cpu.count} cores"]]
    apis = {"CUDA": cuda, "OpenCL": opencl}
    rows += [[api, d.kind, d.name, d.limits] for api, found in apis.items() for d in found.devices]
    show(line("Devices", "bold"), grid(["api", "type", "name", "limits"], rows))
    show(*(line(f"{api}: {found.problem}", "yellow") for api, found in apis.items() if found.problem))
    unseen = [] if cuda.devices else nvidia.visible()
    show(*(line(f"The NVIDIA driver has {gpu.name}, which torch does not see.", "yellow") for gpu in unseen))
    show("", line("Arms", "bold"), grid(["experiment", "arms", "here"], _arms(families)))
    if not cuda.devices:
        show(line("Arms that need a CUDA GPU run once torch sees one: see the line on CUDA above."))
    show("", line("Conditions", "bold"))
    show(*[line(f"Warning: {cause}.", "yellow") for cause in watch.causes] or [line("Nothing spoils a measurement.")])
    return 0


def _hybrid(cuda: Findings, opencl: Findings) -> Findings:
    shared = opencl.gpus and opencl.gpus[0].name in [gpu.name for gpu in cuda.gpus]
    needs = {"cpu": None, "cuda": None if shared else "needs a CUDA GPU that is also the OpenCL device"}
    return Findings(arms={name: needs.get(arm.runs_on, opencl.problem) for name, arm in every_arm("hybrid").arm.items()})


def _arms(families: dict[str, Findings]) -> list[list[str]]:
    """Arms that share a fate share a row, and those that can run come first."""
    rows = []
    for family, found in families.items():
        fates: dict[str, list[str]] = {}
        for name, problem in sorted((found.arms or {"all": found.problem}).items(), key=lambda item: bool(item[1])):
            fates.setdefault(f"cannot run: {problem}" if problem else "can run", []).append(name)
        rows += [[family, ", ".join(names), fate] for fate, names in fates.items()]
    return rows
