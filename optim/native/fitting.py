"""Make a graphed step fit a GPU that has little memory to spare. `memory` has the estimate that comes first."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..model import Llama
from ..spec import ModelSpec
from .adapters import filled
from .graph import Graphed, release_memory
from .support import room_on


def close_gaps(model: Any, spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> None:
    """Merge a PEFT model's frozen projections, as the compact model will, and give back what that frees.

    Transformers loads all weights into one block, which stays whole while any of them is in it.
    """
    if all(weight.device == device for weight in model.parameters()):
        model.cpu()
        release_memory()
        model.to(device)
        filled(partial(Llama, spec, dtype=dtype), model, device)


def graph_fits(run: Callable[[], Tensor], device: torch.device, beside: int = 0) -> bool:
    """Whether a graph of several such passes would fit, with so many bytes `beside` it.

    None is captured, as one that runs out spoils its stream.
    """

    def retries() -> int:
        return torch.cuda.memory_stats(device)["num_alloc_retries"]

    try:
        run()  # so that whatever a first pass leaves behind is counted
        before, retried = room_on(device), retries()
        Graphed()(lambda: run() + run())
    except torch.OutOfMemoryError:
        return False
    held = torch.cuda.memory_reserved(device)
    after = room_on(device)
    pool = held - torch.cuda.memory_reserved(device) + before - after
    return retries() == retried and pool + beside <= after
