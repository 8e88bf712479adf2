"""RoPE in place in the merged QKV; backward, its inverse and the merge in one pass. See `layers.split_rotate`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...layers import split_heads
from ...spec import ModelSpec

TOKENS = 32


@triton.jit
def _rotate(
    source: tl.tensor, target: tl.tensor, cos: tl.tensor, sin: tl.tensor, angle: tl.tensor, inside: tl.tensor,
    SIGN: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    first, second = tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
    c, s = tl.load(cos + angle, inside), tl.load(sin + angle, inside) * SIGN
    tl.store(target, first * c - second * s, inside)
    tl.store(target + HALF, second * c + first * s, inside)


@triton.jit
def _rope_forward(
    qkv: tl.tensor, cos: tl.tensor, sin: tl.tensor, tokens: int, period: int,
    ROTATED: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0) % ROTATED
    token = tl.program_id(0) // ROTATED * TOKENS + tl.arange(0, TOKENS)[:, None]
    pair = tl.arange(0, BLOCK)[None, :]
    at = qkv + token.to(tl.int64) * WIDTH + head * 2 * HALF + pair
    _rotate(at, at, cos, sin, token % period * HALF + pair, (token < tokens) & (pair < HALF), 1.0, HALF)


@triton.jit
def _rope_backward(
    dq: tl.tensor, dk: tl.tensor, dv: tl.tensor, d_qkv: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    q_batch: int, q_token: int, q_head: int, k_batch: int, k_token: int, k_head: int,
    v_batch: int, v_token: int, v_head: int, tokens: int, length: int, period: int,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    every: tl.constexpr = HEADS + 2 * KV_HEADS
    head = (tl.program_id(0) % every).to(tl.int64)
    token = tl.program_id(0) // every * TOKENS + tl.arange(0, TOKENS)[:, None]
    pair = tl.arange(0, BLOCK)[None, :]
    inside, angle = (token < tokens) & (pair < HALF), token % period * HALF + pair
    batch, place = (token // length).to(tl.int64), (token % length).to(tl.int64)
    target = d_qkv + (token.to(tl.int64) * every + head) * 2 * HALF + pair
    if head < HEADS:
        _rotate(
            dq + batch * q_batch + place * q_token + head * q_head + pair, target, cos, sin, angle, inside, -1.0, HALF
        )
    elif head < HEADS + KV_HEADS:
        key = dk + batch * k_batch + place * k_token + (head - HEADS) * k_head + pair
        _rotate(key, target, cos, sin, angle, inside, -1.0, HALF)
    else:
        value = dv + batch * v_batch + place * v_token + (head - HEADS - KV_HEADS) * v_head + pair
        tl.store(target, tl.load(value, inside), inside)
        tl.store(target + HALF, tl.load(value + HALF, inside), inside)


def rotate_in_place(qkv: Tensor, cos: Tensor, sin: Tensor, spec: ModelSpec) -> Tensor:
    qkv = qkv.contiguous()  # [B, T, (H + 2 * KV) * D], rotated in fp32 by tables of [T, D / 2] or [B, T, D / 2]
    tokens, half, rotated = qkv.shape[0] * qkv.shape[1], spec.head_dim // 2, spec.heads + spec.kv_heads
    _rope_forward[triton.cdiv(tokens, TOKENS) * rotated,](
        qkv, cos, sin, tokens, cos.numel() // half, rotated, qkv.shape[2], half, TOKENS, triton.next_power_of_2(half)
    )
    return qkv


class _SplitRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, spec: ModelSpec) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        ctx.spec = spec
        return split_heads(rotate_in_place(qkv, cos, sin, spec), spec)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        (cos, sin), spec = ctx.saved_tensors, ctx.spec
        grads = [grad if grad.stride(-1) == 1 else grad.contiguous() for grad in incoming]  # [B, T, heads, D]
        batch, length = grads[0].shape[:2]
        d_qkv, half = grads[0].new_empty(batch, length, sum(spec.qkv_widths)), spec.head_dim // 2
        strides = [stride for grad in grads for stride in grad.stride()[:3]]
        sizes = batch * length, length, cos.numel() // half, spec.heads, spec.kv_heads, half
        _rope_backward[triton.cdiv(batch * length, TOKENS) * (spec.heads + 2 * spec.kv_heads),](
            *grads, d_qkv, cos, sin, *strides, *sizes, TOKENS, triton.next_power_of_2(half)
        )
        return d_qkv, None, None, None


def split_rotate(qkv: Tensor, cos: Tensor, sin: Tensor, spec: ModelSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Overwrites `qkv`, which nothing else may need afterwards."""
    return _SplitRotate.apply(qkv, cos, sin, spec)
