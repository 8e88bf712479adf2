"""The OpenCL family: does this device help training, alone or together with the CPU?"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ..config import Name, Section, Size, TrainingArm, TrainingConfig
from ..families import Family
from ..harness import Run
from ..training import TrainingBench
from .findings import add_gains_over_resident, warn_of_refusals

Fraction = Annotated[float, Field(ge=0, le=1)]


class HybridArm(TrainingArm):
    runs_on: Literal["opencl", "both", "cpu", "cuda"] = "opencl"
    """`cpu` and `cuda` are torch."""
    rung: Literal["naive", "resident", "tiled-matmul", "tiled-attention", "fused"] | None = None
    share: Annotated[list[Fraction], Field(min_length=2, max_length=2)] | None = None
    """The device's fraction of the layers and of the output layer. By default it is measured."""

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.rung and self.runs_on != "opencl":
            raise ValueError(f"rung needs runs_on=opencl, found {self.runs_on}")
        if self.share and self.runs_on != "both":
            raise ValueError(f"share needs runs_on=both, found {self.runs_on}")
        return self


class OpenCL(Section):
    device: Name = "auto"
    tiles: Literal["auto", "cpu", "gpu", "nvidia", "gfx1036"] = "auto"
    limits: Literal["radeon-610m"] | None = None
    tune_seconds: Annotated[float, Field(ge=0)] = 0
    cores_each: Size | None = None


class HybridConfig(TrainingConfig[HybridArm]):
    opencl: OpenCL = OpenCL()

    @model_validator(mode="after")
    def _tuning_ends_in_time(self) -> Self:
        if self.opencl.tune_seconds >= self.protocol.timeout_s:
            raise ValueError(f"opencl.tune_seconds must be under protocol.timeout_s, {self.protocol.timeout_s:g}")
        return self


class HybridBench(TrainingBench):
    config: HybridConfig

    def prepare(self, run: Run) -> None:
        from .device_name import require_known  # it is also run as a script, after this package is imported

        if any(arm.runs_on != "cpu" for arm in self.config.arm.values()):
            require_known(self.config.opencl.device, run.supervisor)
        super().prepare(run)

    def finish(self, run: Run) -> None:
        rungs = {name: arm.rung for name, arm in self.config.arm.items() if arm.runs_on in ("opencl", "both")}
        add_gains_over_resident(run.receipt, rungs)
        warn_of_refusals(run.receipt)

    def ranks(self, name: str) -> Sequence[Mapping[str, str]]:
        cores = self.config.opencl.cores_each
        names = "POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT", "OMP_NUM_THREADS", "MKL_NUM_THREADS"
        return [dict.fromkeys(names, str(cores)) if cores else {}]

    def limits(self) -> list[str]:
        limits, opencl = super().limits(), self.config.opencl
        if self.config.model.name == "canary":
            limits.append("canary stands in for a private model: only a ratio can be held against the published one.")
        if opencl.cores_each:
            limits.append(
                f"The OpenCL device is a CPU. It and torch each had {opencl.cores_each} of the cores, so a shared step "
                "had twice as many as any other arm. That shows how well the two combine, and nothing about a GPU."
            )
        if opencl.limits:
            limits.append("The device was held to a Radeon 610M's limits. That says nothing about that GPU's speed.")
        limits.append("An OpenCL arm's peak memory counts its device buffers, and leaves out the host's memory.")
        return limits


FAMILY = Family(HybridConfig, HybridBench)
