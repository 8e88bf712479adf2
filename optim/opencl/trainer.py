"""Training with every part of the step on an OpenCL device."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch
from ..errors import Unsupported
from ..spec import ModelSpec
from ..trainer import AdamWSettings, Trainer
from .devices import Device, choose_device
from .driver.launch import ceil_div
from .driver.memory import DeviceMemoryError, View
from .driver.runtime import RoundTripRuntime, Runtime
from .ops import PlainOps
from .parameters import ROW, Layout
from .plan import Plan, Split, Workspace, check_tokens
from .tiled_ops import FusedOps, TiledAttentionOps, TiledMatmulOps
from .tiles import Tuning, default_tuning

RUNGS: Mapping[str, tuple[type[Runtime], type[PlainOps]]] = {
    "naive": (RoundTripRuntime, PlainOps),
    "resident": (Runtime, PlainOps),
    "tiled-matmul": (Runtime, TiledMatmulOps),
    "tiled-attention": (Runtime, TiledAttentionOps),
    "fused": (Runtime, FusedOps),
}
"""The ladder. Each rung changes one thing."""


class OpenCLTrainer(Trainer):
    """A Llama-family model with clipping and AdamW, in fp32.

    The first batch of a shape builds its launches and buffers; later ones allocate nothing. `micro_batch` is the most
    sequences that go through the layers at once. By default it is halved until they fit the device.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Tensor],
        settings: AdamWSettings | None = None,
        device: Device | None = None,
        *,
        rung: str = "fused",
        tuning: Tuning | None = None,
        micro_batch: int | None = None,
        mapped: bool = False,
    ) -> None:
        if rung not in RUNGS:
            raise ValueError(f"expected one of the rungs {', '.join(RUNGS)}, found {rung}")
        if micro_batch is not None and micro_batch < 1:
            raise ValueError(f"expected a micro-batch of at least 1 sequence, found {micro_batch}")
        if spec.head_dim % 2 or spec.heads % spec.kv_heads:
            raise Unsupported(
                "the kernels need an even head size and a whole number of heads for each key-value head, "
                f"found {spec.heads} and {spec.kv_heads} heads of size {spec.head_dim}"
            )
        self.spec, self.settings, self.micro_batch = spec, settings or AdamWSettings(), micro_batch
        self.device = device or choose_device()
        self.tuning = tuning or default_tuning(self.device)
        runtime, self._ops = RUNGS[rung]
        self.runtime = runtime(self.device)
        self.layout = Layout(spec, self.runtime.allocator)
        self.weight_slabs, self.gradient_slabs = self.slabs("weights", mapped), self.slabs("gradients")
        means, squares = self.slabs("first moments"), self.slabs("second moments")

        self.ops = ops = self._ops(self.tuning, Workspace(self.runtime, scratch=True))
        self._schedule, clip = self.runtime.empty("schedule", 1, 3), self.runtime.empty("clip factor", 1, 1)
        self._clear = [ops.clear(slab) for slab in (*self.gradient_slabs, *means, *squares)]
        self._update = [ops.clip_factor(self.gradient_slabs, self.settings.clip_norm, clip)]
        for slab, *state in zip(self.layout.slabs, self.gradient_slabs, means, squares, self.weight_slabs, strict=True):
            betas, eps = self.settings.betas, self.settings.eps
            self._update.append(ops.adamw(slab.decayed, betas, eps, self._schedule, clip, *state))
        self._plan: Plan | None = None
        self.reset(weights)

    def step(self, batch: Batch, lr: float) -> Tensor:
        loss = self._differentiate(batch)
        self.update(lr)
        # This waits for the output layer only. The backward pass and the update run while the caller goes on.
        return torch.tensor(loss(), dtype=torch.float32)

    def gradients(self, batch: Batch) -> Mapping[str, Tensor]:
        self._differentiate(batch)
        return self.download(self.gradient_slabs)

    def apply(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        self._upload(self.gradient_slabs, gradients)
        self.update(lr)

    def weights(self) -> Mapping[str, Tensor]:
        return self.download(self.weight_slabs)

    def reset(self, weights: Mapping[str, Tensor]) -> None:
        self._upload(self.weight_slabs, weights)
        self.runtime.run(self._clear)
        self._steps = 0

    def synchronize(self) -> None:
        self.runtime.finish()

    def slabs(self, name: str, mapped: bool = False) -> list[View]:
        """Room for one number per parameter."""
        return [self.runtime.empty(f"the {name}", slab.rows, ROW, mapped=mapped) for slab in self.layout.slabs]

    def download(self, slabs: Sequence[View]) -> dict[str, Tensor]:
        return self.layout.named([self.runtime.read(slab) for slab in slabs])

    def update(self, lr: float) -> None:
        """Queue clipping and AdamW on the gradients that are on the device."""
        self._steps += 1
        first, second = (1 - beta**self._steps for beta in self.settings.betas)
        schedule = [1 - lr * self.settings.weight_decay, lr / first, second**-0.5]
        self.runtime.write(self._schedule, np.array(schedule, np.float32))
        self.runtime.run(self._update)

    def plan(self, length: int, split: Split) -> Plan:
        """The launches for this much of a batch. Only the latest plan is kept."""
        if self._plan is None or (self._plan.length, self._plan.split) != (length, split):
            self.synchronize()
            self._plan = None
            self._plan = self._fitting_plan(length, split)
        return self._plan

    def retune(self, tuning: Tuning) -> None:
        self.synchronize()
        self.tuning, self._plan = tuning, None

    def start_loss(self, plan: Plan) -> Callable[[], float]:
        """Queue a read of the plan's part of the mean loss, and return the function that waits for it."""
        losses = np.zeros(plan.split.rows, np.float32)
        wait = self.runtime.start_read(plan.losses, losses) if plan.losses else lambda: None

        def loss() -> float:
            wait()
            return float(losses.sum(dtype=np.float64))

        return loss

    def _fitting_plan(self, length: int, split: Split) -> Plan:
        views = self.layout.views(self.weight_slabs), self.layout.views(self.gradient_slabs)
        size = max(1, min(self.micro_batch or split.sequences, split.sequences))
        while True:
            try:
                return Plan(self.spec, self.runtime, self._ops, self.tuning, *views, length, split, size)
            except DeviceMemoryError:
                if size == 1 or self.micro_batch:
                    raise
                size = ceil_div(size, 2)

    def _differentiate(self, batch: Batch) -> Callable[[], float]:
        check_tokens(batch, self.spec.vocab)
        sequences, length = batch.ids.shape
        plan = self.plan(length, Split(sequences, sequences * length))
        plan.load(batch)
        self.runtime.run([*plan.forward, *plan.output])
        loss = self.start_loss(plan)
        self.runtime.run(plan.backward)
        return loss

    def _upload(self, slabs: Sequence[View], tensors: Mapping[str, Tensor]) -> None:
        for slab, array in zip(slabs, self.layout.pack(tensors), strict=True):
            self.runtime.write(slab, array)
        self.runtime.drain()
