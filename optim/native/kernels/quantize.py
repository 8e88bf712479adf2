"""A matrix in fp8 with one scale, in both layouts: fp8 products want each operand contiguous along the sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

SWEEP, SWEEP_PROGRAMS = 8192, 1024
TILE = 128


@triton.jit
def _peaks(x: tl.tensor, peaks: tl.tensor, size: int, sweeps: int, BLOCK: tl.constexpr) -> None:
    peak = tl.zeros((BLOCK,), tl.float32)
    for sweep in range(sweeps):
        index = (tl.program_id(0).to(tl.int64) * sweeps + sweep) * BLOCK + tl.arange(0, BLOCK)
        peak = tl.maximum(peak, tl.abs(tl.load(x + index, index < size, 0.0).to(tl.float32)))
    tl.store(peaks + tl.program_id(0), tl.max(peak))


@triton.jit
def _cast(
    x: tl.tensor, peaks: tl.tensor, by_rows: tl.tensor, by_columns: tl.tensor, scale_at: tl.tensor,
    rows: int, columns: int, peak_count: int, LARGEST: tl.constexpr, PEAKS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(columns, TILE)
    row = (tl.program_id(0) // across).to(tl.int64) * TILE + tl.arange(0, TILE)
    column = (tl.program_id(0) % across).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside, index = (row[:, None] < rows) & (column[None, :] < columns), row[:, None] * columns + column[None, :]
    values = tl.load(x + index, inside, 0.0).to(tl.float32)
    peak = tl.max(tl.load(peaks + tl.arange(0, PEAKS), tl.arange(0, PEAKS) < peak_count, 0.0))
    scale = tl.maximum(peak, 1e-30) / LARGEST
    if tl.program_id(0) == 0:
        tl.store(scale_at, scale)
    small = (values * (1 / scale)).to(by_rows.dtype.element_ty)
    tl.store(by_rows + index, small, inside)
    turned = (column[:, None] < columns) & (row[None, :] < rows)
    tl.store(by_columns + column[:, None] * rows + row[None, :], tl.trans(small), turned)


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """`x / scale` in `dtype`, its contiguous transpose, and the scale, which maps the largest value to the largest."""
    x = x.contiguous()
    rows, columns = x.shape
    sweeps = triton.cdiv(x.numel(), SWEEP * SWEEP_PROGRAMS)
    peaks = torch.empty(triton.cdiv(x.numel(), SWEEP * sweeps), device=x.device)
    _peaks[len(peaks),](x, peaks, x.numel(), sweeps, SWEEP, num_warps=8)
    by_rows, by_columns = x.new_empty(rows, columns, dtype=dtype), x.new_empty(columns, rows, dtype=dtype)
    scale = peaks.new_empty(())
    sizes = rows, columns, len(peaks), torch.finfo(dtype).max, SWEEP_PROGRAMS, TILE
    _cast[triton.cdiv(rows, TILE) * triton.cdiv(columns, TILE),](
        x, peaks, by_rows, by_columns, scale, *sizes, num_warps=8
    )
    return by_rows, by_columns, scale
