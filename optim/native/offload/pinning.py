"""Host memory that a GPU can copy to and from while it computes."""

import mmap
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...errors import Unsupported


def pinned(size: int, device: torch.device, owner: object) -> Tensor:
    """So many zero bytes, which stay pinned for as long as `owner` lives.

    torch's own pinned memory comes in powers of two, and so can take twice as much.
    """
    # Whole pages of its own. NumPy cuts them, as torch takes a tensor for pinned only if its storage starts so.
    pages = np.empty(size + 2 * mmap.PAGESIZE, np.uint8)
    memory = torch.from_numpy(pages[-pages.ctypes.data % mmap.PAGESIZE :][:size]).zero_()
    if device.type == "cuda":
        if error := int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, 0)):
            raise Unsupported(f"offload could not pin {size / 2**30:.1f} GiB of host memory (CUDA error {error})")
        weakref.finalize(owner, _unpin, memory, device).atexit = False
    return memory


def pinned_zeros(likes: Sequence[Tensor], device: torch.device, owner: object) -> list[Tensor]:
    """In fp32, and of these shapes."""
    sizes = [like.numel() for like in likes]
    parts = pinned(4 * sum(sizes), device, owner).view(torch.float32).split(sizes)
    return [part.view(like.shape) for part, like in zip(parts, likes, strict=True)]


def _unpin(memory: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
