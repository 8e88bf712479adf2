"""Times a rank's tasks without making it wait: by CUDA events on a GPU, and by the clock on a CPU."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .timeline import Kind, Span


class Tracer:
    """Does nothing outside `record`."""

    def __init__(self, device: torch.device, rank: int = 0) -> None:
        self._cuda, self._rank = device.type == "cuda", rank
        self._marks: list[tuple[Kind, int | None, int | None, Any, Any]] | None = None

    @contextmanager
    def span(self, kind: Kind, stage: int | None = None, micro_batch: int | None = None) -> Iterator[None]:
        if self._marks is None:
            yield
            return
        start = self._now()
        yield
        self._marks.append((kind, stage, micro_batch, start, self._now()))

    def record(self, work: Callable[[], object]) -> list[Span]:
        """The spans of `work`, in seconds from its start. The device should be idle."""
        self._marks = []
        marks = self._marks
        origin = self._now()
        try:
            work()
        finally:
            self._marks = None
        if self._cuda:
            torch.cuda.synchronize()

        def seconds(mark: Any) -> float:
            return origin.elapsed_time(mark) / 1000 if self._cuda else mark - origin

        return [
            Span(self._rank, kind, stage, at, seconds(start), seconds(end)) for kind, stage, at, start, end in marks
        ]

    def _now(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
