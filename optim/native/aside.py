"""Work on a second CUDA stream, beside what the current one goes on with."""

from collections import deque
from collections.abc import Callable

import torch

IN_FLIGHT = 4  # works, each of which keeps its operands alive


class Aside:
    """Call it with a work, and `join` before reading what that wrote. Unless `apart`, a work simply runs."""

    def __init__(self, apart: bool) -> None:
        self._stream = torch.cuda.Stream() if apart else None
        self._in_flight: deque[tuple[torch.cuda.Event, object]] = deque()

    def __call__(self, work: Callable[[], object]) -> None:
        if self._stream is None:
            work()
            return
        self.join(IN_FLIGHT - 1)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        # `work` holds its operands, which the allocator would hand to the main stream as soon as they were dropped.
        self._in_flight.append((self._stream.record_event(), work))

    def join(self, keep: int = 0) -> None:
        while len(self._in_flight) > keep:
            torch.cuda.current_stream().wait_event(self._in_flight.popleft()[0])
