"""The pipeline family's arms and config."""

import contextlib
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ...optim.errors import Unsupported
from ...optim.pipeline.plan import Plan, Schedule, possible_plans, require_micro_batches
from ..config.settings import Positive, Section, Size
from ..config.training import TrainingArm, TrainingConfig

MICRO_BATCHES, MAX_MICRO_BATCHES = 20, 1024
MOST_SIZES, MOST_SEARCHED = 6, 64  # a search times so many sizes, of up to so many micro-batches a step
# What `schedule=best` tries. GPipe is never faster than 1F1B and needs more memory, so it is only a last resort.
CONTENDERS: tuple[Schedule, ...] = ("1f1b", "interleaved", "zero-bubble")

Ranks = Annotated[int, Field(ge=2, le=64)]


class PipelineArm(TrainingArm):
    engine: Literal["torch", "deepspeed", "single", "ddp", "fsdp2", "zero2", "sharded"] = "torch"
    schedule: Schedule | Literal["best"] | None = None
    """Default: 1f1b."""
    partition: Literal["even", "balanced"] | list[Annotated[int | float, Field(ge=0)]] | None = None
    """Whole or half layers in each stage. Default: even. `balanced` also searches the number of micro-batches."""
    kernels: bool | None = None
    """The native family's optimizations for this device."""
    graph: bool | None = None
    """Whether those include CUDA graphs. Default: yes, on a GPU."""
    checkpoint: bool | None = None
    compile: bool | None = Field(None, exclude_if=lambda compile: compile is None)
    """Compiled blocks. Default: where a tuned arm finds them quicker, and for a data-parallel peer on a GPU."""

    @property
    def data_parallel(self) -> bool:
        return self.engine in ("ddp", "fsdp2", "zero2", "sharded")

    @property
    def staged(self) -> bool:
        return self.engine in ("torch", "deepspeed")

    @property
    def takes_any_model(self) -> bool:
        """Or an adapter. The other arms train every weight of the compact model."""
        return self.data_parallel or (self.engine == "single" and bool(self.kernels))

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        hooked = self.engine in ("ddp", "fsdp2", "zero2")
        for broken, message in (
            (not self.staged and (self.schedule or self.partition), f"{self.engine} has no schedule or partition"),
            (self.engine == "deepspeed" and self.schedule not in (None, "1f1b"), "deepspeed runs only 1f1b"),
            (hooked and self.kernels, f"the kernels bypass the gradient hooks that {self.engine} needs; see tuned-ddp"),
            (self.engine == "sharded" and not self.kernels, "the sharded engine is the tuned step, with kernels=true"),
            (self.compile and not self.data_parallel, "compile=true is for the data-parallel arms"),
            (self.graph and not self.kernels, "graph needs kernels=true"),
            (self.schedule == "best" and isinstance(self.partition, list), "a list of layers needs a named schedule"),
        ):
            if broken:
                raise ValueError(message)
        return self


class ProjectionSettings(Section):
    devices: Annotated[list[Ranks], Field(max_length=8)]
    link_gb_per_s: Positive | None
    link_latency_us: Annotated[float, Field(ge=0)] | None


class PipelineSettings(Section):
    ranks: Ranks
    micro_batches: Annotated[int, Field(ge=1, le=MAX_MICRO_BATCHES)] | None
    precision: Literal["auto", "fp32", "bf16"]
    cores_per_rank: Size | None
    share_device: bool
    link_timeout_s: Positive
    stall_timeout_s: Positive
    memory_sweep: Annotated[list[Annotated[int, Field(ge=1, le=MAX_MICRO_BATCHES)]], Field(max_length=16)]
    projection: ProjectionSettings


class PipelineConfig(TrainingConfig[PipelineArm]):
    pipeline: PipelineSettings

    @model_validator(mode="after")
    def _splits(self) -> Self:
        batch_size, count = self.workload.batch_size, self.pipeline.micro_batches
        if count and batch_size % count:
            fix = f"such as workload.batch_size={-(-batch_size // count) * count}"
            raise ValueError(f"{count} micro-batches need a batch size that is a multiple of {count}, {fix}")
        for name, arm in self.arm.items():
            if self.adapter and name in self.arms and not arm.takes_any_model:
                raise ValueError(f"{name} trains every weight; an adapter goes with experiment=native or data-parallel")
            if arm.staged and isinstance(arm.micro_batch, int) and batch_size % arm.micro_batch:
                raise ValueError(f"arm.{name}.micro_batch must divide workload.batch_size {batch_size}")
            if isinstance(arm.partition, list):
                try:
                    ranks = Plan(arm.schedule or "1f1b", tuple(arm.partition)).ranks  # type: ignore[arg-type]
                except ValueError as error:
                    raise ValueError(f"arm.{name}.partition: {error}") from None
                if ranks != self.pipeline.ranks:
                    raise ValueError(f"arm.{name}.partition is for {ranks} ranks, not {self.pipeline.ranks}")
        return self

    @property
    def shared_micro_batch(self) -> int:
        """Sequences in a micro-batch, for every arm that states no size of its own."""
        batch_size = self.workload.batch_size
        counts = [count for count in range(2, MAX_MICRO_BATCHES + 1) if batch_size % count == 0]
        default = max((count for count in counts if count <= MICRO_BATCHES), default=min(counts, default=1))
        return batch_size // (self.pipeline.micro_batches or default)

    def micro_batch_of(self, arm: PipelineArm) -> int:
        return arm.micro_batch if isinstance(arm.micro_batch, int) else self.shared_micro_batch

    @property
    def micro_batch_sizes(self) -> list[int]:
        """What a search tries, unless the number of micro-batches is stated."""
        batch_size, shared = self.workload.batch_size, self.shared_micro_batch
        if self.pipeline.micro_batches:
            return [shared]
        counts = [count for count in range(self.pipeline.ranks, MOST_SEARCHED + 1) if batch_size % count == 0]
        spread = {counts[at * (len(counts) - 1) // (MOST_SIZES - 1)] for at in range(MOST_SIZES) if counts}
        return sorted({shared, *(batch_size // count for count in spread)})

    def layouts(self, arm: PipelineArm, layers: int, timed: bool = True) -> list[tuple[Plan, int]]:
        """The plans that a staged arm may run, each with a micro-batch. Raises Unsupported where there is none."""
        searches = timed and arm.partition == "balanced" and arm.micro_batch is None
        found, usual = [], self.micro_batch_of(arm)
        for size in self.micro_batch_sizes if searches else [usual]:
            with contextlib.suppress(Unsupported):
                found += [(plan, size) for plan in self.plans(arm, layers, size)]
        return found or [(plan, usual) for plan in self.plans(arm, layers, usual)]

    def plans(self, arm: PipelineArm, layers: int, micro_batch: int) -> list[Plan]:
        """What a staged arm may run, before any balancing. Raises Unsupported where that is nothing."""
        ranks, count = self.pipeline.ranks, self.workload.batch_size // micro_batch
        if arm.schedule == "best":
            try:
                return possible_plans(CONTENDERS, ranks, layers, count)
            except Unsupported:
                return possible_plans(("gpipe",), ranks, layers, count)
        schedule = arm.schedule or "1f1b"
        if isinstance(arm.partition, list):
            require_micro_batches(schedule, ranks, count)
            return [Plan(schedule, tuple(arm.partition))]
        return possible_plans((schedule,), ranks, layers, count)
