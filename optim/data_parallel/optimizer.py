"""Exact AdamW, of which each rank keeps the moments and makes the update for its own shard of every bucket."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

from ..native.optimizer import Moments, Optimizer, TorchAdamW
from ..trainer import AdamWSettings
from .buckets import Bucket
from .exchange import Alone, Exchange, Wait, complete

HEAD_START = 1 / 8  # of the sharded weights are updated first, and travel while the others are updated


class ShardedAdamW(Optimizer):
    """torch's AdamW on the pieces of the parameters that lie in this rank's shards. Every rank makes the same calls."""

    capturable = False

    def __init__(
        self, module: nn.Module, settings: AdamWSettings, buckets: Sequence[Bucket], exchange: Exchange, fused: bool
    ) -> None:
        super().__init__(module, settings)
        self._buckets, self._exchange, self._masters_lag = buckets, exchange, False
        self._under_way: list[Wait] = []
        self._among = {bucket: Alone() if bucket.kind.table else exchange for bucket in buckets}
        self.sharded = [bucket for bucket in reversed(buckets) if not bucket.kind.table]
        """In the order in which a forward pass reads them."""
        self._places = {bucket: bucket.pieces(among.rank, among.ranks) for bucket, among in self._among.items()}
        self._shards = {b: among.shard(b.gradient).float() for b, among in self._among.items()}  # fp32 ones are views
        self._pieces: dict[Tensor, Tensor] = {}
        self._piece_gradients: dict[Tensor, Tensor] = {}
        for bucket, places in self._places.items():
            for parameter, place in places.items():
                shape = (1, -1) if parameter.ndim >= 2 else (-1,)  # which decides whether it decays
                self._pieces[parameter] = nn.Parameter(self._among[bucket].shard(bucket.master)[place].view(shape))
                self._piece_gradients[parameter] = self._shards[bucket][place].view(shape)
        ends = [*accumulate(len(bucket.master) for bucket in self.sharded)]
        first = self.sharded[: 1 + sum(end < HEAD_START * ends[-1] for end in ends)]
        self._adamws = {
            TorchAdamW(nn.ParameterList(self._pieces[p] for b in part for p in self._places[b]), settings, fused): part
            for part in (first, [bucket for bucket in reversed(buckets) if bucket not in first])
            if part
        }
        self.last_norm = next(iter(self._adamws)).last_norm
        self.restart()

    def take_sums(self, idle: Collection[Tensor]) -> None:
        """Call once the buckets are reduced. The `idle` parameters got no gradient on any rank, and are passed over."""
        for bucket in self._buckets:
            if bucket.kind.narrow:
                self._shards[bucket].copy_(self._among[bucket].shard(bucket.gradient))
            for parameter, slot in bucket.slots.items():
                parameter.grad = None if parameter in idle else slot
        self._point_at_gradients()

    def load_gradients(self, named: Callable[..., Mapping[str, Tensor]], gradients: Mapping[str, Tensor]) -> None:
        super().load_gradients(named, gradients)
        for bucket in self._buckets:
            whole = torch.zeros_like(bucket.master)
            for parameter in bucket.slots:
                if parameter.grad is not None:
                    bucket.view(whole, parameter).copy_(parameter.grad)
            self._make_alike(bucket, self._shards[bucket].copy_(self._among[bucket].shard(whole)))
        self._point_at_gradients()

    def set_lr(self, lr: float) -> None:
        for adamw in self._adamws:
            adamw.set_lr(lr)

    def grad_norm(self) -> Tensor:
        """The whole model's, and the same on every rank."""
        counted = self.sharded if self._exchange.rank else self._buckets
        pieces = (self._pieces[parameter] for bucket in counted for parameter in self._places[bucket])
        own = nn.utils.get_total_norm([piece.grad for piece in pieces if piece.grad is not None])
        square = own.to(self.last_norm.device, torch.float64).square().reshape(1)
        self._exchange.all_reduce(square)()
        return square[0].sqrt().float()

    def step(self, norm: Tensor | None = None) -> None:
        self.update_shards(self.clipping_norm() if norm is None else norm)
        self.share_weights()

    def clipping_norm(self) -> Tensor | None:
        return self.grad_norm() if self.settings.clip_norm < math.inf else None

    def update_shards(self, norm: Tensor | None) -> None:
        """Also starts to send every rank what a forward pass reads."""
        self.share_weights()  # the last update's, where no forward pass has come between
        for adamw, buckets in self._adamws.items():
            adamw.step(norm)
            for bucket in buckets:
                if bucket.kind.copy_suffices:
                    self._among[bucket].shard(bucket.working).copy_(self._among[bucket].shard(bucket.master))
                    self._masters_lag = True
                if not bucket.kind.table:
                    sent = bucket.working if bucket.kind.copy_suffices else bucket.master
                    self._under_way.append(partial(_arrive, bucket, self._exchange.all_gather(sent)))
        for parameter in self.parameters:
            self._counts[parameter] += parameter.grad is not None

    def transfers(self) -> list[Wait]:
        """After an update, one for each of `sharded`, which the caller must complete."""
        under_way, self._under_way = self._under_way, []
        return under_way

    def share_weights(self) -> None:
        complete(self.transfers())

    def share_masters(self) -> None:
        """Gives every rank all fp32 weights."""
        self.share_weights()
        if self._masters_lag:
            complete([self._exchange.all_gather(b.master) for b in self.sharded if b.kind.copy_suffices])
            self._masters_lag = False

    def share_gradients(self) -> None:
        """After `take_sums`, completes every parameter's gradient on every rank."""
        complete([self._exchange.all_gather(bucket.gradient) for bucket in self.sharded])

    def own_moments(self) -> Moments:
        """Those of this rank's pieces."""
        return {piece: pair for adamw in self._adamws for piece, pair in adamw.moments().items()}

    def moments(self) -> Moments:
        """The whole model's, on the CPU. The device holds one bucket of them at a time."""
        own = self.own_moments()
        moments: dict[Tensor, tuple[Tensor, Tensor | None]] = {}
        for bucket, places in self._places.items():
            pair = []
            for index in range(2):
                whole = torch.empty_like(bucket.master)
                for parameter, place in places.items():
                    self._among[bucket].shard(whole)[place] = _moment(own, self._pieces[parameter], index).flatten()
                self._among[bucket].all_gather(whole)()
                pair.append(whole.cpu())
            moments |= {p: (bucket.view(pair[0], p), bucket.view(pair[1], p)) for p in bucket.slots}
        return moments

    def keep(self, moments: Moments) -> None:
        own = self.own_moments()
        for bucket, places in self._places.items():
            for index in range(2):
                whole = torch.zeros_like(bucket.master, device="cpu")
                for parameter in places:
                    bucket.view(whole, parameter).copy_(_moment(moments, parameter, index))
                for parameter, place in places.items():
                    moment = _moment(own, self._pieces[parameter], index)
                    self._make_alike(bucket, moment.copy_(self._among[bucket].shard(whole)[place]))

    def counts(self) -> dict[Tensor, int]:
        return dict(self._counts)

    def recount(self, counts: Mapping[Tensor, int]) -> None:
        self._counts |= counts
        for adamw in self._adamws:
            adamw.recount({piece: counts[p] for p, piece in self._pieces.items() if p in counts})

    def restart(self, steps: int = 0) -> None:
        for adamw in self._adamws:
            adamw.restart(steps)
        self._counts: dict[Tensor, int] = dict.fromkeys(self.parameters, steps)  # also of other ranks' pieces
        for bucket in self._buckets:
            self._make_alike(bucket, bucket.master)
            if bucket.kind.copied:
                bucket.working.copy_(bucket.master)

    def _make_alike(self, bucket: Bucket, given: Tensor) -> None:
        """For values from outside. No gathering would ever bring the ranks' copies of a table together again."""
        if bucket.kind.table:
            self._exchange.broadcast(given)

    def _point_at_gradients(self) -> None:
        for parameter, piece in self._pieces.items():
            piece.grad = None if parameter.grad is None else self._piece_gradients[parameter]


def _arrive(bucket: Bucket, transfer: Wait) -> None:
    transfer()
    if bucket.kind.copied and not bucket.kind.copy_suffices:
        bucket.working.copy_(bucket.master)


def _moment(moments: Moments, parameter: Tensor, index: int) -> Tensor:
    moment = moments[parameter][index]
    assert moment is not None  # AdamW has both
    return moment
