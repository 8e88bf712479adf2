"""Draw large random tensors on every core. torch uses one, which takes minutes over a model of billions."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PIECE = 2**20
DRAWS = torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default


class DrawingInParallel(TorchDispatchMode):
    """Each piece gets a seed from torch's generator, so the values do not depend on the number of cores."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in DRAWS or args[0].numel() <= PIECE or not args[0].is_contiguous():
            return function(*args, **kwargs or {})
        pieces = args[0].detach().view(-1).split(PIECE)
        seeds = torch.randint(2**32, [len(pieces)], **kwargs or {})  # all that a draw takes by name is its generator
        generators = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(lambda piece, own: function(piece, *args[1:], generator=own), pieces, generators))
        return args[0]
