"""How much memory a rank holds for backward passes that have yet to run."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..stage import DeferredProducts, Stage


class _Saved:
    """Lives exactly as long as autograd keeps the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def peak_activation_bytes(stages: Sequence[Stage], work: Callable[[], object]) -> int:
    """Runs `work`. Counts each storage once, and leaves out weights and the engine's buffers for later transfers."""
    weights = {x.untyped_storage().data_ptr() for stage in stages for x in (*stage.parameters(), *stage.buffers())}
    queues = [stage.products.waiting for stage in stages if isinstance(stage.products, DeferredProducts)]
    holders: dict[int, int] = {}
    held = peak = 0

    def count(address: int, size: int, change: int) -> None:
        nonlocal held
        before = holders.pop(address, 0)
        if before + change:
            holders[address] = before + change
        held += size * (bool(before + change) - bool(before))

    def pack(tensor: Tensor) -> _Saved:
        nonlocal peak
        saved, storage = _Saved(tensor.detach()), tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            count(storage.data_ptr(), storage.nbytes(), 1)
            weakref.finalize(saved, count, storage.data_ptr(), storage.nbytes(), -1)
            operands = (x.data.untyped_storage() for queue in queues for _, *pair in queue for x in pair)
            deferred = {x.data_ptr(): x.nbytes() for x in operands if x.data_ptr() not in holders}
            peak = max(peak, held + sum(deferred.values()))
        return saved

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.tensor):
        work()
    return peak
