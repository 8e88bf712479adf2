"""A weight in bitsandbytes' four bits, widened in one pass with its scales. The reference is `frozen.widen`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE, WARPS = 4096, 4


@triton.jit
def _widen(
    data: tl.tensor, code: tl.tensor, scales: tl.tensor, scale_code: tl.tensor, outer: tl.tensor, offset: tl.tensor,
    out: tl.tensor, count: int, BLOCK: tl.constexpr, GROUP: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """A block of weights shares a scale. With `outer`, that is a byte of `scale_code`, times its group's scale."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    scale = tl.load(scales + block, block * BLOCK < count, 0)
    if outer is not None:
        scale = tl.load(scale_code + scale) * tl.load(outer + block // GROUP, block * BLOCK < count) + tl.load(offset)
    byte = block * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    pairs = tl.load(data + byte, byte < (count + 1) // 2, 0)
    values = tl.interleave(tl.load(code + (pairs >> 4)), tl.load(code + (pairs & 15)))
    at = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out + at, values * scale, at < count)


def widen(data: Tensor, state: Any, out: Tensor) -> None:
    inner, blocks = state.state2 if state.nested else None, max(TILE // state.blocksize, 1)
    nested = (inner.code, inner.absmax, state.offset) if inner else (None,) * 3
    tensors = data.view(torch.uint8), state.code, state.absmax, *nested, out
    _widen[triton.cdiv(out.numel(), blocks * state.blocksize),](
        *tensors, out.numel(), state.blocksize, inner.blocksize if inner else 1, blocks, num_warps=WARPS
    )
