"""What each rank did during one step, and what follows from it. Imports no torch."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

Kind = Literal["forward", "backward", "weights", "optimizer", "transfer"]
Task = tuple[Kind, int, int]
"""A kind of work, its stage and its micro-batch."""


class Span(NamedTuple):
    """Seconds from the start of the step. `weights` is the part of a backward pass that was put off."""

    rank: int
    kind: Kind
    stage: int | None
    micro_batch: int | None
    start: float
    end: float


def source(task: Task, stages: int) -> Task | None:
    """The task of a neighbouring stage whose result this one takes."""
    kind, stage, micro_batch = task
    neighbour = {"forward": stage - 1, "backward": stage + 1}.get(kind, -1)
    return (kind, neighbour, micro_batch) if 0 <= neighbour < stages else None


def with_transfers(spans: Iterable[Span], stages: int) -> list[Span]:
    """All ranks' work in order, plus each stretch in which a rank stood idle with its input already computed.

    That is the part of a transfer that costs time. The part that the engine hides behind other work does not appear.
    """
    spans = sorted(spans, key=lambda span: (span.rank, span.start))
    tasks = {(span.kind, span.stage, span.micro_batch): span for span in spans}
    free: dict[int, float] = {}
    timeline = []
    for span in spans:
        if span.stage is not None and span.micro_batch is not None:
            needed = source((span.kind, span.stage, span.micro_batch), stages)
            if needed and (sender := tasks[needed]).rank != span.rank:
                since = max(sender.end, free.get(span.rank, 0.0))
                if since < span.start:
                    timeline.append(span._replace(kind="transfer", start=since, end=span.start))
        timeline.append(span)
        free[span.rank] = span.end
    return timeline


def busy_seconds(spans: Iterable[Span], rank: int) -> float:
    """Waiting for a transfer counts as idle."""
    return sum(span.end - span.start for span in spans if span.rank == rank and span.kind != "transfer")
