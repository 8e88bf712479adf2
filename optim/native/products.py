"""Matrix products whose weight gradient goes straight into its place: no cast, no copy, no separate sum."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers import Matrix
from .aside import Aside


class Operand(NamedTuple):
    """[rows, inner], to be multiplied along `inner`. An fp8 operand's values are `data * scale`."""

    data: Tensor
    scale: Tensor | None = None


Operands = tuple[Operand, Operand]
"""A matrix and its transpose."""
Saved = tuple[Tensor | None, ...]
"""The four tensors that a layer's backward pass needs."""
LowRank = tuple[Tensor, Tensor] | None
"""The two factors of an adapter's product, which is added to the layer's own. The second lies as the weight does."""


def both_ways(by_rows: Tensor, by_columns: Tensor, scale: Tensor) -> Operands:
    return Operand(by_rows, scale), Operand(by_columns, scale)


def working(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return matrix.cast(dtype).detach() if matrix.working is None else matrix.working


def gradient_of(matrix: Matrix) -> tuple[Tensor, bool]:
    """The weight's gradient, and whether it is new. A new one holds stale values, which must be overwritten.

    A slot may be bf16, which serves for one product. Sums are fp32.
    """
    weight, dtype = matrix.near, matrix.weight.dtype
    fresh = weight.grad is None
    if weight.grad is None:
        weight.grad = matrix.blank_gradient()
    elif weight.grad.dtype != dtype:
        weight.grad = weight.grad.to(dtype)
    return weight.grad, fresh


def multiply(a: Operand, b: Operand, bias: Tensor | None = None, room: Tensor | None = None) -> Tensor:
    """a @ b.T + bias, which may take the first rows of `room`."""
    if a.scale is None or b.scale is None:
        if room is not None:
            return F.linear(a.data, b.data, bias, out=room[: len(a.data)])  # type: ignore[call-arg]
        return F.linear(a.data, b.data, bias)
    # Fast accumulation is accurate enough for activations, whose two operands are both e4m3, and not for gradients.
    fast = a.data.dtype == b.data.dtype
    return torch._scaled_mm(a.data, b.data.T, a.scale, b.scale, bias, out_dtype=torch.bfloat16, use_fast_accum=fast)


def accumulate(matrix: Matrix, a: Operand, b: Operand) -> None:
    """Add a @ b.T to the matrix's gradient."""
    gradient, fresh = gradient_of(matrix)
    if a.scale is not None and b.scale is not None:
        out = gradient if fresh else torch.empty_like(gradient)
        torch._scaled_mm(a.data, b.data.T, a.scale, b.scale, out_dtype=out.dtype, out=out)
        if not fresh:
            gradient += out
    elif a.data.dtype == gradient.dtype:
        gradient.addmm_(a.data, b.data.T, beta=0 if fresh else 1)
    elif gradient.is_cuda:
        torch.addmm(gradient, a.data, b.data.T, torch.float32, beta=0 if fresh else 1, out=gradient)
    elif fresh:  # a CPU has no bf16 product with an fp32 result
        gradient.copy_(a.data @ b.data.T)
    else:
        gradient += a.data @ b.data.T


class Products:
    """The three products of a linear layer, in the inputs' precision or in tensor-wise scaled fp8.

    With `overlap`, weight gradients run on a second stream, beside the rest of the backward pass, which does not
    depend on them. Call `join` before reading them. Weights' gradient hooks do not fire.
    """

    def __init__(self, fp8: bool = False, overlap: bool = False) -> None:
        self.fp8 = fp8
        self._aside, self._settling = Aside(overlap), Aside(overlap)  # a gradient that leaves holds up no product

    def multiply(self, a: Operand, b: Operand, bias: Tensor | None = None, room: Tensor | None = None) -> Tensor:
        return multiply(a, b, bias, room)

    def accumulate(self, matrix: Matrix, a: Operand, b: Operand) -> None:
        accumulate(matrix, a, b)

    def operands(self, x: Tensor, gradient: bool = False, amax: Tensor | None = None) -> Operands:
        """`amax` bounds the magnitudes in `x`, where that is known."""
        if not self.fp8:
            return Operand(x), Operand(x.T)
        from .kernels.fp8.quantize import quantize

        return both_ways(*quantize(x, torch.float8_e5m2 if gradient else torch.float8_e4m3fn, amax))

    def forward(self, x: Tensor, matrix: Matrix) -> tuple[Tensor, Saved]:
        """The layer's output for x of [rows, inputs]."""
        product, saved = self.prepare(x, matrix)
        return product(), saved

    def prepare(self, x: Tensor, matrix: Matrix) -> tuple[Callable[[], Tensor], Saved]:
        """`forward`, with a function in place of the output. What is saved does not depend on it."""
        return self.prepare_from(self.operands(x), matrix, x.dtype)

    def prepare_from(self, x: Operands, matrix: Matrix, dtype: torch.dtype) -> tuple[Callable[[], Tensor], Saved]:
        (x_rows, x_columns), (w_rows, w_columns) = x, self.operands(working(matrix, dtype))
        bias = None if matrix.bias is None else matrix.bias.to(dtype)
        return partial(self.multiply, x_rows, w_rows, bias), (*x_columns, *w_columns)

    def backward(self, dy: Tensor, saved: Sequence[Any], matrix: Matrix) -> Tensor:
        """Adds to the layer's own gradients, and returns its input's."""
        if matrix.bias is not None:
            self.add_rows(matrix.bias, dy)
        return self.backward_from(self.operands(dy, gradient=True), saved, matrix)

    def backward_from(self, dy: Operands, saved: Sequence[Any], matrix: Matrix) -> Tensor:
        """Leaves out the bias."""
        dy_rows, dy_columns = dy
        self.add_gradient(matrix, dy_columns, Operand(*saved[:2]))
        return self.multiply(dy_rows, Operand(*saved[2:]))

    def factors(self, x: Tensor, matrix: Matrix) -> tuple[Tensor, LowRank, Saved]:
        """`forward` for a kernel that multiplies by the weight itself. Not in fp8."""
        weight = working(matrix, x.dtype)
        return weight, None, (*Operand(x.T), *Operand(weight.T))

    def backward_factors(self, dy: Tensor, saved: Sequence[Any], matrix: Matrix) -> tuple[Tensor, LowRank]:
        """`backward` for such a kernel, without the bias."""
        self.add_gradient(matrix, Operand(dy.T), Operand(saved[0]))
        return saved[2].T, None

    def add_gradient(self, matrix: Matrix, a: Operand, b: Operand) -> None:
        def add() -> None:
            self.accumulate(matrix, a, b)
            matrix.settle(self._settling)

        self._aside(add)

    def add_rows(self, vector: Tensor, rows: Tensor) -> None:
        """Add the sum of the rows to a norm's or a bias's gradient."""

        def add() -> None:
            total = rows.sum(0, dtype=torch.float32)
            vector.grad = total if vector.grad is None else vector.grad.add_(total)

        self._aside(add)

    def join(self) -> None:
        self._aside.join()
        self._settling.join()

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return _Linear.apply(x, matrix, self)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Matrix, products: Products) -> Tensor:
        y, saved = products.forward(x.flatten(0, -2), matrix)
        ctx.save_for_backward(*saved)
        ctx.matrix, ctx.products = matrix, products
        return y.unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        dx = ctx.products.backward(dy.flatten(0, -2), ctx.saved_tensors, ctx.matrix)
        return dx.unflatten(0, dy.shape[:-1]), None, None


def embed(ids: Tensor, table: Matrix, pad_id: int | None) -> Tensor:
    """A look-up whose backward pass adds rows to the table's gradient, rather than build a second table of zeros."""
    return _Embed.apply(table.near, ids, table, pad_id)


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, table: Matrix, pad_id: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table, ctx.pad_id = table, pad_id
        return F.embedding(ids, weight).float()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, ...]:
        ids, rows = ctx.saved_tensors[0].flatten(), dy.flatten(0, -2)
        gradient, fresh = gradient_of(ctx.table)
        if fresh:
            gradient.zero_()
        if ctx.pad_id is not None:
            rows = rows * (ids != ctx.pad_id % len(gradient))[:, None]
        gradient.index_add_(0, ids, rows)
        return None, None, None, None
