"""Causal grouped attention over the merged QKV, with RoPE's backward pass in the epilogues.

The reference is `layers.attention`. The backward pass is two kernels that each own their output, so it needs no
atomics, no fp32 buffer, and no passes afterwards to sum over heads, cast, rotate or merge.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ... import layers
from ...spec import ModelSpec
from ..choose import fastest, under_backends
from .attention_programs import attention_forward, attention_keys, attention_queries
from .rope import rotate_in_place, split_rotate
from .tiled_product import tiled
from .tiles import fastest_tile


class Tile(NamedTuple):
    own: int
    """The tokens whose output a program writes."""
    step: int
    """The tokens of the other side that it takes at a time."""
    warps: int
    stages: int


# The first of each fits the 99 KB of shared memory that an RTX 40 or 50 card gives a block.
FORWARD_TILES = Tile(64, 64, 4, 2), Tile(64, 128, 4, 2), Tile(128, 64, 4, 3)
QUERY_TILES = Tile(64, 32, 4, 2), Tile(64, 64, 4, 2), Tile(64, 128, 4, 2)
KEY_TILES = Tile(64, 32, 4, 2), Tile(64, 64, 4, 3)


def _tiled(x: Tensor, tokens: int, spec: ModelSpec) -> TensorDescriptor:
    return tiled(x.flatten(0, 1), tokens, spec.head_dim)


def _in_rows(statistic: Tensor, tokens: int) -> TensorDescriptor:
    rows, missing = statistic.flatten(0, 1), -statistic.shape[2] % 4  # a descriptor's rows start on 16 bytes
    return tiled(F.pad(rows, (0, missing)) if missing else rows, 1, tokens)


def _constants(spec: ModelSpec, tile: Tile) -> dict[str, float]:
    shape = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "DIM": spec.head_dim, "OWN": tile.own, "STEP": tile.step}
    scale = spec.head_dim**-0.5 / math.log(2)  # for powers of two
    return {"SCALE": scale, **shape, "num_warps": tile.warps, "num_stages": tile.stages}


def forward(qkv: Tensor, starts: Tensor | None, spec: ModelSpec, tile: Tile) -> tuple[Tensor, Tensor]:
    """out [B, T, H * D] in qkv's dtype, and lse [B, H, T] in base 2: fp32, because the backward pass subtracts it."""
    batch, length, _ = qkv.shape
    out = qkv.new_empty(batch, length, spec.qkv_widths[0])
    lse = torch.empty(batch, spec.heads, length, device=qkv.device)
    attention_forward[spec.heads, triton.cdiv(length, tile.own), batch](
        _tiled(qkv, tile.own, spec), _tiled(qkv, tile.step, spec), out, lse, starts, length,
        **_constants(spec, tile),
    )  # fmt: skip
    return out, lse


class Saved(NamedTuple):
    qkv: Tensor  # [B, T, (H + 2 * KV) * D], after RoPE
    out: Tensor
    lse: Tensor
    cos: Tensor  # [T, D / 2] fp32, or [B, T, D / 2] for packed documents
    sin: Tensor
    starts: Tensor | None  # [B, T] int32
    ends: Tensor | None


def query_gradients(saved: Saved, d_out: Tensor, delta: Tensor, d_qkv: Tensor, spec: ModelSpec, tile: Tile) -> None:
    batch, length, _ = d_qkv.shape
    attention_queries[spec.heads, triton.cdiv(length, tile.own), batch](
        _tiled(saved.qkv, tile.own, spec), _tiled(saved.qkv, tile.step, spec),
        _tiled(saved.out, tile.own, spec), _tiled(d_out, tile.own, spec), saved.lse, delta,
        d_qkv, saved.cos, saved.sin, saved.starts, length, saved.cos.shape[:-1].numel(), **_constants(spec, tile),
    )  # fmt: skip


def key_gradients(saved: Saved, d_out: Tensor, delta: Tensor, d_qkv: Tensor, spec: ModelSpec, tile: Tile) -> None:
    batch, length, _ = d_qkv.shape
    attention_keys[spec.kv_heads, batch, triton.cdiv(length, tile.own)](
        _tiled(saved.qkv, tile.own, spec), _tiled(saved.qkv, tile.step, spec),
        _tiled(d_out, tile.step, spec), _in_rows(saved.lse, tile.step), _in_rows(delta, tile.step),
        d_qkv, saved.cos, saved.sin, saved.ends, length, saved.cos.shape[:-1].numel(),
        **_constants(spec, tile), RAGGED=length % tile.step != 0,
    )  # fmt: skip


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, bounds: Tensor | None, spec: ModelSpec) -> Tensor:
        qkv = rotate_in_place(qkv, cos, sin, spec)
        starts, ends = (None, None) if bounds is None else bounds
        ctx.spec, ctx.problem = (
            spec,
            f"{spec.qkv_widths} length<2^{qkv.shape[1].bit_length()} packed={bounds is not None}",
        )
        run = partial(forward, qkv, starts, spec)
        out, lse = run(fastest_tile(run, FORWARD_TILES, qkv, f"attention {ctx.problem}"))
        ctx.save_for_backward(qkv, out, lse, cos, sin, starts, ends)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved = Saved(*ctx.saved_tensors)
        delta, d_qkv = torch.empty_like(saved.lse), torch.empty_like(saved.qkv)
        for launch, tiles in ((query_gradients, QUERY_TILES), (key_gradients, KEY_TILES)):
            run = partial(launch, saved, d_out.contiguous(), delta, d_qkv, ctx.spec)
            run(fastest_tile(run, tiles, d_qkv, f"{launch.__name__} {ctx.problem}"))
        return d_qkv, None, None, None, None


def attention(qkv: Tensor, cos: Tensor, sin: Tensor, bounds: Tensor | None, spec: ModelSpec) -> Tensor:
    """Overwrites `qkv`. With `bounds`, from `document_bounds`, tiles that lie between documents are never visited."""
    return _Attention.apply(qkv, cos, sin, bounds, spec)


def document_bounds(positions: Tensor) -> Tensor:
    """[2, batch, length]: where each token's document starts, and where it ends."""
    index = torch.arange(positions.shape[1], device=positions.device).repeat(len(positions), 1)
    starts = index - positions
    return torch.stack([starts, torch.searchsorted(starts, index, right=True)]).int()


def attention_wins(shape: tuple[int, int], spec: ModelSpec, device: torch.device) -> bool:
    """Whether these kernels beat torch's attention between the RoPE kernels, in bf16 at this shape."""
    qkv = torch.randn(*shape, sum(spec.qkv_widths), dtype=torch.bfloat16, device=device, requires_grad=True)
    angles = torch.randn(shape[1], spec.head_dim // 2, device=device)
    inputs, d_out = (qkv, angles.cos(), angles.sin(), None, spec), torch.randn_like(qkv[..., : spec.qkv_widths[0]])
    with torch.cuda.device(device):
        theirs = under_backends(lambda: torch.autograd.grad(layers.attention(*inputs, split_rotate), qkv, d_out))
        return fastest({"ours": lambda: torch.autograd.grad(attention(*inputs), qkv, d_out), **theirs}) == "ours"
