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
    """One program a row. The second sweep finds the row still in the L2 cache."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    target = tl.load(targets + row)
    counted = target >= 0
    columns = tl.arange(0, BLOCK)
    chosen = tl.load(logits + target, counted & (target < VOCAB), float("nan")).to(tl.float32)
    peak, total = -float("inf"), 0.0
    for start in range(0, VOCAB, BLOCK):
        inside = start + columns < VOCAB
        x = tl.load(logits + start + columns, inside, -float("inf"), eviction_policy="evict_last").to(tl.float32)
        higher = tl.maximum(peak, tl.max(x))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher))
        peak = higher
    log_total = peak + tl.log(total)
    tl.store(losses + row, tl.where(counted, log_total - chosen, 0.0))
    scale = tl.where(counted, tl.load(scale_at), 0.0)
    tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
    for start in range(0, VOCAB, BLOCK):
        inside = start + columns < VOCAB
        x = tl.load(logits + start + columns, inside, -float("inf"), eviction_policy="evict_first").to(tl.float32)
        share = tl.exp(x - log_total)
        tl.store(logits + start + columns, tl.where(start + columns == target, share - 1, share) * scale, inside)


def to_gradient(logits: Tensor, targets: Tensor, scale: Tensor) -> Tensor:
    rows, vocab = logits.shape
    losses = torch.empty(rows, device=logits.device)
    block = min(BLOCK, triton.next_power_of_2(vocab))
    _to_gradient[rows,](logits, targets, scale, losses, vocab, block, num_warps=min(WARPS, max(block // 256, 1)))
    return losses
