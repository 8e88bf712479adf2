"""The inputs of recomputed blocks wait on the host for the backward pass.

The device's memory then no longer grows with the depth, so a batch needs fewer passes, and each pass sends every
gradient over the link.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..aside import Aside
from .pinning import pinned


class _Lot:
    """The host's memory for one input of one layer. It serves every pass, so a CUDA graph may hold its address."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.memory = pinned(size, device, self)


class _Parked:
    """All of a tensor's storage travels, since with `residual=mixed` the stream shows only half of its bytes."""

    def __init__(self, x: Tensor, lot: _Lot, aside: Aside) -> None:
        self._aside, self._view = aside, (x.storage_offset(), x.shape, x.stride())
        self._blank = x.new_empty(0)
        self._near: Tensor | None = None
        whole = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
        self._home: Tensor | None = lot.memory[: len(whole)]
        aside(partial(self._home.copy_, whole, non_blocking=True))
        self._leaving = weakref.ref(whole)  # `aside` holds on to the last few, which then need not come back

    def fetch(self) -> None:
        if (home := self._home) is not None:
            self._near, self._home = self._leaving(), None
            if self._near is None:
                self._near = torch.empty_like(home, device=self._blank.device)
                self._aside(partial(self._near.copy_, home, non_blocking=True))

    def take(self) -> Tensor:
        """Once it has arrived. A backward pass does so only once, and then holds the last reference."""
        near, self._near = self._near, None
        assert near is not None
        return self._blank.new_empty(0).set_(near.untyped_storage(), *self._view)


class Parking:
    def __init__(self, device: torch.device) -> None:
        self._aside = Aside(device.type == "cuda")
        self._latest: list[_Parked] = []
        self._lots: dict[tuple[int, int], _Lot] = {}

    @contextmanager
    def block(self, layer: int) -> Iterator[None]:
        """Around a recomputed block. Its inputs come back while the backward pass is in the block after it."""
        own: list[_Parked] = []
        earlier, self._latest, arrived = self._latest if layer else [], own, False

        def pack(x: Tensor) -> Tensor | _Parked:
            if not (x.requires_grad and x.numel()):  # such as RoPE's tables, which stay in any case
                return x
            place, size = (layer, len(own)), x.untyped_storage().nbytes()
            if place not in self._lots or len(self._lots[place].memory) < size:
                self._lots[place] = _Lot(size, x.device)
            own.append(_Parked(x.detach(), self._lots[place], self._aside))
            return own[-1]

        def unpack(x: Tensor | _Parked) -> Tensor:
            nonlocal arrived
            if not arrived:
                for parked in own:
                    parked.fetch()
                self._aside.join()
                for parked in earlier:
                    parked.fetch()
                arrived = True
            return x if isinstance(x, Tensor) else x.take()

        with saved_tensors_hooks(pack, unpack):
            yield
