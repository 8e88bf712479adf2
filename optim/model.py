"""A compact Llama-family model with merged projections, buildable as any range of layers."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import attend
from .layers import Matrix, Ops, linear, rms_norm, rotate, split_heads
from .rope import rope_tables
from .spec import ModelSpec


class Block(nn.Module):
    """Takes and returns the residual stream and a branch not yet added to it, so that each sum fuses with a norm."""

    def __init__(self, spec: ModelSpec, ops: Ops, dtype: torch.dtype) -> None:
        super().__init__()
        self.spec, self.ops, self.dtype = spec, ops, dtype
        self.attention_norm = nn.Parameter(torch.empty(spec.hidden))
        self.qkv = Matrix(spec.hidden, sum(spec.qkv_widths), spec.qkv_bias)
        self.out = Matrix(spec.qkv_widths[0], spec.hidden, spec.out_bias)
        self.mlp_norm = nn.Parameter(torch.empty(spec.hidden))
        self.gate_up = Matrix(spec.hidden, 2 * spec.feed_forward, spec.mlp_bias)
        self.down = Matrix(spec.feed_forward, spec.hidden, spec.mlp_bias)
        if spec.qk_norm:
            self.q_norm = nn.Parameter(torch.empty(spec.head_dim))
            self.k_norm = nn.Parameter(torch.empty(spec.head_dim))

    def forward(
        self, stream: Tensor, branch: Tensor | None, cos: Tensor, sin: Tensor, packing: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        spec, ops = self.spec, self.ops
        stream, x = ops.add_norm(stream, branch, self.attention_norm, spec.norm_eps, self.dtype)
        qkv = ops.linear(x, self.qkv)
        if spec.qk_norm:
            q, k, v = split_heads(qkv, spec)
            q = rotate(rms_norm(q, self.q_norm, spec.norm_eps, self.dtype), cos, sin)
            k = rotate(rms_norm(k, self.k_norm, spec.norm_eps, self.dtype), cos, sin)
            mixed = attend(q, k, v, packing).flatten(2)
        else:
            mixed = ops.attention(qkv, cos, sin, packing, spec)
        branch = ops.linear(mixed, self.out)
        stream, x = ops.add_norm(stream, branch, self.mlp_norm, spec.norm_eps, self.dtype)
        return stream, ops.swiglu(x, self.gate_up, self.down)

    def parts(self) -> dict[str, tuple[Tensor, slice]]:
        """Transformers' name for each tensor of a layer, with the parameter and the rows that hold it."""
        q, k, _ = self.spec.qkv_widths
        width, whole = self.spec.feed_forward, slice(None)
        parts: dict[str, tuple[Tensor, slice]] = {
            "input_layernorm.weight": (self.attention_norm, whole),
            "post_attention_layernorm.weight": (self.mlp_norm, whole),
        }
        for name, matrix, rows in (
            ("self_attn.q_proj", self.qkv, slice(q)),
            ("self_attn.k_proj", self.qkv, slice(q, q + k)),
            ("self_attn.v_proj", self.qkv, slice(q + k, None)),
            ("self_attn.o_proj", self.out, whole),
            ("mlp.gate_proj", self.gate_up, slice(width)),
            ("mlp.up_proj", self.gate_up, slice(width, None)),
            ("mlp.down_proj", self.down, whole),
        ):
            parts |= {f"{name}.{kind}": (tensor, rows) for kind, tensor in matrix.named_parameters()}
        if self.spec.qk_norm:
            parts |= {"self_attn.q_norm.weight": (self.q_norm, whole), "self_attn.k_norm.weight": (self.k_norm, whole)}
        return parts


class Llama(nn.Module):
    """The layers in `layers`, with the embedding if `first` and the final norm and output layer if `last`.

    By default `first` and `last` follow from the range; state them for a stage that holds no layer. Weights are fp32
    and hold nothing until `load`. Products run in `dtype`, and the residual stream is kept in `stream_dtype`. With
    `recompute`, layers keep only their inputs and run again in the backward pass.
    """

    def __init__(
        self,
        spec: ModelSpec,
        layers: range | None = None,
        *,
        first: bool | None = None,
        last: bool | None = None,
        dtype: torch.dtype = torch.float32,
        stream_dtype: torch.dtype = torch.float32,
        ops: Ops | None = None,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        self.layers = range(spec.layers) if layers is None else layers
        if not 0 <= self.layers.start <= self.layers.stop <= spec.layers or self.layers.step != 1:
            raise ValueError(f"expected consecutive layers within range({spec.layers}), found {self.layers}")
        self.spec, self.ops, self.recompute = spec, ops or Ops(), recompute
        self.dtype, self.stream_dtype = dtype, stream_dtype
        self.first = self.layers.start == 0 if first is None else first
        self.last = self.layers.stop == spec.layers if last is None else last
        if self.first:
            self.embedding = Matrix(spec.hidden, spec.vocab)
        self.blocks = nn.ModuleList(Block(spec, self.ops, dtype) for _ in self.layers)
        if self.last:
            self.norm = nn.Parameter(torch.empty(spec.hidden))
            self.head = self.embedding if spec.tied and self.first else Matrix(spec.hidden, spec.vocab)
        self._tables: dict[tuple[int, torch.device], tuple[Tensor, ...]] = {}

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """Token ids (if `first`) or a residual stream in; normed hidden states (if `last`) or a stream out.

        `positions` is as in `Batch`.
        """
        cos, sin = self._rope(x.shape[1], x.device)
        packing = None
        if positions is not None:
            cos, sin, packing = cos[positions], sin[positions], self.ops.pack(positions)
        stream = self.ops.embed(x, self.embedding, self.spec.pad_id).to(self.stream_dtype) if self.first else x
        branch = None
        for block in self.blocks:
            inputs = stream, branch, cos, sin, packing
            if self.recompute:
                stream, branch = checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                stream, branch = block(*inputs)
        if self.last:
            return self.ops.add_norm(stream, branch, self.norm, self.spec.norm_eps, self.dtype)[1]
        return stream if branch is None else stream + branch

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.head)

    def named(self, pick: Callable[[Tensor], Tensor | None] = Tensor.detach) -> dict[str, Tensor]:
        """Views of the weights under Transformers' names, or of what `pick` gives for each, such as its gradient."""
        whole = slice(None)
        parts: dict[str, tuple[Tensor, slice]] = {}
        if self.first:
            parts["model.embed_tokens.weight"] = self.embedding.weight, whole
        for layer, block in zip(self.layers, self.blocks, strict=True):
            assert isinstance(block, Block)
            parts |= {f"model.layers.{layer}.{name}": part for name, part in block.parts().items()}
        if self.last:
            parts["model.norm.weight"] = self.norm, whole
            parts["model.embed_tokens.weight" if self.spec.tied else "lm_head.weight"] = self.head.weight, whole
        return {name: picked[rows] for name, (tensor, rows) in parts.items() if (picked := pick(tensor)) is not None}

    def load(self, weights: Mapping[str, Tensor]) -> "Llama":
        """Copy in this range's share of a whole model's weights, given under Transformers' names."""
        for name, view in self.named().items():
            source = weights[name]
            if source.shape != view.shape:
                raise ValueError(f"expected {name} of shape {list(view.shape)}, found {list(source.shape)}")
            view.copy_(source)
        return self

    def _rope(self, length: int, device: torch.device) -> tuple[Tensor, ...]:
        """Kept for each power of two, and never freed: a CUDA graph may hold their address."""
        self.spec.check_length(length)
        size = 1 << (length - 1).bit_length()
        if (size, device) not in self._tables:
            self._tables[size, device] = tuple(table.to(device) for table in rope_tables(self.spec, size))
        tables = self._tables[size, device]
        return tables if size == length else tuple(table[:length] for table in tables)
