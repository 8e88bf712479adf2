"""The parts of a Llama block in plain torch. Each operation is the reference for the kernel that can replace it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import attend, document_mask
from .spec import ModelSpec

Norms = tuple[Tensor, Tensor] | None
"""The weights of a QK norm: the queries' and the keys'."""
SplitRotate = Callable[[Tensor, Tensor, Tensor, ModelSpec, Norms], tuple[Tensor, Tensor, Tensor]]
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Tensor]
Part = tuple[Tensor, slice | tuple[slice, slice]]
"""A tensor as Transformers has it: a parameter that may hold several, and where in it this one lies."""


class _ThroughCopy(torch.autograd.Function):
    """Compute with a ready-made low-precision copy, and send the gradient to its master."""

    @staticmethod
    def forward(ctx: Any, master: Tensor, copy: Tensor) -> Tensor:
        return copy.view_as(copy)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.float(), None


class Matrix(nn.Module):
    """An fp32 weight of shape [outputs, inputs], for a projection or an embedding.

    An optimizer with flat buffers sets `working`, the low-precision copy that it keeps current, and `slot`, the place
    where it expects the gradient.
    """

    working: Tensor | None
    slot: Tensor | None
    adapter: Any
    """Only a frozen matrix has one."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.adapter = None
        self.register_buffer("working", None, persistent=False)
        self.register_buffer("slot", None, persistent=False)

    @property
    def near(self) -> Tensor:
        """The weight on the device that computes with it, where products gather its gradient."""
        return self.weight

    def blank_gradient(self) -> Tensor:
        """Where a product may write a new gradient of `near`."""
        return torch.empty_like(self.weight) if self.slot is None else self.slot

    def settle(self, aside: Callable[[Callable[[], object]], object]) -> None:
        """Is called once a backward pass has added its last product to that gradient. `aside` runs what can wait."""

    def cast(self, dtype: torch.dtype) -> Tensor:
        if self.working is None:
            return self.weight.to(dtype)
        return _ThroughCopy.apply(self.weight, self.working)

    def parts(self, name: str, rows: slice) -> dict[str, Part]:
        """The tensors of the layer that has this name and these rows."""
        return {f"{name}.{kind}": (tensor, rows) for kind, tensor in self.named_parameters(recurse=False)}


def embed(ids: Tensor, table: Matrix, pad_id: int | None) -> Tensor:
    return F.embedding(ids, table.weight, pad_id).float()


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    y = F.linear(x, matrix.cast(x.dtype), None if matrix.bias is None else matrix.bias.to(x.dtype))
    return y if matrix.adapter is None else y + matrix.adapter(x)


def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype, offset: float = 0.0) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight + offset if offset else weight, eps).to(dtype)


def add_norm(
    stream: Tensor, branch: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Add a branch's output to the residual stream. Returns the stream, and its RMSNorm in `dtype`."""
    if branch is not None:
        stream = stream + branch
    return stream, rms_norm(stream, weight, eps, dtype, offset)


def split_heads(qkv: Tensor, spec: ModelSpec) -> tuple[Tensor, ...]:
    """[batch, length, q + k + v] as three views of [batch, length, heads, head_dim]."""
    return qkv.unflatten(-1, (-1, spec.head_dim)).split([spec.heads, spec.kv_heads, spec.kv_heads], dim=-2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`cos` and `sin` are [length, pairs], with a leading batch axis where positions differ by sequence."""
    pairs = cos.shape[-1]
    first, second, rest = x.float().split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)


def split_rotate(
    qkv: Tensor, cos: Tensor, sin: Tensor, spec: ModelSpec, norms: Norms = None
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = split_heads(qkv, spec)
    if norms:
        q, k = (
            rms_norm(x, w, spec.norm_eps, torch.float32, spec.norm_offset) for x, w in zip((q, k), norms, strict=True)
        )
    return rotate(q, cos, sin).to(v.dtype), rotate(k, cos, sin).to(v.dtype), v


def attention(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    packing: Tensor | None,
    spec: ModelSpec,
    norms: Norms = None,
    split: SplitRotate = split_rotate,
    attend: Attend = attend,
) -> Tensor:
    """From the merged QKV, which may be overwritten, to [batch, length, heads * head_dim]."""
    return attend(*split(qkv, cos, sin, spec, norms), packing, spec.scale).flatten(2)


def swiglu(
    x: Tensor, gate_up: Matrix, down: Matrix, gelu: bool = False, linear: Callable[[Tensor, Matrix], Tensor] = linear
) -> Tensor:
    """With `gelu`, GeGLU."""
    gate, up = linear(x, gate_up).chunk(2, dim=-1)
    return linear((F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up, down)


@dataclass(frozen=True)
class Ops:
    """The operations that a model runs. Replace any of them by a function with the same contract.

    `offset`, `norms`, `window` and `gelu` are passed by name, and only by a model that has that property.
    """

    embed: Callable[[Tensor, Matrix, int | None], Tensor] = embed
    linear: Callable[[Tensor, Matrix], Tensor] = linear
    add_norm: Callable[..., tuple[Tensor, Tensor]] = add_norm
    attention: Callable[..., Tensor] = attention
    pack: Callable[..., Tensor] = document_mask
    """From positions, [batch or 1, length], to the `packing` that `attention` takes."""
    swiglu: Callable[..., Tensor] = swiglu
    projected_attention: Callable[..., Tensor] | None = None
    """If set, it runs in place of the QKV's `linear` and of `attention`. It takes the matrix after its input."""
