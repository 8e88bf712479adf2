"""Which layers go where, and what each schedule needs. Imports no torch, so a plan can be refused before launch."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from ..errors import Unsupported

Schedule = Literal["sequential", "gpipe", "1f1b", "interleaved", "zero-bubble"]
SCHEDULES: tuple[Schedule, ...] = get_args(Schedule)


def stages_per_rank(schedule: Schedule) -> int:
    return 2 if schedule in ("interleaved", "zero-bubble") else 1


def splits_backward(schedule: Schedule) -> bool:
    """Whether it takes the inputs' gradients apart from the weights'. Compiled blocks make both in one piece."""
    return schedule == "zero-bubble"


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    partition: tuple[float, ...]
    """Layers in each stage. The first also has the embedding and the last the output layer, so they may have 0.

    A stage may end half way through a layer, between its attention and its MLP.
    """

    def __post_init__(self) -> None:
        if any(2 * layers % 1 for layers in self.partition) or sum(self.partition) % 1:
            raise ValueError(f"expected whole or half layers that add up to whole ones, found {list(self.partition)}")
        object.__setattr__(self, "partition", tuple(map(_plainly, self.partition)))
        if self.schedule not in SCHEDULES:
            raise ValueError(f"expected one of the schedules {', '.join(SCHEDULES)}, found {self.schedule!r}")
        if self.ranks < 2 or self.stages % stages_per_rank(self.schedule):
            each = stages_per_rank(self.schedule)
            raise ValueError(f"{self.schedule} needs {each} stages on each of 2 or more ranks, found {self.stages}")
        if min(self.partition) < 0 or 0 in self.partition[1:-1]:
            raise ValueError(f"every stage but the first and the last needs a layer, found {list(self.partition)}")

    @classmethod
    def even(cls, schedule: Schedule, ranks: int, layers: int) -> "Plan":
        """Equal numbers of layers. Spare ones go to the early stages, as the last has the output layer."""
        stages = ranks * stages_per_rank(schedule)
        if layers < stages:
            raise Unsupported(f"{schedule} on {ranks} ranks needs at least {stages} layers, and the model has {layers}")
        return cls(schedule, tuple(layers // stages + (stage < layers % stages) for stage in range(stages)))

    @property
    def stages(self) -> int:
        return len(self.partition)

    @property
    def ranks(self) -> int:
        return self.stages // stages_per_rank(self.schedule)

    def owner(self, stage: int) -> int:
        """Interleaved stages go round the ranks twice. Zero-bubble's go out and come back, in a V."""
        return min(stage, self.stages - 1 - stage) if self.schedule == "zero-bubble" else stage % self.ranks

    def stages_of(self, rank: int) -> list[int]:
        return [stage for stage in range(self.stages) if self.owner(stage) == rank]

    def span(self, stage: int) -> tuple[float, float]:
        return _plainly(sum(self.partition[:stage])), _plainly(sum(self.partition[: stage + 1]))

    def layers(self, stage: int) -> range:
        """Those of which the stage holds at least half."""
        start, stop = self.span(stage)
        return range(math.floor(start), math.ceil(stop))

    def cuts(self, stage: int) -> tuple[bool, bool]:
        """Whether the stage starts, and whether it ends, inside a layer."""
        start, stop = self.span(stage)
        return bool(start % 1), bool(stop % 1)


def _plainly(layers: float) -> float:
    """So that whole layers are written as 4, and not as 4.0."""
    return layers if layers % 1 else int(layers)


def require_micro_batches(schedule: Schedule, ranks: int, count: int) -> None:
    needs = f"{schedule} on {ranks} ranks needs"
    if schedule not in ("sequential", "gpipe") and count < ranks:
        raise Unsupported(f"{needs} at least {ranks} micro-batches a step, and there are {count}")
    if schedule == "interleaved" and count % (count // ranks):
        raise Unsupported(f"{needs} micro-batches in equal rounds, which {count} are not; use a multiple of {ranks}")


def possible_plans(schedules: tuple[Schedule, ...], ranks: int, layers: int, micro_batches: int) -> list[Plan]:
    """The even plan of each schedule that can run. If none can, raises the first one's reason."""
    plans, reasons = [], []
    for schedule in schedules:
        try:
            require_micro_batches(schedule, ranks, micro_batches)
            plans.append(Plan.even(schedule, ranks, layers))
        except Unsupported as reason:
            reasons.append(reason)
    if not plans:
        raise reasons[0]
    return plans
