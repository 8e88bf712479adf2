"""The arithmetic of a control: each precision as a plain script has it, on any device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...optim.batch import IGNORE
from ...receipts.evidence import Precision

Rounding = Callable[[Tensor], Tensor]
Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# The 16-bit type that a precision computes in, and in which a plain script loads a frozen base.
HALVES: dict[str | None, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16}


@contextmanager
def arithmetic(precision: Precision | None, device: torch.device, is_head: Callable[[Tensor], bool]) -> Iterator[None]:
    """For a Transformers model's forward pass. None is the reference's: fp32 as it comes."""
    fp8 = partial(_rounded_linear, partial(_to_fp8, torch.float8_e4m3fn), partial(_to_fp8, torch.float8_e5m2))
    linears: dict[Precision | None, Linear] = {
        "fp32": _linear_in_halves,
        "tf32": partial(_rounded_linear, _to_tf32, _to_tf32),
        "fp8": fp8,
    }
    spared = is_head if precision == "fp8" else None  # as the usual recipes advise
    with (
        torch.autocast(device.type, HALVES.get(precision, torch.bfloat16), enabled=precision in HALVES),
        _Linears(linears[precision], spared) if precision in linears else nullcontext(),
        RepeatedHeads() if device.type == "cuda" and precision not in ("bf16", "fp8") else nullcontext(),
    ):
        yield


def summed_loss(precision: Precision | None, logits: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of [tokens, vocabulary] logits. The fp32 control adds up the softmax in another order.

    On a CPU, torch's own softmax adds each term to a running sum, which loses the smallest ones once it has met a
    likely token. With a trained model's vocabulary, its probabilities are then all too large by about 1e-5.
    """
    if precision != "fp32":
        return F.cross_entropy(logits.float(), targets, ignore_index=IGNORE, reduction="sum")
    top = logits.detach().amax(1, keepdim=True)
    losses = (logits - top).exp_().sum(1, keepdim=True).log() + (top - logits.gather(1, targets.clamp(min=0)[:, None]))
    return losses[targets != IGNORE].sum()


class RepeatedHeads(TorchFunctionMode):
    """Gives each query head a key and value head of its own. For grouped heads in fp32, a GPU stores every score."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and kwargs and kwargs.get("enable_gqa") and len(args) >= 3:
            query, *shared = args[:3]
            keys, values = (x.repeat_interleave(query.shape[-3] // x.shape[-3], dim=-3) for x in shared)
            args, kwargs = (query, keys, values, *args[3:]), kwargs | {"enable_gqa": False}
        return func(*args, **kwargs or {})


class _Linears(TorchFunctionMode):
    """Runs every linear layer through `linear`, but for the one whose weight is `spared`."""

    def __init__(self, linear: Linear, spared: Callable[[Tensor], bool] | None) -> None:
        self._linear, self._spared = linear, spared

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and not (self._spared and self._spared(args[1])):
            return self._linear(args[0], args[1], args[2] if len(args) > 2 else None)
        if func is torch.addmm and not kwargs and args[0].ndim == 1:  # GPT-2's linear layers
            return self._linear(args[1], args[2].T, args[0])
        return func(*args, **kwargs or {})


def _linear_in_halves(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same sum in another order, which is all that sets two fp32 runs apart."""
    half = x.shape[-1] // 2
    return F.linear(x[..., half:], weight[:, half:], bias) + F.linear(x[..., :half], weight[:, :half])


def _rounded_linear(operands: Rounding, gradient: Rounding, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """All three products of the layer take rounded operands."""
    y = F.linear(*(value + (operands(value.detach()) - value.detach()) for value in (x, weight)))
    if y.requires_grad:
        y.register_hook(gradient)
    return y.clone() if bias is None else y + bias.to(y.dtype)


def _to_tf32(x: Tensor) -> Tensor:
    """Keeps 10 of fp32's 23 bits of mantissa."""
    return ((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def _to_fp8(dtype: torch.dtype, x: Tensor) -> Tensor:
    """With one scale for the tensor, which puts its largest magnitude at the top of the format's range."""
    if not x.numel():
        return x
    top = torch.finfo(dtype).max
    scale = x.abs().amax().float().clamp(min=1e-30) / top
    return ((x.float() / scale).clamp(-top, top).to(dtype).float() * scale).to(x.dtype)
