"""The parts of an arm's `details` that a report draws. The schema leaves them open, so they are checked here."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, RootModel, ValidationError

from ..records import Count, Positive, Seconds
from ..schema import Arm

MAX_EVENTS = 20_000
Share = Annotated[float, Field(ge=0, le=1)]
Event = tuple[Count, str, Count | None, Count | None, Seconds, Seconds]  # rank, kind, stage, micro-batch, start, end


class Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Timeline(Part):
    seconds: Positive
    events: Annotated[list[Event], Field(max_length=MAX_EVENTS)]


class Bubble(Part):
    measured: float
    ideal: float | None = None


class Split(Part):
    opencl: Share
    cpu: Annotated[float, Field(ge=-1e-9, le=1)]


class Step(Part):
    devices: Count
    schedule: str
    balanced: bool = False
    tokens_per_s: Positive
    speedup: Positive
    measured_tokens_per_s: Positive | None = None

    @property
    def name(self) -> str:
        return f"{self.schedule} on {self.devices} devices" + ", balanced" * self.balanced


class Scaling(Part):
    formula: str
    rows: list[Step]


class Held(Part):
    micro_batches: Count
    peak_activation_bytes: list[Count] = []
    """Of each rank."""


MemorySweep = RootModel[list[Held]]
PartType = TypeVar("PartType", bound=BaseModel)


def read(kind: type[PartType], arm: Arm, key: str) -> PartType | None:
    """None where the arm has no such part, or has something else under its key."""
    try:
        return kind.model_validate(arm.details[key]) if key in arm.details else None
    except ValidationError:
        return None
