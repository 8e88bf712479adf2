"""Whether ranks hold the same tensors, found without sending them."""

import math
import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

CHUNK = 2**20  # elements, so that a temporary is 8 MiB
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(tensors: Sequence[Tensor]) -> int:
    """Of the shapes and of every element's bits and place. The sums are of integers, so all devices agree on them."""
    sums = []
    if tensors:
        longest = min(max(tensor.numel() for tensor in tensors), CHUNK)
        places = 2 * torch.arange(longest, device=tensors[0].device) + 1  # odd, so that no change wraps to zero
        bits = (tensor.detach().view(INTEGERS[tensor.element_size()]).flatten() for tensor in tensors)
        sums = torch.stack([(part * places[: len(part)]).sum() for x in bits for part in x.split(CHUNK)]).tolist()
    return zlib.crc32(repr(([tuple(tensor.shape) for tensor in tensors], sums)).encode())


def ranks_agree(value: int | None, device: torch.device) -> bool:
    """Every rank of the default group calls it, and waits. One that passes None has no say."""
    bounds = [-math.inf] * 2 if value is None else [value, -value]
    dist.all_reduce(found := torch.tensor(bounds, dtype=torch.float64, device=device), dist.ReduceOp.MAX)
    return bool(found.sum() <= 0)  # the largest less the smallest
