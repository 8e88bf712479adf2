"""What the matrix products with an epilogue share: their tiles, the order of those, and the launch.

The kernels move tiles through tensor descriptors, which Triton turns into the copy engine where there is one and into
ordinary loads elsewhere.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


class Tile(NamedTuple):
    rows: int
    columns: int
    inner: int
    warps: int
    stages: int
    resident: int = 0
    """Programs on each multiprocessor, which load their next tile during an epilogue. 0 is a program for each tile."""
    parts: int = 1
    """An epilogue takes the tile in so many turns. From Triton 3.7, a whole one can take every register there is."""


@triton.jit
def tile_count(rows: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.cdiv(rows, ROWS) * ((WIDTH + COLUMNS - 1) // COLUMNS)


@triton.jit
def corner(
    tile: int, rows: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tuple:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    down, right = tl.swizzle2d(tile // across, tile % across, tl.cdiv(rows, ROWS), across, GROUP)
    return down * ROWS, right * COLUMNS


def tiled(x: Tensor, *block: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, list(block))


def launch(kernel: triton.JITFunction, tensors: list[Any], x: Tensor, width: int, tile: Tile, group: int = 8) -> None:
    """For the product of `x` with a weight of `width` outputs.

    Programs that run together share `group` tiles of rows, so that both operands stay in the L2 cache.
    """
    programs = triton.cdiv(len(x), tile.rows) * triton.cdiv(width, tile.columns)
    if tile.resident:
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
        programs = min(programs, tile.resident * processors)
    sizes = *x.shape, width, tile.rows, tile.columns, tile.inner, group, tile.resident > 0
    kernel[programs,](*tensors, *sizes, num_warps=tile.warps, num_stages=tile.stages)
