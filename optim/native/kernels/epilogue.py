"""SwiGLU in the epilogue of the product beside it, so that the product's result is never read back.

The kernels move tiles through tensor descriptors, which Triton turns into the copy engine where there is one and into
ordinary loads elsewhere.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...spec import ModelSpec
from ..choose import device_seconds
from . import activation
from .activation import activate, differentiate
from .tiles import fastest_tile


class Tile(NamedTuple):
    rows: int
    columns: int
    inner: int
    warps: int
    stages: int


# The first of each fits the 99 KB of shared memory that an RTX 40 or 50 card gives a block.
FORWARD_TILES = Tile(64, 64, 64, 4, 3), Tile(128, 64, 64, 4, 3), Tile(128, 128, 64, 8, 4)
BACKWARD_TILES = Tile(64, 64, 64, 4, 3), Tile(64, 128, 64, 4, 3), Tile(128, 128, 64, 8, 3)
# Programs that run together share this many tiles of rows, so that both operands stay in the L2 cache.
GROUP = 8


@triton.jit
def _corner(rows: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0)
    down, right = tl.swizzle2d(tile // across, tile % across, tl.cdiv(rows, ROWS), across, GROUP)
    return down * ROWS, right * COLUMNS


@triton.jit
def _gate_up_forward(
    x: tl.tensor, weights: tl.tensor, gates: tl.tensor, ups: tl.tensor, active: tl.tensor,
    rows: int, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INNER: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    row, column = _corner(rows, WIDTH, ROWS, COLUMNS, GROUP)
    # One product for a tile of gates and its ups: two of half the width would each read `x` from shared memory.
    both = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
    for inner in range(0, HIDDEN, INNER):
        w = weights.load([0, column, inner]).reshape(2 * COLUMNS, INNER)
        both = tl.dot(x.load([row, inner]), w.T, both, input_precision="ieee")
    gate, up = both.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
    gates.store([row, column], gate.to(gates.dtype))
    ups.store([row, column], up.to(ups.dtype))
    active.store([row, column], activate(gate, up).to(active.dtype))


@triton.jit
def _down_backward(
    dy: tl.tensor, w_down: tl.tensor, gate_up: tl.tensor, d_gate_up: tl.tensor,
    rows: int, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INNER: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Ordinary loads serve this epilogue better than descriptors, which cost it shared memory and so occupancy."""
    row, column = _corner(rows, WIDTH, ROWS, COLUMNS, GROUP)
    d_active = tl.zeros((ROWS, COLUMNS), tl.float32)
    for inner in range(0, HIDDEN, INNER):
        d_active = tl.dot(dy.load([row, inner]), w_down.load([inner, column]), d_active, input_precision="ieee")
    down, right = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    at, inside = down.to(tl.int64) * 2 * WIDTH + right, (down < rows) & (right < WIDTH)
    gate, up = tl.load(gate_up + at, inside).to(tl.float32), tl.load(gate_up + at + WIDTH, inside).to(tl.float32)
    d_gate, d_up = differentiate(d_active.to(gate_up.dtype.element_ty).to(tl.float32), gate, up)
    tl.store(d_gate_up + at, d_gate, inside)
    tl.store(d_gate_up + at + WIDTH, d_up, inside)


def forward(x: Tensor, weight: Tensor, tile: Tile | None = None) -> tuple[Tensor, Tensor]:
    """x @ weight.T, which is the merged gates and ups, and their activation."""
    tile = tile or fastest_tile(partial(forward, x, weight), FORWARD_TILES, x, ("gate_up", weight.shape))
    gate_up, active = x.new_empty(len(x), len(weight)), x.new_empty(len(x), len(weight) // 2)
    inputs = _tiled([x], tile.rows, tile.inner) + _tiled([weight.unflatten(0, (2, -1))], 2, tile.columns, tile.inner)
    _launch(
        _gate_up_forward,
        inputs + _tiled([*gate_up.chunk(2, 1), active], tile.rows, tile.columns),
        x,
        active.shape[1],
        tile,
    )
    return gate_up, active


def backward(dy: Tensor, weight: Tensor, gate_up: Tensor, tile: Tile | None = None) -> Tensor:
    """The gradient of `gate_up`, from that of the down projection's output and that projection's weight."""
    tile = tile or fastest_tile(partial(backward, dy, weight, gate_up), BACKWARD_TILES, dy, ("down", weight.shape))
    d_gate_up = torch.empty_like(gate_up)
    inputs = _tiled([dy], tile.rows, tile.inner) + _tiled([weight], tile.inner, tile.columns)
    _launch(_down_backward, [*inputs, gate_up, d_gate_up], dy, weight.shape[1], tile)
    return d_gate_up


def epilogue_wins(rows: int, spec: ModelSpec, device: torch.device) -> bool:
    """Whether these kernels beat cuBLAS followed by the separate activation, in bf16 at this shape."""
    shapes = (rows, spec.hidden), (2 * spec.feed_forward, spec.hidden), (spec.hidden, spec.feed_forward)
    x, w_gate_up, w_down = (torch.randn(shape, dtype=torch.bfloat16, device=device) / 4 for shape in shapes)

    def separate() -> None:
        gate_up = x @ w_gate_up.T
        activation.forward(gate_up)
        activation.backward(x @ w_down, gate_up)

    with torch.cuda.device(device):
        return device_seconds(lambda: backward(x, w_down, forward(x, w_gate_up)[0])) < device_seconds(separate)


def _tiled(tensors: list[Tensor], *block: int) -> list[TensorDescriptor]:
    return [TensorDescriptor.from_tensor(tensor, list(block)) for tensor in tensors]


def _launch(kernel: triton.JITFunction, tensors: list[Any], x: Tensor, width: int, tile: Tile) -> None:
    tiles = triton.cdiv(len(x), tile.rows) * triton.cdiv(width, tile.columns)
    kernel[tiles,](*tensors, *x.shape, width, *tile[:3], GROUP, num_warps=tile.warps, num_stages=tile.stages)
