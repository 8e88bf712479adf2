"""`TrainStep` in a process group: one step on the union of all ranks' batches."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..batch import Batch, MicroBatch
from ..errors import Unsupported
from ..frozen import Frozen
from ..model import Llama
from ..native.graph import Graphed
from ..native.networks import Network
from ..native.options import StepOptions
from ..native.step import TrainStep
from ..pipeline.alike import checksum
from ..pipeline.tracing.tracer import Tracer
from ..trainer import AdamWSettings
from .buckets import Kind, Table, bucketed, kinds_of
from .exchange import complete, exchange_for
from .gathering import Gathering
from .optimizer import ShardedAdamW
from .reduction import Reduction


class DataParallelStep(TrainStep):
    """Every rank makes every call, each with a batch of its own, and all get the same results.

    Batches may differ in shape and in their number of targets: each target weighs the same, wherever it is. Training
    starts from the trained weights and the buffers of the group's first rank.
    """

    optimizer: ShardedAdamW

    def __init__(
        self,
        network: Network,
        options: StepOptions,
        settings: AdamWSettings,
        device: torch.device,
        group: dist.ProcessGroup,
    ) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"expected a process group of this rank's, such as dist.group.WORLD, found {group!r}")
        if options.update != "adamw":
            raise Unsupported(f"a process group trains with exact AdamW, not with update={options.update}")
        if options.offload:
            raise Unsupported("a process group shards the optimizer's state among its ranks, and does not offload it")
        self._exchange = exchange_for(group, device)
        self.tracer = Tracer(device, group.rank())
        super().__init__(network, options, settings, device)

    def features(self) -> list[str]:
        """What runs, as a receipt lists it. `optimizer=flat` only gives a Transformers model its bf16 copies here."""
        if self.options.optimizer != "flat":
            return self.options.features() + self.omissions()
        shards = "no flat optimizer (each rank runs torch's fused AdamW on its shards)"
        return [*replace(self.options, optimizer="fused").features(), shards, *self.omissions()]

    def weights(self) -> dict[str, Tensor]:
        with self._context():
            self.optimizer.share_masters()
        return super().weights()

    def state_dict(self, frozen: bool = True) -> dict[str, Any]:
        with self._context():
            self.optimizer.share_masters()
            state = super().state_dict(frozen)
            if "random" in state:
                generators = self._exchange.of_all_ranks(state["random"])
                state |= {"random": generators[0], "random_of_ranks": generators}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A rank that the state has no generator for keeps its own, so that it draws other masks than the rest."""
        generators, rank = state.get("random_of_ranks", [state.get("random", {})]), self._exchange.rank
        with self._context():
            steps = self._exchange.of_all_ranks(state.get("steps"))
            if len({*steps}) > 1:  # or the model would be made of shards of two checkpoints
                raise ValueError(f"expected the same state on all ranks, and they were given states of {steps} steps")
            super().load_state_dict({**state, "random": generators[rank] if rank < len(generators) else {}})

    def _optimizer_for(self, settings: AdamWSettings) -> ShardedAdamW:
        network, exchange = self.network, self._exchange
        kinds = kinds_of(network, self.one_pass and not self.options.micro_batch, exchange.ranks)
        self._require_alike(kinds, settings)
        for buffer in network.module.buffers():
            buffer.data = buffer.data.contiguous()
            exchange.broadcast(buffer.data)
        buckets = bucketed(network, kinds, exchange.ranks)
        for bucket in buckets:
            exchange.broadcast(bucket.master)
        self._reduction = Reduction(network, buckets, exchange)
        self._table = next((bucket for bucket in buckets if isinstance(bucket, Table)), None)
        optimizer = ShardedAdamW(network.module, settings, buckets, exchange, self.options.optimizer != "plain")
        self._gathering = None  # a user's own model must be current after every step
        if isinstance(network.module, Llama) and exchange.beside_work:
            self._gathering = Gathering(network.module, optimizer.sharded)
        return optimizer

    def _require_alike(self, kinds: Mapping[Tensor, Kind], settings: AdamWSettings) -> None:
        """Ranks whose buckets differed would hang, or add up unrelated numbers."""
        module = self.network.module
        mine = {
            "precision": self.options.precision,
            "optimizer settings": repr(settings),
            "trained weights": [list(parameter.shape) for parameter in kinds],
            "frozen weights": checksum(_frozen(module)),
            "buffers": [(list(buffer.shape), str(buffer.dtype)) for buffer in module.buffers()],
            "switches optimizer, loss and micro_batch": [
                self.options.optimizer == "plain",
                *map(tuple, kinds.values()),
            ],
        }
        first, *others = self._exchange.of_all_ranks(mine)
        for rank, theirs in enumerate(others, 1):
            if differing := [name for name in first if theirs[name] != first[name]]:
                raise ValueError(
                    f"expected the same step on all ranks, and ranks 0 and {rank} differ in {differing[0]}"
                )

    def _weigh(self, batch: Batch) -> None:
        with self.tracer.span("transfer"):
            if self._gathering:  # the counts travel behind the new weights, and only the loss needs them
                self._gathering.expect(self.optimizer.transfers(), partial(self._count, batch))
            else:
                self._count(batch)

    def _count(self, batch: Batch) -> None:
        counts = torch.zeros(1 + self._exchange.ranks, dtype=torch.int64, device=self.device)
        targets, distinct = counts[0].fill_(batch.target_count), counts[1:]  # all ranks' targets, and each one's ids
        if self._table:
            ids = batch.ids.unique()
            distinct[self._exchange.rank].fill_(len(ids))
        self._exchange.all_reduce(counts)()
        self._targets = targets.clamp_(min=1)  # on the device, so that the host need not wait for it
        if not self._loss_scale:  # which gives the passes a scale of its own
            self._scale.copy_(targets.double().reciprocal())
        if self._table:
            self._table.expect(ids, distinct)

    def _passes(self, weight: float | None = None) -> Tensor:
        if weight:
            self._scale.fill_(weight)
        with self.tracer.span("backward"):
            loss = self._own_passes()
        return self._reduced(loss)

    def _replayed(self) -> Tensor:
        self._graphed = self._graphed or Graphed()
        with self.tracer.span("backward"):
            loss = self._graphed(self._own_passes)
        loss = self._reduced(loss)
        self._update()
        return loss

    def _own_passes(self) -> Tensor:
        self.optimizer.zero_grad()
        parts, losses = self._micro_batches(), []
        if self._gathering:
            self._gathering.begin()
        for part in parts:
            with self._reduction.backward(last=part is parts[-1]):
                losses.append(self.network.backward(*MicroBatch.of(part, self._scale)))
        return sum(losses[1:], losses[0])

    def _reduced(self, loss: Tensor) -> Tensor:
        """All ranks' loss. With it goes, for each parameter, the number of ranks that gave it no gradient."""
        parameters, idle = self.optimizer.parameters, self._reduction.idle
        totals = loss.new_zeros(1 + len(parameters), dtype=torch.float32)
        totals[0] = loss
        if idle:
            totals[1:] = torch.tensor([parameter in idle for parameter in parameters])
        with self.tracer.span("transfer"):
            complete([*self._reduction.transfers(), self._exchange.all_reduce(totals)])
            if self._table:
                self._table.add_look_ups(self._exchange)
        if idle:  # otherwise none is idle on all ranks, and the host need not wait to learn that
            idle = {
                p for p, count in zip(parameters, totals[1:].tolist(), strict=True) if count == self._exchange.ranks
            }
        self.optimizer.take_sums(idle)
        return totals[0].clone()

    def _whole_gradients(self) -> None:
        super()._whole_gradients()
        self.optimizer.share_gradients()

    def _update(self) -> None:
        with self.tracer.span("transfer"):
            norm = self.optimizer.clipping_norm()
        with self.tracer.span("optimizer"):
            self.optimizer.update_shards(norm)
            self.optimizer.zero_grad()
        if not self._gathering:  # with which the next forward pass takes the weights as they arrive
            with self.tracer.span("transfer"):
                self.optimizer.share_weights()


def _frozen(module: nn.Module) -> list[Tensor]:
    """The weights that are not trained. One in four bits has its codes and its scales."""
    weights = [(p, getattr(p, "quant_state", None)) for p in module.parameters() if not p.requires_grad]
    packed = [pair for matrix in module.modules() if isinstance(matrix, Frozen) for pair in matrix._packed.values()]
    found = []
    for weight, state in (*weights, *packed):
        found.append(weight.data)
        while state is not None:  # the scales may be quantized in turn
            found.append(state.absmax)
            state = state.state2
    return found
