"""Causal grouped attention, over whole sequences or inside packed documents."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .spec import ModelSpec


def attend(q: Tensor, k: Tensor, v: Tensor, packing: Tensor | None) -> Tensor:
    """Attention over [batch, length, heads, head_dim]. `packing` is a `document_mask`, `document_offsets` or None."""
    if packing is not None and packing.dtype == torch.int32:
        # torch's public wrapper for this operator changes its arguments from release to release.
        length = q.shape[1]
        flat = (x.flatten(0, 1) for x in (q, k, v))
        out = torch.ops.aten._flash_attention_forward(*flat, packing, packing, length, length, 0.0, True, False)[0]
        return out.view(q.shape)
    grouped = q.shape[2] != k.shape[2]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if grouped and q.is_cuda and (q.dtype == torch.float32 or packing is not None):
        # The only fused CUDA kernel for these inputs takes no groups, and the fallback stores every score.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        grouped = False
    out = F.scaled_dot_product_attention(q, k, v, packing, is_causal=packing is None, enable_gqa=grouped)
    return out.transpose(1, 2)


def document_mask(positions: Tensor) -> Tensor:
    """[batch, 1, length, length]: each token sees itself and the earlier tokens of its own document."""
    index = torch.arange(positions.shape[1], device=positions.device)
    distance = index[:, None] - index
    return ((distance >= 0) & (distance <= positions[:, :, None])).unsqueeze(1)


def document_offsets(positions: Tensor, documents: int) -> Tensor:
    """Where each document starts in the flattened batch. Empty documents at the end keep the shape fixed."""
    starts = torch.nonzero_static(positions.flatten() == 0, size=documents + 1, fill_value=positions.numel())
    return starts.flatten().int()


def takes_offsets(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether FlashAttention's variable-length kernel serves these inputs."""
    fits = dtype == torch.bfloat16 and spec.head_dim % 8 == 0 and spec.head_dim <= 128
    return fits and device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
