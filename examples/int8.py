"""Linear layers that multiply in int8, for `transcribe.py`."""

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


def convert(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, Int8Linear(child))
        else:
            convert(child)


def _quantized(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = rows.abs().amax(1, keepdim=True).float().clamp_(min=1e-12) / 127
    return (rows / scales).round_().to(torch.int8), scales
