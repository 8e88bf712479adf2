"""The whole MLP as one step of autograd over the fused activation. The reference is `layers.swiglu`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...layers import Matrix
from ..products import Products, both_ways
from . import activation
from . import epilogue as fused
from .fp8 import activation as activation_fp8


class _Separate(torch.autograd.Function):
    """The activation is a pass of its own between the products. In fp8 that pass also does the cast."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate_up: Matrix, down: Matrix, products: Products, lean: bool, gelu: bool
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        (merged, first), amax = products.forward(x, gate_up), None
        if products.fp8 and gate_up.bias is None:
            active, amax = activation_fp8.forward(merged, gelu)
            output, second = products.prepare_from(both_ways(*active), down, x.dtype)
        else:
            output, second = products.prepare(activation.forward(merged, lean, gelu), down)
        ctx.save_for_backward(merged, amax, *first, *second)
        ctx.parts = gate_up, down, products, lean, gelu
        return x.new_empty(()).expand_as(x), output

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
        (gate_up, down, products, lean, gelu), (merged, amax, *saved) = ctx.parts, ctx.saved_tensors
        d_active = products.backward(dy.contiguous(), saved[4:], down)
        if amax is None:
            dx = products.backward(activation.backward(d_active, merged, lean, gelu), saved[:4], gate_up)
        else:
            d_merged = both_ways(*activation_fp8.backward(d_active, merged, amax, gelu))
            dx = products.backward_from(d_merged, saved[:4], gate_up)
        return dx, None, None, None, None, None


class _InEpilogues(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate_up: Matrix, down: Matrix, products: Products, lean: bool, gelu: bool
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        weight, low_rank, first = products.factors(x, gate_up)
        merged, active = fused.forward(x, weight, lean=lean, gelu=gelu, low_rank=low_rank)
        output, second = products.prepare(active, down)
        ctx.save_for_backward(merged, *first, *second)
        ctx.parts = gate_up, down, products, lean, gelu
        return x.new_empty(()).expand_as(x), output

    @staticmethod
    def backward(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
        (gate_up, down, products, lean, gelu), (merged, *saved) = ctx.parts, ctx.saved_tensors
        weight, low_rank = products.backward_factors(dy := dy.contiguous(), saved[4:], down)
        d_merged = fused.backward(dy, weight, merged, lean=lean, gelu=gelu, low_rank=low_rank)
        return products.backward(d_merged, saved[:4], gate_up), None, None, None, None, None


class _Output(torch.autograd.Function):
    """The nodes above return a blank for their output, and this one takes the product that stands for it.

    A recomputation ends at the last tensor that is saved, so it is spared that product: a third of the MLP's work.
    """

    @staticmethod
    def forward(ctx: Any, blank: Tensor, output: Callable[[], Tensor]) -> Tensor:
        return output()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy, None


def swiglu(
    x: Tensor,
    gate_up: Matrix,
    down: Matrix,
    products: Products,
    epilogue: bool = False,
    lean: bool = False,
    gelu: bool = False,
) -> Tensor:
    ranks = [len(matrix.adapter.a.weight) for matrix in (gate_up, down) if matrix.adapter]
    function = _InEpilogues if epilogue and max(ranks, default=0) <= fused.MOST_RANK else _Separate
    return _Output.apply(*function.apply(x.flatten(0, -2).contiguous(), gate_up, down, products, lean, gelu)).view_as(x)
