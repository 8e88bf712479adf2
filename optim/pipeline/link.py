"""A short exchange between neighbouring ranks: does data arrive, is it intact, and how fast."""

import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

ELEMENTS = 2**20  # 4 MiB of fp32, large enough to show the link's speed
ROUND_TRIPS = 4


@dataclass(frozen=True)
class Link:
    bytes_per_s: float
    latency_s: float

    def seconds(self, size: int) -> float:
        return self.latency_s + size / self.bytes_per_s


class CorruptTransfer(RuntimeError):
    """Data arrived changed, as it can between GPUs whose board does not support peer-to-peer."""


def check_link(device: torch.device) -> Link:
    """The slowest link between a rank and the next, on every rank. Blocks for as long as a transfer does."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    worst = torch.zeros(2, dtype=torch.float64, device=device)
    dist.all_reduce(worst)  # NCCL wants a group's first call to be one that every rank makes
    for parity in (0, 1):  # pairs (0, 1), (2, 3), ... and then (1, 2), (3, 4), ...
        peer = rank + 1 if rank % 2 == parity else rank - 1
        if 0 <= peer < ranks:
            found = [_one_way_seconds(elements, peer, device) for elements in (1, ELEMENTS)]
            worst = torch.maximum(worst, worst.new_tensor(found))
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    latency, seconds = worst.tolist()
    return Link(4 * ELEMENTS / seconds, latency)


def _one_way_seconds(elements: int, peer: int, device: torch.device) -> float:
    sent = torch.arange(1, elements + 1, dtype=torch.float32, device=device)
    best = float("inf")
    for _ in range(ROUND_TRIPS):
        received = torch.zeros_like(sent)
        transfers = [(dist.isend, sent), (dist.irecv, received)]
        start = time.perf_counter()
        for operation, tensor in transfers if dist.get_rank() < peer else transfers[::-1]:
            for work in dist.batch_isend_irecv([dist.P2POp(operation, tensor, peer)]):
                work.wait()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        best = min(best, (time.perf_counter() - start) / 2)
        if not torch.equal(received, sent):
            raise CorruptTransfer(f"data from rank {peer} arrived changed; on GPUs, try NCCL_P2P_DISABLE=1")
    return best
