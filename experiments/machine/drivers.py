"""What CUDA and OpenCL offer here. A broken driver can crash or hang, so call these through `harness.asking`."""

from collections.abc import Callable, Iterable

from pydantic import BaseModel

from ...optim.errors import NeedsCuda, Unsupported
from ..config.errors import first_line


class Found(BaseModel):
    name: str
    kind: str
    limits: str


class Findings(BaseModel):
    devices: list[Found] = []
    arms: dict[str, str | None] = {}
    """Why each arm cannot run, or None where it can."""
    need_cuda: list[str] = []
    """Those of the arms that lack a CUDA GPU."""
    problem: str | None = None

    @classmethod
    def of_arms(cls, names: Iterable[str], require: Callable[[str], object]) -> "Findings":
        """`require` raises Unsupported for an arm that cannot run."""
        found = cls()
        for name in names:
            try:
                require(name)
                found.arms[name] = None
            except Unsupported as error:
                found.arms[name] = str(error)
                found.need_cuda += [name] * isinstance(error, NeedsCuda)
        return found

    @property
    def gpus(self) -> list[Found]:
        return [device for device in self.devices if device.kind == "gpu"]


def cuda() -> Findings:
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


def opencl() -> Findings:
    from ...optim.opencl.devices import choose_device, cl, list_devices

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


def unknown_opencl_device(wanted: str) -> str | None:
    """The message for a name that none of the devices has."""
    from ...optim.opencl.devices import UnknownDevice, choose_device

    try:
        choose_device(wanted)
    except UnknownDevice as error:
        return str(error)
    return None


APIS = {"CUDA": cuda, "OpenCL": opencl}
