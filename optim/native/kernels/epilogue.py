"""SwiGLU in the epilogue of the product beside it, so that the product's result is never read back.

The kernels move tiles through tensor descriptors, which Triton turns into the copy engine where there is one and into
ordinary loads elsewhere.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...spec import ModelSpec
from ..choose import device_seconds
from . import activation
from .activation import activate, differentiate


class Tile(NamedTuple):
    rows: int
    columns: int
    inner: int
    warps: int
    stages: int


# The first of each fits the 99 KB of shared memory that an RTX 40 or 50 card gives a block. Tiles that a device has
# no room for are passed over.
FORWARD_TILES = Tile(64, 64, 64, 4, 3), Tile(128, 64, 64, 4, 3), Tile(128, 128, 64, 8, 3)
BACKWARD_TILES = Tile(64, 64, 64, 4, 3), Tile(64, 128, 64, 4, 3), Tile(128, 128, 64, 8, 3)
# Programs that run together share this many tiles of rows, so that both operands stay in the L2 cache.
GROUP = 8
_chosen: dict[tuple[object, ...], Tile] = {}


@triton.jit
def _corner(rows: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0)
    down, right = tl.swizzle2d(tile // across, tile % across, tl.cdiv(rows, ROWS), across, GROUP)
    return down * ROWS, right * COLUMNS


@triton.jit
def _gate_up_forward(
    x: tl.tensor, w_gate: tl.tensor, w_up: tl.tensor, gates: tl.tensor, ups: tl.tensor, active: tl.tensor,
    rows: int, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INNER: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    row, column = _corner(rows, WIDTH, ROWS, COLUMNS, GROUP)
    gate, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for inner in range(0, HIDDEN, INNER):
        a = x.load([row, inner])
        gate = tl.dot(a, w_gate.load([column, inner]).T, gate, input_precision="ieee")
        up = tl.dot(a, w_up.load([column, inner]).T, up, input_precision="ieee")
    gates.store([row, column], gate.to(gates.dtype))
    ups.store([row, column], up.to(ups.dtype))
    active.store([row, column], activate(gate, up).to(active.dtype))


@triton.jit
def _down_backward(
    dy: tl.tensor, w_down: tl.tensor, gates: tl.tensor, ups: tl.tensor, d_gates: tl.tensor, d_ups: tl.tensor,
    rows: int, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, INNER: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    row, column = _corner(rows, WIDTH, ROWS, COLUMNS, GROUP)
    d_active = tl.zeros((ROWS, COLUMNS), tl.float32)
    for inner in range(0, HIDDEN, INNER):
        d_active = tl.dot(dy.load([row, inner]), w_down.load([inner, column]), d_active, input_precision="ieee")
    gate, up = gates.load([row, column]).to(tl.float32), ups.load([row, column]).to(tl.float32)
    d_gate, d_up = differentiate(d_active, gate, up)
    d_gates.store([row, column], d_gate.to(d_gates.dtype))
    d_ups.store([row, column], d_up.to(d_ups.dtype))


def forward(x: Tensor, weight: Tensor, tile: Tile | None = None) -> tuple[Tensor, Tensor]:
    """x @ weight.T, which is the merged gates and ups, and their activation."""
    tile = tile or _fastest(partial(forward, x, weight), FORWARD_TILES, x, weight)
    gate_up, active = x.new_empty(len(x), len(weight)), x.new_empty(len(x), len(weight) // 2)
    inputs = _tiled([x], tile.rows, tile.inner) + _tiled(weight.chunk(2), tile.columns, tile.inner)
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
    tile = tile or _fastest(partial(backward, dy, weight, gate_up), BACKWARD_TILES, dy, weight)
    d_gate_up = torch.empty_like(gate_up)
    inputs = _tiled([dy], tile.rows, tile.inner) + _tiled([weight], tile.inner, tile.columns)
    halves = _tiled([*gate_up.chunk(2, 1), *d_gate_up.chunk(2, 1)], tile.rows, tile.columns)
    _launch(_down_backward, inputs + halves, dy, weight.shape[1], tile)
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


def _tiled(tensors: list[Tensor] | tuple[Tensor, ...], rows: int, columns: int) -> list[TensorDescriptor]:
    return [TensorDescriptor.from_tensor(tensor, [rows, columns]) for tensor in tensors]


def _launch(kernel: triton.JITFunction, tensors: list[TensorDescriptor], x: Tensor, width: int, tile: Tile) -> None:
    tiles = triton.cdiv(len(x), tile.rows) * triton.cdiv(width, tile.columns)
    kernel[tiles,](*tensors, *x.shape, width, *tile[:3], GROUP, num_warps=tile.warps, num_stages=tile.stages)


def _fastest(run: Callable[[Tile], object], tiles: tuple[Tile, ...], x: Tensor, weight: Tensor) -> Tile:
    if not x.is_cuda:
        return tiles[0]
    key = tiles, x.device, x.dtype, len(x).bit_length(), weight.shape
    if key not in _chosen:
        seconds = {}
        for tile in tiles:
            try:
                seconds[tile] = device_seconds(partial(run, tile))
            except triton.OutOfResources:
                continue
        _chosen[key] = min(seconds, key=seconds.__getitem__, default=tiles[0])
    return _chosen[key]
