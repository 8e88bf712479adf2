"""Exact AdamW with its state in the host's memory. The device and the host's cores share the arithmetic."""

import math
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...trainer import AdamWSettings
from ..memory import OFFLOAD_PIECE, OFFLOAD_STREAMS
from ..optimizer import Moments, Optimizer
from . import cores
from .matrices import Offloaded, pieces
from .pinning import pinned_zeros

QUEUED = 2 * OFFLOAD_STREAMS  # pieces; enough to keep the link busy while its thread waits for a core


class Piece(NamedTuple):
    parameter: Tensor
    number: int
    """Of this update, among the parameter's."""
    parts: Sequence[Tensor]
    """Of its weights, gradient and two moments, and of any copy on the device."""


def _drain(queue: deque[Piece], work: Callable[[Piece], None]) -> None:
    """Several threads may drain one queue."""
    while True:
        try:
            piece = queue.popleft()
        except IndexError:
            return
        work(piece)


class OffloadedAdamW(Optimizer):
    """Keeps the moments on the host, and updates a piece at a time.

    A piece can go up to the device and down again, on one of several streams so that copies run both ways at once.
    Or one of the host's cores updates it, where the host has its gradient, and sends up only the new copy. Each takes
    the next piece when it is free, and thus the share that its speed earns it, on any machine.
    """

    capturable = False

    def __init__(self, module: nn.Module, settings: AdamWSettings) -> None:
        super().__init__(module, settings)
        self._matrices: dict[Tensor, Offloaded] = {m.weight: m for m in module.modules() if isinstance(m, Offloaded)}
        self._resident = [p for p in self.parameters if p not in self._matrices]
        for parameter in self._resident:
            parameter.data = parameter.data.contiguous()
        self._device = self._resident[0].device  # every model has norms
        self._torch = torch.get_device_module(self._device)
        self._streams = [self._torch.Stream() for _ in range(1 + OFFLOAD_STREAMS)]  # the first is for the cores' copies
        # A thread that spins while it waits would take a core from the update.
        self._event = partial(torch.cuda.Event, blocking=True) if self._device.type == "cuda" else self._torch.Event
        self._pool = ThreadPoolExecutor(os.cpu_count(), initializer=partial(self._torch.set_device, self._device))
        self.no_kernel = cores.missing() if self._matrices else None
        """Why the cores, which would have used cores.c, use torch's slower operations instead."""
        self.last_norm, self._shrink = self.last_norm.to(self._device), torch.ones((), device=self._device)
        homes = pinned_zeros(self.parameters * 2, self._device, self)
        self._moments: dict[Tensor, tuple[Tensor, Tensor]] = {
            p: (m, v) for p, m, v in zip(self.parameters, homes, homes[len(self.parameters) :], strict=False)
        }
        self._widened = torch.empty(OFFLOAD_PIECE)  # for a gradient; fresh pages would cost more than the copy
        self._decay = {p: group["weight_decay"] for group in self.groups for p in group["params"]}
        self._steps: dict[Tensor, int] = dict.fromkeys(self.parameters, 0)

    def gradient_holders(self) -> Sequence[Tensor]:
        return [*self.parameters, *(matrix.copy for matrix in self._matrices.values())]

    def load_gradients(self, named: Callable[..., Mapping[str, Tensor]], gradients: Mapping[str, Tensor]) -> None:
        super().load_gradients(named, gradients)
        for weight, matrix in self._matrices.items():
            parts = pieces(matrix.gradient) if weight.grad is not None else []
            norms = (torch.linalg.vector_norm(part, dtype=torch.float64) for (part,) in parts)  # which copies each
            matrix.gradient_norm.fill_(math.hypot(*map(float, norms)))

    def _place_for_gradient(self, parameter: Tensor) -> Tensor:
        """A matrix has one already, which `named` makes safe to write: new ones would take 4 more bytes a weight."""
        matrix = self._matrices.get(parameter)
        return super()._place_for_gradient(parameter) if matrix is None else matrix.gradient

    def set_lr(self, lr: float) -> None:
        self._lr = lr

    def grad_norm(self) -> Tensor:
        norms = [nn.utils.get_total_norm([p.grad for p in self._resident if p.grad is not None]).to(self._device)]
        for weight, matrix in self._matrices.items():
            if weight.grad is not None:
                matrix.settle()
                norms.append(matrix.gradient_norm)
            elif matrix.copy.grad is not None:  # the two ends gather theirs over all passes, and it never has to leave
                norms.append(torch.linalg.vector_norm(matrix.copy.grad))
        return torch.linalg.vector_norm(torch.stack(norms))

    def step(self, norm: Tensor | None = None) -> None:
        own, limit = self.grad_norm(), self.settings.clip_norm
        if limit < math.inf:
            self._shrink.copy_(((self.last_norm.copy_(own if norm is None else norm) + 1e-6) / limit).clamp(min=1))
        queues, current = self._pieces(), self._torch.current_stream()  # first, as cutting may copy a gradient
        for stream in self._streams:
            stream.wait_stream(current)
        try:
            self._share_out(*queues)
        finally:  # after an interrupt too, or gradients could be freed while they are read
            for stream in self._streams:
                current.wait_stream(stream)

    def _pieces(self) -> tuple[deque[Piece], deque[Piece]]:
        """Those whose gradient is on the device, and those whose gradient is on the host."""
        near, home = deque[Piece](), deque[Piece]()
        for parameter in self.parameters:
            if (matrix := self._matrices.get(parameter)) is None:
                near += self._cut(parameter, parameter.grad)
            elif parameter.grad is None:
                near += self._cut(parameter, matrix.copy.grad, matrix.copy)
            else:
                home += self._cut(parameter, parameter.grad, matrix.copy)
        return near, home

    def _cut(self, parameter: Tensor, gradient: Tensor | None, *copies: Tensor) -> list[Piece]:
        if gradient is None:
            return []
        cut = pieces(parameter, gradient.contiguous(), *self._moments[parameter], *copies)
        return [Piece(parameter, self._steps[parameter] + 1, parts) for parts in cut]

    def _share_out(self, for_the_device: deque[Piece], for_either: deque[Piece]) -> None:
        """This thread feeds the link, a few pieces ahead of it. The cores help themselves."""
        # Reading it also waits until the gradients are home.
        host = partial(self._on_the_host, shrink=float(self._shrink) if for_either else 1.0)
        threads = 1 if self.no_kernel else torch.get_num_threads()  # torch spreads each of its operations over them all
        turns, queued, working = cycle(self._streams[1:]), deque[Any](), []

        def link(piece: Piece) -> None:
            with self._torch.stream(next(turns)):
                self._on_the_device(piece)
                queued.append(self._event())
                queued[-1].record()
            if for_either and len(queued) == QUEUED:
                queued.popleft().synchronize()

        try:
            with suppress(RuntimeError):  # once the main thread has ended, the pool takes no work and the link all
                for _ in range(min(threads, len(for_either))):
                    working.append(self._pool.submit(_drain, for_either, host))
            _drain(for_the_device, link)
            _drain(for_either, link)
        finally:
            for_either.clear()
            wait(working)
        for thread in working:
            thread.result()

    def _on_the_device(self, piece: Piece) -> None:
        weight, gradient, mean, square = (x.to(self._device, non_blocking=True) for x in piece.parts[:4])
        self._adamw(piece, (weight, gradient.float(), mean, square), self._shrink)
        for home, new in zip((piece.parts[0], *piece.parts[2:]), (weight, mean, square, weight), strict=False):
            home.copy_(new, non_blocking=True)

    def _on_the_host(self, piece: Piece, shrink: float) -> None:
        weight, gradient, mean, square, copy = piece.parts
        with self._torch.stream(self._streams[0]):
            rounded = None
            if copy.dtype == torch.bfloat16:
                # The cores have just read a bf16 gradient's place, so it costs the least to write. An fp32 one may
                # be the caller's. torch's pinned allocator hands a block out again only when the device has read it.
                spent = gradient.dtype == copy.dtype
                rounded = gradient if spent else torch.empty(len(copy), dtype=copy.dtype, pin_memory=copy.is_cuda)
            if self.no_kernel:
                widened = self._widened[: len(gradient)].copy_(gradient)
                self._adamw(piece, (weight, widened, mean, square), torch.tensor(shrink))
                if rounded is not None:
                    rounded.copy_(weight)
            else:
                cores.adamw(piece.parts[:4], rounded, piece.number, self._lr, shrink, self.settings)
                self._steps[piece.parameter] = piece.number
            copy.copy_(weight if rounded is None else rounded, non_blocking=True)

    def _adamw(self, piece: Piece, parts: Sequence[Tensor], shrink: Tensor) -> None:
        """Also divides the gradient by `shrink`, in place."""
        (beta1, beta2), (weight, gradient, mean, square) = self.settings.betas, parts
        number = torch.full((), float(piece.number), device=weight.device)
        torch._fused_adamw_(
            [weight], [gradient], [mean], [square], [], [number], grad_scale=shrink, amsgrad=False, maximize=False,
            beta1=beta1, beta2=beta2, eps=self.settings.eps, lr=self._lr, weight_decay=self._decay[piece.parameter],
        )  # fmt: skip
        self._steps[piece.parameter] = piece.number

    def moments(self) -> Moments:
        self._torch.synchronize(self._device)
        return self._moments

    def counts(self) -> dict[Tensor, int]:
        return dict(self._steps)

    def recount(self, counts: Mapping[Tensor, int]) -> None:
        self._steps |= counts

    def restart(self, steps: int = 0) -> None:
        self._torch.synchronize(self._device)
        for pair in self._moments.values():
            torch._foreach_zero_(pair)
        self._steps = dict.fromkeys(self.parameters, steps)
        for weight, matrix in self._matrices.items():
            matrix.copy.detach().copy_(weight.detach())
