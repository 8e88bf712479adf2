"""A frozen weight with LoRA beside it, in plain torch. It stands in for a `Matrix` of the compact model."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import Matrix, Part

RANK_MULTIPLE = 16  # the least inner size of a tensor core's product


class Adapter(nn.Module):
    """The LoRA of a merged projection's parts as one pair: their As stacked, and their Bs along a diagonal.

    All else is zero and gets no gradient, so AdamW leaves it at zero.
    """

    mask: Tensor | None
    """Where B has weights, if there are several parts."""

    def __init__(self, layers: Mapping[str, tuple[Any, slice]], outputs: int, device: torch.device) -> None:
        """`layers` has each part's PEFT layer and rows. They share one scale."""
        super().__init__()
        first, _ = next(iter(layers.values()))
        (self.name,) = first.active_adapters
        self.scale, self.places, rank = float(first.scaling[self.name]), {}, 0
        for name, (layer, rows) in layers.items():
            self.places[name] = rows, slice(rank, rank := rank + layer.r[self.name])
        rank += -rank % RANK_MULTIPLE
        with device:
            self.a, self.b = Matrix(first.in_features, rank), Matrix(rank, outputs)
        a, b = self.a.weight.detach().zero_(), self.b.weight.detach().zero_()
        mask = torch.zeros_like(b, dtype=torch.bool)
        for name, (rows, ranks) in self.places.items():
            a[ranks] = layers[name][0].lora_A[self.name].weight.detach()
            b[rows, ranks], mask[rows, ranks] = layers[name][0].lora_B[self.name].weight.detach(), True
        whole = len(layers) == 1 and len(first.lora_B[self.name].weight) == outputs
        self.register_buffer("mask", None if whole else mask, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        b = self.b.cast(x.dtype)
        return F.linear(F.linear(x, self.a.cast(x.dtype)) * self.scale, b if self.mask is None else b * self.mask)


def widen(data: Tensor, state: Any, out: Tensor) -> None:
    """Write out a weight that bitsandbytes holds in four bits. `state` has its scales."""
    from bitsandbytes.functional import dequantize_4bit

    state.dtype = out.dtype
    if data.is_cuda:
        dequantize_4bit(data, state, out=out)
    else:  # where bitsandbytes takes no `out`
        out.copy_(dequantize_4bit(data, state))


class Frozen(Matrix):
    """Kept in the products' own precision or in bitsandbytes' four bits, with no master copy and no gradient."""

    def __init__(
        self, layers: Mapping[str, tuple[Any, slice]], dtype: torch.dtype, device: torch.device, share: bool
    ) -> None:
        """`layers` has each part's layer in the user's model, and its rows.

        With `share`, a weight of theirs that has this type and device becomes a view of ours, so it is not held twice.
        """
        super().__init__(0, 0)
        self.widen = widen
        bases = {name: getattr(layer, "base_layer", layer) for name, (layer, _) in layers.items()}
        self._packed = {
            name: _packed(base.weight, device) for name, base in bases.items() if hasattr(base.weight, "quant_state")
        }
        weights = [] if self._packed else [base.weight for base in bases.values()]
        self.weight = nn.Parameter(_stacked(weights, dtype, device, share), requires_grad=False)
        if biases := [base.bias.detach() for base in bases.values() if getattr(base, "bias", None) is not None]:
            self.bias = nn.Parameter(torch.cat(biases).to(device, dtype), requires_grad=False)
        if adapted := {name: place for name, place in layers.items() if place[0] is not bases[name]}:
            self.adapter = Adapter(adapted, sum(base.out_features for base in bases.values()), device)

    def cast(self, dtype: torch.dtype) -> Tensor:
        if not self._packed:
            return self.weight.to(dtype)
        heights, widths = zip(*(state.shape for _, state in self._packed.values()), strict=True)
        weight = self.weight.new_empty(sum(heights), widths[0], dtype=dtype)
        for (data, state), rows in zip(self._packed.values(), weight.split(heights), strict=True):
            self.widen(data, state, rows)
        return weight

    def parts(self, name: str, rows: slice) -> dict[str, Part]:
        """Under PEFT's names."""
        key, adapter = name.rpartition(".")[2], self.adapter
        place = adapter.places.get(key) if adapter else None
        base = f"{name}.base_layer" if place else name
        parts = super().parts(base, rows)
        if self._packed:
            parts[f"{base}.weight"] = self._packed[key][0], slice(None)
        if adapter and place:
            parts[f"{name}.lora_A.{adapter.name}.weight"] = adapter.a.weight, place[1]
            parts[f"{name}.lora_B.{adapter.name}.weight"] = adapter.b.weight, place
        return parts


def _packed(weight: Any, device: torch.device) -> tuple[Tensor, Any]:
    """The scales are a copy, since bitsandbytes changes its own when the model moves or runs on a CPU."""
    state = deepcopy(weight.quant_state)
    state.to(device)
    return weight.data.to(device), state


def _stacked(weights: list[Tensor], dtype: torch.dtype, device: torch.device, share: bool) -> Tensor:
    if not weights:
        return torch.empty(0, 0, device=device)
    first, heights = weights[0].detach(), [len(weight) for weight in weights]
    alike = all((w.dtype, w.device, w.is_contiguous()) == (dtype, device, True) for w in weights)
    starts = [first.data_ptr() + sum(w.nbytes for w in weights[:number]) for number in range(len(weights))]
    in_one = len({w.untyped_storage().data_ptr() for w in weights}) == 1
    if alike and in_one and [w.data_ptr() for w in weights] == starts:
        return first.as_strided((sum(heights), first.shape[1]), first.stride())
    stacked = torch.cat([weight.detach().to(device, dtype) for weight in weights])
    if alike and share:
        for weight, rows in zip(weights, stacked.split(heights), strict=True):
            weight.data = rows
    return stacked
