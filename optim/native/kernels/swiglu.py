"""The whole MLP as one autograd node over the fused activation. The reference is `layers.swiglu`."""

from typing import Any

import torch
from torch import Tensor

from ...layers import Matrix
from ..products import Operand, Products, working
from . import activation
from . import epilogue as fused


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up: Matrix, down: Matrix, products: Products, epilogue: bool) -> Tensor:
        rows = x.flatten(0, -2).contiguous()
        first: tuple[Tensor | None, ...]
        if epilogue:
            weight = working(gate_up, x.dtype)
            merged, active = fused.forward(rows, weight)
            first = *Operand(rows.T), *Operand(weight.T)
        else:
            merged, first = products.forward(rows, gate_up)
            active = activation.forward(merged)
        y, second = products.forward(active, down)
        ctx.save_for_backward(merged, *first, *second)
        ctx.parts = gate_up, down, products, epilogue
        return y.view_as(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (gate_up, down, products, epilogue), (merged, *saved) = ctx.parts, ctx.saved_tensors
        rows, first, second = dy.flatten(0, -2).contiguous(), saved[:4], saved[4:]
        if epilogue:
            products.add_gradient(down, Operand(rows.T), Operand(second[0]))
            d_merged = fused.backward(rows, second[2].T, merged)
        else:
            d_merged = activation.backward(products.backward(rows, second, down), merged)
        return products.backward(d_merged, first, gate_up).view_as(dy), None, None, None, None


def swiglu(x: Tensor, gate_up: Matrix, down: Matrix, products: Products, epilogue: bool = False) -> Tensor:
    return _SwiGLU.apply(x, gate_up, down, products, epilogue)
