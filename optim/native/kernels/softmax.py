"""The output layer with the softmax's exponentials in its epilogue, so that no pass turns logits into their gradient.

Each row is measured from its target's logit, which is known before the product, and not from its largest, which is not.
Rows stay unnormalized: their totals divide the far smaller hidden states and their gradient instead. The reference is
`loss.to_gradient`.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec import ModelSpec
from ..choose import fastest
from . import cross_entropy
from .tiled_product import Tile, corner, launch, tile_count, tiled
from .tiles import fastest_tile

# The first fits the 99 KB of shared memory that an RTX 40 or 50 card gives a block.
TILES = Tile(64, 128, 64, 4, 3), Tile(128, 128, 64, 4, 3), Tile(128, 256, 64, 8, 3, 1)
GROUP = 32  # each group of rows reads the whole output layer from memory

LOG2_E = tl.constexpr(1.4426950408889634)
# In powers of two. The target's exponential is 2 ** -HEADROOM, and a total up to 2 ** LARGEST can be divided by within
# bf16's range. That covers a loss of 83; a row with a higher one is computed again, slowly, from its largest logit.
HEADROOM, LARGEST = tl.constexpr(40.0), tl.constexpr(80.0)


@triton.jit
def _logits(x: tl.tensor, weight: tl.tensor, word: tl.tensor, inside: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    """One row's logits for a few words, in powers of two."""
    total = tl.zeros((word.shape[0], 256), tl.float32)
    for start in range(0, HIDDEN, 256):
        column = start + tl.arange(0, 256)[None, :]
        w = tl.load(weight + word.to(tl.int64)[:, None] * HIDDEN + column, inside[:, None] & (column < HIDDEN), 0.0)
        total += w.to(tl.float32) * tl.load(x + column, column < HIDDEN, 0.0).to(tl.float32)
    return tl.where(inside, tl.sum(total, 1) * LOG2_E, -float("inf"))


@triton.jit
def _softmax_origins(
    x: tl.tensor, weight: tl.tensor, targets: tl.tensor, origins: tl.tensor, HIDDEN: tl.constexpr, VOCAB: tl.constexpr
) -> None:
    """An ignored row's origin is infinite, which makes all its exponentials zero."""
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    target = tl.load(targets + row)
    chosen = _logits(x + row[:, None] * HIDDEN, weight, target, (target >= 0) & (target < VOCAB), HIDDEN)
    origin = tl.where(target < VOCAB, chosen + HEADROOM, float("nan"))
    tl.store(origins + row, tl.where(target >= 0, origin, float("inf")))


@triton.jit
def _softmax_product(
    x: tl.tensor, weight: tl.tensor, shares: tl.tensor, origins: tl.tensor, totals: tl.tensor,
    rows: int, HIDDEN: tl.constexpr, VOCAB: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INNER: tl.constexpr, GROUP: tl.constexpr, RESIDENT: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tile_count(rows, VOCAB, ROWS, COLUMNS)
    for tile in tl.range(
        tl.program_id(0), tiles, tl.num_programs(0), num_stages=None if RESIDENT else 1, flatten=RESIDENT
    ):
        row, column = corner(tile, rows, VOCAB, ROWS, COLUMNS, GROUP)
        logits = tl.zeros((ROWS, COLUMNS), tl.float32)
        for inner in range(0, HIDDEN, INNER):
            logits = tl.dot(x.load([row, inner]), weight.load([column, inner]).T, logits, input_precision="ieee")
        down = row + tl.arange(0, ROWS)
        share = tl.exp2(logits * LOG2_E - tl.load(origins + down, down < rows, 0.0)[:, None])
        if VOCAB % COLUMNS:
            share = tl.where(column + tl.arange(0, COLUMNS)[None, :] < VOCAB, share, 0.0)
        shares.store([row, column], share.to(shares.dtype))
        tl.store(totals + column // COLUMNS * rows + down, tl.sum(share, 1), down < rows)


@triton.jit
def _softmax_finish(
    x: tl.tensor, weight: tl.tensor, shares: tl.tensor, origins: tl.tensor, totals: tl.tensor, targets: tl.tensor,
    scale_at: tl.tensor, losses: tl.tensor, factors: tl.tensor, stride: int, HIDDEN: tl.constexpr, VOCAB: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    x, shares = x + row * HIDDEN, shares + row * stride
    target, total, chosen = tl.load(targets + row), tl.load(totals + row), tl.full((), -HEADROOM, tl.float32)
    if tl.log2(total) > LARGEST:
        peak, total = -float("inf"), 0.0
        for start in range(0, VOCAB, 4):
            word = start + tl.arange(0, 4)
            peak = tl.maximum(peak, tl.max(_logits(x, weight, word, word < VOCAB, HIDDEN)))
        for start in range(0, VOCAB, 4):
            word = start + tl.arange(0, 4)
            share = tl.exp2(_logits(x, weight, word, word < VOCAB, HIDDEN) - peak)
            total += tl.sum(share)
            tl.store(shares + word, share, (word < VOCAB) & (word != target))
        chosen += tl.load(origins + row) - peak
    counted = target >= 0
    tl.store(shares + target, tl.exp2(chosen) - total, counted & (target < VOCAB))
    tl.store(losses + row, tl.where(counted, (tl.log2(total) - chosen) / LOG2_E, 0.0))
    tl.store(factors + row, tl.where(counted, tl.load(scale_at) / total, 0.0))


def _product(x: Tensor, weight: Tensor, origins: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
    vocab = len(weight)
    shares = x.new_empty(len(x), vocab + -vocab % 8)[:, :vocab]  # a descriptor's rows start on 16 bytes
    totals = origins.new_empty(triton.cdiv(vocab, tile.columns), len(x))
    blocks = (x, tile.rows, tile.inner), (weight, tile.columns, tile.inner), (shares, tile.rows, tile.columns)
    launch(_softmax_product, [*(tiled(*block) for block in blocks), origins, totals], x, vocab, tile, GROUP)
    return shares, totals.sum(0)


def logit_gradients(x: Tensor, weight: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's unscaled loss, and the gradient of `x @ weight.T` as a matrix and a column of factors for its rows."""
    x, (vocab, hidden) = x.contiguous(), weight.shape
    origins, losses, factors = (torch.empty(len(x), device=x.device) for _ in range(3))
    _softmax_origins[len(x),](x, weight, targets, origins, hidden, vocab, num_warps=1)
    run = partial(_product, x, weight, origins)
    shares, totals = run(fastest_tile(run, TILES, x, f"softmax {list(weight.shape)}"))
    tensors = x, weight, shares, origins, totals, targets, scale, losses, factors
    _softmax_finish[len(x),](*tensors, shares.stride(0), hidden, vocab, num_warps=1)
    return losses, shares, factors[:, None]


def softmax_wins(rows: int, spec: ModelSpec, device: torch.device) -> bool:
    """Whether these kernels beat cuBLAS followed by the cross-entropy kernel, in bf16 for a chunk of this many rows."""
    x, weight = (torch.randn(size, spec.hidden, dtype=torch.bfloat16, device=device) for size in (rows, spec.vocab))
    weight *= spec.hidden**-0.5
    rest = torch.randint(spec.vocab, (rows,), device=device), torch.ones((), device=device)
    works = {
        "fused": lambda: logit_gradients(x, weight, *rest),
        "separate": lambda: cross_entropy.to_gradient(x @ weight.T, *rest),
    }
    with torch.cuda.device(device):
        return fastest(works) == "fused"
