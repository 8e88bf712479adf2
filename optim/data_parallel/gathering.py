"""Lets the compact model's forward pass begin while the new weights of its later blocks are still on their way."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ..model import Llama
from .buckets import Bucket
from .exchange import Wait, complete


class Gathering:
    """`expect` the transfers, and `begin` each forward pass. Each block then waits for the weights that it reads.

    As in `Reduction`, a CUDA graph holds an event for each bucket, and no transfer.
    """

    def __init__(self, module: Llama, buckets: Sequence[Bucket]) -> None:
        """`buckets` are in the order in which they arrive."""
        places = {parameter: count for count, bucket in enumerate(buckets, 1) for parameter in bucket.slots}

        def needed(parameters: Iterable[Tensor]) -> int:
            return max((places.get(parameter, 0) for parameter in parameters), default=0)

        needs = {block: needed(block.parameters()) for block in module.blocks}
        needs[module.blocks[-1]] = len(buckets)  # nothing waits after it
        module.before_block = lambda block, _: self._await(needs[block])
        self._first, self._arrived = needed(module.embedding.parameters()), 0
        self._stream = torch.cuda.Stream() if buckets[0].master.is_cuda else None
        self._events = [torch.cuda.Event(external=True) for _ in buckets] if self._stream else []
        for event in self._events:
            event.record()  # or a graph would capture no wait for it
        self._waits: Sequence[Wait] = [event.wait for event in self._events]

    def expect(self, transfers: Sequence[Wait], last: Callable[[], None]) -> None:
        """One transfer for each bucket, or none where the weights are current.

        `last` is work that has to queue behind them, and that nothing before the last block needs.
        """
        if self._stream is None:
            self._waits = transfers
            return last()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for arrive, event in zip(transfers, self._events, strict=False):
                arrive()
                event.record()
            last()
            self._events[-1].record()

    def begin(self) -> None:
        self._arrived = 0
        self._await(self._first)

    def _await(self, count: int) -> None:
        complete(self._waits[self._arrived : count])
        self._arrived = max(self._arrived, count)
