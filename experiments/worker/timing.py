"""Warm-up and timed passes. The clock and the device are arguments, so a test can supply its own."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ...receipts.schema import Sample


@dataclass
class Timer:
    synchronize: Callable[[], None]
    clock: Callable[[], float] = time.perf_counter
    slowest: Callable[[float], float] = float
    """Given this rank's seconds, the most of any rank, so that all decide alike."""
    joules: Callable[[], float | None] = lambda: None
    """The device's energy counter."""
    setup_seconds: float = 0.0
    energy_joules: float | None = field(default=None, init=False)
    _step_seconds: float = field(default=math.inf, init=False)

    @contextmanager
    def setup(self) -> Iterator[None]:
        start = self.clock()
        yield
        self.synchronize()
        self.setup_seconds += self.clock() - start

    def warm_up(self, step: Callable[[], int], steps: int) -> None:
        for _ in range(steps):
            self._step_seconds = self._run(step, 1).seconds
            self.setup_seconds += self._step_seconds

    def passes(self, step: Callable[[], int], count: int, min_seconds: float) -> Iterator[Sample]:
        """`step` trains on a fresh batch and returns its real tokens. Every pass has the same number of steps."""
        steps = max(math.ceil(min_seconds / self._step_seconds), 1)
        while True:
            before = self.joules()
            first = self._run(step, steps)
            if first.seconds >= 0.8 * min_seconds:
                break
            # Steps got faster after warm-up, which leaves this pass too short to time well.
            steps = math.ceil(steps * min_seconds / first.seconds)
        yield first
        for _ in range(count - 1):
            yield self._run(step, steps)
        after = self.joules()
        self.energy_joules = after - before if before is not None and after is not None and after > before else None

    def _run(self, step: Callable[[], int], steps: int) -> Sample:
        self.synchronize()
        self.slowest(0.0)  # ranks start together
        start = self.clock()
        tokens = sum(step() for _ in range(steps))
        self.synchronize()
        return Sample(tokens=tokens, seconds=max(self.slowest(self.clock() - start), 1e-9))
