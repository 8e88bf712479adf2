"""Faster linear layers for inference on a CPU: the optimizations in the speech examples."""

from collections.abc import Callable

import torch
from torch import nn


class Int8Linear(nn.Module):
    """Each row of weights and each row of input has a scale of its own. With one scale for the whole input, as
    torch's `quantize_dynamic` has, a few large activations drown the rest and Whisper loses words."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.codes, self.scales = _quantized(linear.weight.detach())
        self.bias = linear.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        codes, scales = _quantized(x.flatten(0, -2))
        y = (torch._int_mm(codes, self.codes.T) * scales).mul_(self.scales.T).to(x.dtype)
        return (y if self.bias is None else y.add_(self.bias)).unflatten(0, x.shape[:-1])


class PackedLinear(nn.Module):
    """The same arithmetic, with the weights laid out for oneDNN once. A plain layer does that in every call, which
    is much of the cost when the input has few rows."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 64), linear.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


def replace(module: nn.Module, kind: Callable[[nn.Linear], nn.Module]) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, kind(child))
        else:
            replace(child, kind)


def _quantized(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = rows.abs().amax(1, keepdim=True).float().clamp_(min=1e-12) / 127
    return (rows / scales).round_().to(torch.int8), scales
