"""A layer's element-wise work for a CPU, each part with its backward pass written out. The references are in `layers`.

A micro-batch is so small that an operation costs about as much to dispatch and record as to run. These take fewer
operations than autograd does, and keep less for the backward pass.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers import Matrix, Ops, attention, split_heads
from ..native.products import Products
from ..spec import ModelSpec


def written_out(ops: Ops, products: Products) -> Ops:
    """For fp32. Weight gradients go through `products`, and not through autograd."""
    return replace(
        ops,
        add_norm=partial(add_norm, products=products),
        attention=partial(attention, split=_SplitRotate.apply),
        swiglu=partial(swiglu, products=products),
    )


def add_norm(
    stream: Tensor, branch: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, products: Products
) -> tuple[Tensor, Tensor]:
    if branch is not None:
        stream = stream + branch
    return stream, _Norm.apply(stream, weight, eps, products)


def swiglu(x: Tensor, gate_up: Matrix, down: Matrix, products: Products) -> Tensor:
    return _SwiGLU.apply(x, gate_up, down, products)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, products: Products) -> Tensor:
        rstd = (x * x).mean(-1, keepdim=True).add_(eps).rsqrt_()
        x_hat = x * rstd
        ctx.save_for_backward(x_hat, rstd)
        ctx.weight, ctx.products = weight, products
        return x_hat * weight

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        (x_hat, rstd), weight = ctx.saved_tensors, ctx.weight
        both = dy * x_hat
        ctx.products.add_rows(weight, both.flatten(0, -2))
        along = (both @ weight).unsqueeze(-1)
        return (dy * weight).addcmul_(x_hat, along, value=-1 / len(weight)).mul_(rstd), None, None, None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, spec: ModelSpec, sign: int) -> Tensor:
    """A copy of [batch, length, q + k + v heads, head_dim]. Queries and keys lie side by side, and turn together."""
    out, count = heads.clone(), spec.heads + spec.kv_heads
    (first, second), (out_first, out_second) = (x[:, :, :count].chunk(2, dim=-1) for x in (heads, out))
    out_first.mul_(cos).addcmul_(second, sin, value=-sign)
    out_second.mul_(cos).addcmul_(first, sin, value=sign)
    return out


class _SplitRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, spec: ModelSpec) -> tuple[Tensor, ...]:
        cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
        ctx.turn = partial(_rotated, cos=cos, sin=sin, spec=spec)
        return split_heads(ctx.turn(qkv.unflatten(-1, (-1, spec.head_dim)), sign=1).flatten(-2), spec)

    @staticmethod
    def backward(ctx: Any, *parts: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.turn(torch.cat(parts, dim=-2), sign=-1).flatten(-2), None, None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Matrix, down: Matrix, products: Products) -> Tensor:
        merged, first = products.forward(x.flatten(0, -2), gate_up)
        gate, up = merged.chunk(2, dim=-1)
        y, second = products.forward(F.silu(gate).mul_(up), down)
        ctx.save_for_backward(merged, *first, *second)
        ctx.parts = gate_up, down, products
        return y.view_as(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        (gate_up, down, products), (merged, *saved) = ctx.parts, ctx.saved_tensors
        d_active, d_merged = products.backward(dy.flatten(0, -2), saved[4:], down), torch.empty_like(merged)
        (gate, up), (d_gate, d_up) = merged.chunk(2, dim=-1), d_merged.chunk(2, dim=-1)
        torch.mul(d_active, F.silu(gate), out=d_up)
        torch.ops.aten.silu_backward.grad_input(d_active.mul_(up), gate, grad_input=d_gate)
        return products.backward(d_merged, saved[:4], gate_up).view_as(dy), None, None, None
