"""silu(gate) * up and its gradient, over a merged [rows, 2 * width] of gates and ups. Computed in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))  # two instructions, where a division takes several more
    return root * root


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * _sigmoid(gate) * up


@triton.jit
def differentiate(d_active: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    sigmoid = _sigmoid(gate)
    silu = gate * sigmoid
    return d_active * up * (sigmoid + silu * (1 - sigmoid)), d_active * silu


@triton.jit
def off_zero(gate: tl.tensor) -> tl.tensor:
    """Never quite zero, so that it can be divided out. bf16 holds so small an activation, and no sum notices it."""
    return tl.where(tl.abs(gate) < 1e-12, 1e-12, gate)


@triton.jit
def differentiate_without_up(d_active: tl.tensor, gate: tl.tensor, active: tl.tensor) -> tl.tuple:
    """up * silu'(gate) is active * silu'(gate) / silu(gate), and that ratio is 1 / gate + 1 - sigmoid(gate)."""
    sigmoid, root = _sigmoid(gate), tl.rsqrt(gate * gate)
    return d_active * (active * (gate * root * root + 1 - sigmoid)), d_active * gate * sigmoid


@triton.jit
def _swiglu_forward(gate_up: tl.tensor, active: tl.tensor, size: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, at = index < size, index // WIDTH * 2 * WIDTH + index % WIDTH
    gate, up = tl.load(gate_up + at, inside).to(tl.float32), tl.load(gate_up + at + WIDTH, inside).to(tl.float32)
    if active is None:
        tl.store(gate_up + at + WIDTH, activate(off_zero(gate), up), inside)
    else:
        tl.store(active + index, activate(gate, up), inside)


@triton.jit
def _swiglu_backward(
    d_active: tl.tensor, gate_up: tl.tensor, d_gate_up: tl.tensor, size: int,
    WIDTH: tl.constexpr, LEAN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, at = index < size, index // WIDTH * 2 * WIDTH + index % WIDTH
    gate, other = tl.load(gate_up + at, inside).to(tl.float32), tl.load(gate_up + at + WIDTH, inside).to(tl.float32)
    incoming = tl.load(d_active + index, inside).to(tl.float32)
    if LEAN:
        d_gate, d_up = differentiate_without_up(incoming, off_zero(gate), other)
    else:
        d_gate, d_up = differentiate(incoming, gate, other)
    tl.store(d_gate_up + at, d_gate, inside)
    tl.store(d_gate_up + at + WIDTH, d_up, inside)


def forward(gate_up: Tensor, lean: bool = False) -> Tensor:
    """With `lean` the result takes the place of the ups, which `backward` can then do without."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    active = gate_up[:, width:] if lean else gate_up.new_empty(rows, width)
    _swiglu_forward[triton.cdiv(rows * width, BLOCK),](
        gate_up, None if lean else active, rows * width, width, BLOCK, num_warps=8
    )
    return active


def backward(d_active: Tensor, gate_up: Tensor, lean: bool = False) -> Tensor:
    d_gate_up, size = torch.empty_like(gate_up), d_active.numel()
    _swiglu_backward[triton.cdiv(size, BLOCK),](
        d_active, gate_up, d_gate_up, size, d_active.shape[1], lean, BLOCK, num_warps=8
    )
    return d_gate_up
