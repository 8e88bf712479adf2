"""Ask the drivers and optional packages what works here. A broken one can crash or hang, so a child process asks."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from ..optim.errors import Unsupported
from .composing import plain_values
from .errors import first_line
from .families import parse_config
from .processes import Command, Supervisor

TIMEOUT_SECONDS = 180
PEER_PACKAGES = {
    "liger": ("liger_kernel.transformers", "liger-kernel"),
    "float8": ("torchao.float8", "torchao"),
    "offload": ("deepspeed", "deepspeed ninja"),
}

Topic = Literal["cuda", "opencl", "native", "pipeline"]


class Found(BaseModel):
    name: str
    kind: str
    limits: str


class Findings(BaseModel):
    devices: list[Found] = []
    arms: dict[str, str | None] = {}
    """Why each arm cannot run, or None where it can."""
    problem: str | None = None

    @property
    def gpus(self) -> list[Found]:
        return [device for device in self.devices if device.kind == "gpu"]


def probe(topic: Topic) -> Findings:
    with Supervisor() as supervisor:
        answer = supervisor.scratch / "answer"
        argv = [sys.executable, "-P", "-m", __name__, topic, str(answer)]
        ending = supervisor.run([Command(argv, supervisor.scratch / "log")], TIMEOUT_SECONDS)
        if answer.exists():
            return Findings.model_validate_json(answer.read_bytes())
    how = f"hung for {TIMEOUT_SECONDS} s" if ending and ending.index is None else ending
    return Findings(problem=f"the check of {topic} {how}; reinstall its driver or package")


def every_arm(family: str) -> Any:
    """The family's default config, with all the arms that it defines."""
    values = plain_values([f"experiment={family}"])
    return parse_config(values | {"arms": list(values["arm"])})


def _cuda() -> Findings:
    import torch

    found = Findings()
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        limits = f"{gpu.total_memory / 2**30:.1f} GiB, {gpu.multi_processor_count} multiprocessors"
        found.devices.append(Found(name=gpu.name, kind="gpu", limits=f"{limits}, capability {gpu.major}.{gpu.minor}"))
    if not found.devices and (torch.version.cuda or torch.version.hip):
        found.problem = f"torch {torch.__version__} sees no GPU; check the driver and CUDA_VISIBLE_DEVICES"
    elif not found.devices:
        found.problem = f"torch {torch.__version__} has no GPU support; for a GPU, install a CUDA or ROCm build of it"
    return found


def _opencl() -> Findings:
    from ..optim.opencl.devices import choose_device, cl, list_devices

    found = Findings()
    for device in list_devices():
        most = device.limits
        limits = (
            f"{most.memory_bytes / 2**30:.1f} GiB, buffers to {most.buffer_bytes / 2**30:.2f} GiB, work-groups to "
            f"{most.work_group}, {most.local_bytes // 1024} KiB local, {device.compute_units} compute units; "
            f"{device.platform} {device.driver}" + (f"; unusable: {device.defect}" if device.defect else "")
        )
        found.devices.append(Found(name=device.name, kind=device.kind, limits=limits))
    try:
        chosen = choose_device()
        cl.Program(cl.Context([chosen.handle]), "kernel void k(global float *x) { x[0] = 1; }").build()
    except Unsupported as error:
        found.problem = str(error)
    except cl.Error as error:
        found.problem = f"{chosen.name} builds no kernel ({first_line(error)}); set opencl.device to another"
    return found


def _native() -> Findings:
    from ..optim.native import support
    from ..optim.native.options import StepOptions
    from .meters import torch_device
    from .native import FIXED_PRECISIONS
    from .native.feeding import optional

    device = torch_device("auto")

    def require(arm: Any) -> None:
        if not arm.peer and not arm.tuned:
            return support.require(StepOptions(**arm.switches()), device)
        # `tuned` takes what the device offers, so it needs only the precision that it states.
        support.require_precision(arm.precision or FIXED_PRECISIONS.get(arm.peer, "fp32"), device)
        if arm.peer in ("graphs", "liger", "offload"):
            support.require_cuda(f"the {arm.peer} peer", device)
        if arm.peer or arm.precision == "fp8":
            support.require_compiler(device)
        if arm.peer in PEER_PACKAGES:
            optional(*PEER_PACKAGES[arm.peer])

    return Findings(arms={name: _why_not(partial(require, arm)) for name, arm in every_arm("native").arm.items()})


def _pipeline() -> Findings:
    from ..optim.pipeline.deepspeed_engine import import_deepspeed
    from .pipeline.placement import require_room, seats, this_machine

    config = every_arm("pipeline")
    crowded = _why_not(partial(require_room, config, seats(config, [this_machine(look_for_gpus=True)])[0]))
    needs = {"single": None, "deepspeed": crowded or _why_not(import_deepspeed)}
    return Findings(arms={name: needs.get(arm.engine, crowded) for name, arm in config.arm.items()})


def _why_not(check: Callable[[], object]) -> str | None:
    try:
        check()
    except Unsupported as error:
        return str(error)
    return None


def main(topic: str, answer: Path) -> None:
    try:
        found = {"cuda": _cuda, "opencl": _opencl, "native": _native, "pipeline": _pipeline}[topic]()
    except Exception as error:
        found = Findings(problem=first_line(error))
    answer.write_text(found.model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
