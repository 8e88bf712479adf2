"""Both gradients of an adapter in one launch. The reference is `AdapterProducts`.

Each is a thin matrix times a wide one, summed over all tokens. cuBLAS splits that sum and adds it up in a second
launch, and the zeros between the parts of a merged B would take a third.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...frozen import Adapter
from ..adapters import AdapterProducts
from ..products import gradient_of

COLUMNS, MOST_RANK = 64, 128
SHARED_BYTES, MOST_STAGES = 96 * 1024, 4


@triton.jit
def _add_columns(
    wide: tl.tensor, stride: int, thin: tl.tensor, gradient: tl.tensor, mask: tl.tensor, block: int, rows: int,
    WIDTH: tl.constexpr, RANK: tl.constexpr, TRANSPOSED: tl.constexpr, FRESH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    """One block of wide.T @ thin."""
    column, rank = block * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANKS)[None, :]
    total = tl.zeros((COLUMNS, RANKS), tl.float32)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        left = tl.load(wide + row.to(tl.int64) * stride + column[None, :], (row < rows) & (column[None, :] < WIDTH), 0)
        right = tl.load(thin + row * RANK + rank, (row < rows) & (rank < RANK), 0)
        total = tl.dot(left.T, right, total, input_precision="ieee")
    at = rank * WIDTH + column[:, None] if TRANSPOSED else column[:, None] * RANK + rank
    inside = (column[:, None] < WIDTH) & (rank < RANK)
    if not FRESH:
        total += tl.load(gradient + at, inside)
    if mask is not None:
        total = tl.where(tl.load(mask + at, inside), total, 0.0)
    tl.store(gradient + at, total, inside)


@triton.jit
def _adapter_gradients(
    x: tl.tensor, x_stride: int, d_low: tl.tensor, d_a: tl.tensor,
    dy: tl.tensor, dy_stride: int, low: tl.tensor, d_b: tl.tensor, mask: tl.tensor, rows: int,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, RANK: tl.constexpr, A_FRESH: tl.constexpr, B_FRESH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    block, of_b = tl.program_id(0), (OUTPUTS + COLUMNS - 1) // COLUMNS
    if block < of_b:
        _add_columns(dy, dy_stride, low, d_b, mask, block, rows, OUTPUTS, RANK, False, B_FRESH, ROWS, COLUMNS, RANKS)
    else:
        block -= of_b
        _add_columns(x, x_stride, d_low, d_a, None, block, rows, INPUTS, RANK, True, A_FRESH, ROWS, COLUMNS, RANKS)


class KernelAdapterProducts(AdapterProducts):
    def add_adapter_gradients(self, adapter: Adapter, x: Tensor, low: Tensor, dy: Tensor, d_low: Tensor) -> None:
        (rows, inputs), outputs, rank = x.shape, dy.shape[1], low.shape[1]
        if rank > MOST_RANK or x.stride(1) != 1 or dy.stride(1) != 1:
            return super().add_adapter_gradients(adapter, x, low, dy, d_low)
        (d_a, a_fresh), (d_b, b_fresh) = gradient_of(adapter.a), gradient_of(adapter.b)
        ranks = triton.next_power_of_2(rank)
        row_bytes = (COLUMNS + ranks) * x.element_size()
        step = 128 if row_bytes <= 256 else 32
        _adapter_gradients[triton.cdiv(inputs, COLUMNS) + triton.cdiv(outputs, COLUMNS),](
            *(x, x.stride(0), d_low, d_a, dy, dy.stride(0), low, d_b, adapter.mask, rows),
            *(inputs, outputs, rank, a_fresh, b_fresh, step, COLUMNS, ranks),
            num_stages=min(SHARED_BYTES // (step * row_bytes), MOST_STAGES),
        )
