"""The hybrid family's arms and config."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ..config.settings import Name, Section, Size
from ..config.training import TrainingArm, TrainingConfig

Fraction = Annotated[float, Field(ge=0, le=1)]


class HybridArm(TrainingArm):
    runs_on: Literal["opencl", "both", "cpu", "cuda", "tinygrad"] = "opencl"
    """`cpu` and `cuda` are torch. `tinygrad` runs on the OpenCL device."""
    rung: Literal["naive", "resident", "tiled-matmul", "tiled-attention", "fused"] | None = None
    share: Annotated[list[Fraction], Field(min_length=2, max_length=2)] | None = None
    """The device's fraction of the layers and of the output layer. By default it is measured."""
    tuned: bool | None = None
    """With `runs_on: cpu`, take the kernels of a hybrid's CPU side."""
    search_seconds: Annotated[float, Field(ge=0)] | None = None
    """How long tinygrad searches for better kernels."""

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.rung and self.runs_on != "opencl":
            raise ValueError(f"rung needs runs_on=opencl, found {self.runs_on}")
        if self.share and self.runs_on != "both":
            raise ValueError(f"share needs runs_on=both, found {self.runs_on}")
        if self.tuned and self.runs_on != "cpu":
            raise ValueError(f"tuned needs runs_on=cpu, found {self.runs_on}")
        if self.search_seconds and self.runs_on != "tinygrad":
            raise ValueError(f"search_seconds needs runs_on=tinygrad, found {self.runs_on}")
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
