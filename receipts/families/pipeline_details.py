"""The type of a pipeline arm's `details`."""

from typing import Annotated, Final, Literal

from pydantic import Field

from ..records import Count, Positive, Seconds
from ..schema import Arm, Verdict
from .base import Part, TrainingDetails

MAX_EVENTS = 20_000
DATA_PARALLEL: Final = "data-parallel"  # in the place of a projected row's schedule
Event = tuple[Count, str, Count | None, Count | None, Seconds, Seconds]  # rank, kind, stage, micro-batch, start, end
Layers = Count | Positive  # a stage may end half way through one
Factor = Literal["schedule", "plan", "kernels", "total"]


def compiled(arm: Arm) -> bool:
    return "compile=true" in arm.features


class Link(Part):
    bytes_per_s: Positive
    latency_s: Seconds


class Stage(Part):
    rank: Count
    device: str
    layers: list[list[Layers]]
    parameters: Count
    peak_memory_bytes: Count | None
    peak_activation_bytes: Count | None
    busy_seconds: float | None = None
    idle_seconds: float | None = None


class Timeline(Part):
    seconds: Positive
    events: Annotated[list[Event], Field(max_length=MAX_EVENTS)]


class Bubble(Part):
    measured: float
    ideal: float | None = None


class Held(Part):
    micro_batches: Count
    peak_activation_bytes: list[Count] = []
    """Of each rank."""


class Trial(Part):
    schedule: str
    partition: list[Layers]
    micro_batch: Count | None = None
    predicted_seconds: Seconds
    step_seconds: list[Seconds]


class Gain(Part):
    factor: Factor
    arm: str
    over: str
    ratio: float
    interval: list[float]
    verdict: Verdict


class Step(Part):
    devices: Count
    schedule: str
    partition: list[Layers] = []
    micro_batch: Count | None = None
    balanced: bool = False
    compile: bool = False
    memory_bytes: list[Count] = []
    """Of each device."""
    step_seconds: Positive | None = None
    tokens_per_s: Positive
    speedup: Positive | None = None
    measured_arm: str | None = None
    measured_tokens_per_s: Positive | None = None
    error: float | None = None

    @property
    def name(self) -> str:
        size = f", micro-batch {self.micro_batch}" * bool(self.micro_batch)
        return (
            f"{self.schedule} on {self.devices} devices{size}"
            + ", balanced" * self.balanced
            + ", compiled" * self.compile
        )


class Inputs(Part):
    micro_batch: Count
    tokens_per_step: Count
    link: str = "stated"
    link_bytes_per_s: Positive | None = None


class Largest(Part):
    """The parameters of the deepest model that fits each way."""

    devices: Count
    device_bytes: Count
    micro_batch: Count
    single: Count
    data_parallel: Count
    pipeline: Count


class Scaling(Part):
    formula: str
    inputs: Inputs | None = None
    rows: list[Step]
    largest: Largest | None = None


class PipelineDetails(TrainingDetails):
    engine: str | None = None
    backend: str | None = None
    ranks: Count | None = None
    machines: Count | None = None
    shared_device: bool = False
    link: Link | None = None
    schedule: str | None = None
    partition: list[Layers] | None = None
    micro_batches: Count | None = None
    search: list[Trial] = []
    stages: list[Stage] = []
    timeline: Timeline | None = None
    bubble: Bubble | None = None
    memory_sweep: list[Held] = []
    gains: list[Gain] = []
    projection: Scaling | None = None
    no_projection: str | None = None
