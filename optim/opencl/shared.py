"""One training step computed by the CPU and an OpenCL device at the same time."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch
from ..native.options import Kernel
from ..spec import ModelSpec
from ..trainer import AdamWSettings
from .devices import Device, choose_device
from .host import HostModel, Mirror
from .peers import cpu_options
from .plan import Plan, Split, check_tokens
from .tiles import Tuning
from .trainer import OpenCLTrainer


@dataclass(frozen=True)
class Share:
    """The device's fraction of the layers, which are shared by whole sequences, and of the output layer, by tokens."""

    layers: float
    output: float

    def __post_init__(self) -> None:
        if not (0 <= self.layers <= 1 and 0 <= self.output <= 1):
            raise ValueError(f"expected shares from 0 to 1, found {self.layers} and {self.output}")

    def split(self, sequences: int, length: int) -> Split:
        """The nearest possible: the output layer's share stays within one sequence of the layers'."""
        whole, rows = round(self.layers * sequences), round(self.output * sequences * length)
        return Split(whole, min(max(rows, (whole - 1) * length), (whole + 1) * length))


class SharedTrainer(OpenCLTrainer):
    """The device holds the weights and the optimizer, and torch computes part of each gradient on the CPU.

    Each side takes whole sequences through the layers. One of them then passes some tokens to the other for the output
    layer, which balances the two finely and shares a batch of one sequence. `share` may be changed between steps.
    `cpu_micro_batch` gives the CPU another `micro_batch` than the device's, and `cpu_kernels` are those of its step.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Tensor],
        share: Share,
        settings: AdamWSettings | None = None,
        device: Device | None = None,
        *,
        tuning: Tuning | None = None,
        micro_batch: int | None = None,
        cpu_micro_batch: int | None = None,
        cpu_kernels: Sequence[Kernel] = ("cpu",),
    ) -> None:
        if cpu_micro_batch is not None and cpu_micro_batch < 1:
            raise ValueError(f"expected a CPU micro-batch of at least 1 sequence, found {cpu_micro_batch}")
        device = device or choose_device()
        mapped = device.shares_memory
        super().__init__(spec, weights, settings, device, tuning=tuning, micro_batch=micro_batch, mapped=mapped)
        self.cpu_micro_batch, self.cpu_kernels = cpu_micro_batch or micro_batch, cpu_kernels
        self.share, self.waited_seconds = share, 0.0
        """How long the CPU has stood waiting for the device, in all."""
        added = self.slabs("CPU's gradients", mapped)
        self._mirrors = Mirror(self.runtime, self.weight_slabs, False), Mirror(self.runtime, added, True)
        self._host = HostModel(
            spec, cpu_options(None, cpu_kernels), self.layout, *(one.arrays for one in self._mirrors)
        )
        self._combine = [self.ops.add(*pair) for pair in zip(added, self.gradient_slabs, strict=True)]

    def _differentiate(self, batch: Batch) -> Callable[[], float]:
        check_tokens(batch, self.spec.vocab)
        sequences, length = batch.ids.shape
        plan = self.plan(length, self.share.split(sequences, length))
        loans = [wait for mirror in self._mirrors for wait in mirror.start_loan()]
        try:
            device_loss = self._compute(plan, batch, loans)
        finally:
            for mirror in self._mirrors:
                mirror.end_loan()
        self.runtime.run(self._combine)

        def loss() -> float:
            self._wait(device_loss)
            return device_loss() + self._host.loss

        return loss

    def _compute(self, plan: Plan, batch: Batch, loans: list[Callable[[], object]]) -> Callable[[], float]:
        """Whatever the device can do is queued before the CPU starts on anything that takes time."""
        runtime, host, (sequences, length) = self.runtime, self._host, batch.ids.shape
        targets, border = batch.targets.flatten(), plan.split.sequences * length
        plan.load(batch)
        runtime.run(plan.forward)
        moved = np.empty((abs(plan.split.rows - border), self.spec.hidden), np.float32)
        arrival = runtime.start_read(plan.lent, moved) if plan.lent else lambda: None
        if not plan.borrowed:
            device_loss = self._finish_device(plan, backward=not plan.lent)
        self._wait(*loans)
        host.start(batch.target_count)

        def layers(start: int) -> Tensor:
            rows = slice(start, start + size)
            return host.layers(batch.ids[rows], None if batch.positions is None else batch.positions[rows])

        size = self.cpu_micro_batch or sequences
        starts = range(plan.split.sequences, sequences, size)
        first = layers(starts[0]) if starts else torch.empty(0, self.spec.hidden)
        given = len(moved) if plan.borrowed else 0
        if plan.d_lent:
            self._wait(arrival)
            runtime.write(
                plan.d_lent, host.guest_rows(torch.from_numpy(moved), targets[plan.split.rows : border]).numpy()
            )
            runtime.run(plan.backward)
            host.catch_up()
        elif plan.borrowed and plan.d_borrowed:
            runtime.write(plan.borrowed, first[:given].detach().contiguous().numpy())
            runtime.run(plan.guests)
            arrival = runtime.start_read(plan.d_borrowed, moved)
            device_loss = self._finish_device(plan, backward=True)

        d_first = host.output_layer(first[given:], targets[border + given : border + len(first)])
        for start in starts[1:]:
            hidden = layers(start)
            hidden.backward(host.output_layer(hidden, targets[start * length :][: len(hidden)]))
        if given:
            self._wait(arrival)
            d_first = torch.cat([torch.from_numpy(moved), d_first])
        if starts:
            first.backward(d_first)
        return device_loss

    def _finish_device(self, plan: Plan, backward: bool) -> Callable[[], float]:
        self.runtime.run(plan.output)
        loss = self.start_loss(plan)
        self.runtime.run(plan.backward if backward else [])
        return loss

    def _wait(self, *waits: Callable[[], object]) -> None:
        start = time.perf_counter()
        for wait in waits:
            wait()
        self.waited_seconds += time.perf_counter() - start
