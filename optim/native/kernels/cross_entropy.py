"""Logits to their gradient, in place. The reference is `loss.to_gradient`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 16384, 16


@triton.jit
def _to_gradient(
    logits: tl.tensor, targets: tl.tensor, scale_at: tl.tensor, losses: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program a row: an online softmax in fp32, then a second sweep that finds the row still in the L2 cache."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    target = tl.load(targets + row)
    counted = target >= 0
    columns = tl.arange(0, BLOCK)
    target_logit = tl.load(logits + target, counted & (target < VOCAB), float("nan")).to(tl.float32)
    row_max, row_sum = -float("inf"), 0.0
    for start in range(0, VOCAB, BLOCK):
        inside = start + columns < VOCAB
        x = tl.load(logits + start + columns, inside, -float("inf"), eviction_policy="evict_last").to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(x))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(x - new_max))
        row_max = new_max
    lse = row_max + tl.log(row_sum)
    tl.store(losses + row, tl.where(counted, lse - target_logit, 0.0))
    scale = tl.where(counted, tl.load(scale_at), 0.0)
    tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
    for start in range(0, VOCAB, BLOCK):
        inside = start + columns < VOCAB
        x = tl.load(logits + start + columns, inside, -float("inf"), eviction_policy="evict_first").to(tl.float32)
        p = tl.exp(x - lse)
        tl.store(logits + start + columns, tl.where(start + columns == target, p - 1, p) * scale, inside)


def to_gradient(logits: Tensor, targets: Tensor, scale: Tensor) -> Tensor:
    rows, vocab = logits.shape  # bf16 or fp32; targets are [rows] int64, and losses [rows] fp32
    losses = torch.empty(rows, device=logits.device)
    block = min(BLOCK, triton.next_power_of_2(vocab))
    _to_gradient[rows,](logits, targets, scale, losses, vocab, block, num_warps=min(WARPS, max(block // 256, 1)))
    return losses
