"""A compact Llama-like model with merged projections, buildable as any range of layers."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .layers import Matrix, Ops, Part, linear
from .rope import rope_tables
from .spec import ModelSpec


def _set(**properties: object) -> dict[str, object]:
    return {name: value for name, value in properties.items() if value}


class Block(nn.Module):
    """Takes and returns the residual stream and a branch not yet added to it, so that each sum fuses with a norm."""

    def __init__(self, spec: ModelSpec, ops: Ops, dtype: torch.dtype, attends: bool = True, feeds: bool = True) -> None:
        """A pipeline's stage may hold only the attention of a layer, or only the MLP that it `feeds`."""
        super().__init__()
        self.spec, self.ops, self.dtype, self.attends, self.feeds = spec, ops, dtype, attends, feeds
        if attends:
            self.attention_norm = nn.Parameter(torch.empty(spec.hidden))
            self.qkv = Matrix(spec.hidden, sum(spec.qkv_widths), spec.qkv_bias)
            self.out = Matrix(spec.qkv_widths[0], spec.hidden, spec.out_bias)
        if feeds:
            self.mlp_norm = nn.Parameter(torch.empty(spec.hidden))
            self.gate_up = Matrix(spec.hidden, 2 * spec.feed_forward, spec.mlp_bias)
            self.down = Matrix(spec.feed_forward, spec.hidden, spec.mlp_bias)
        if spec.qk_norm and attends:
            self.q_norm = nn.Parameter(torch.empty(spec.head_dim))
            self.k_norm = nn.Parameter(torch.empty(spec.head_dim))
        if spec.post_norms and attends:
            self.out_norm = nn.Parameter(torch.empty(spec.hidden))
        if spec.post_norms and feeds:
            self.down_norm = nn.Parameter(torch.empty(spec.hidden))

    def forward(
        self, stream: Tensor, branch: Tensor | None, cos: Tensor, sin: Tensor, packing: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        spec, ops = self.spec, self.ops
        norm = partial(ops.add_norm, eps=spec.norm_eps, dtype=self.dtype, **_set(offset=spec.norm_offset))
        if self.attends:
            stream, x = norm(stream, branch, self.attention_norm)
            qk_norm = _set(norms=spec.qk_norm and (self.q_norm, self.k_norm))
            if ops.projected_attention:
                x = ops.projected_attention(x, self.qkv, cos, sin, packing, spec, **qk_norm)
            else:
                x = ops.attention(ops.linear(x, self.qkv), cos, sin, packing, spec, **qk_norm)
            branch = ops.linear(x, self.out)
            if spec.post_norms:
                _, branch = norm(branch, None, self.out_norm)
        if self.feeds:
            stream, x = norm(stream, branch, self.mlp_norm)
            branch = ops.swiglu(x, self.gate_up, self.down, **_set(gelu=spec.gelu))
            if spec.post_norms:
                _, branch = norm(branch, None, self.down_norm)
        return stream, branch

    def projections(self) -> dict[str, tuple[Matrix, slice]]:
        """Transformers' name for each projection of a layer, with the matrix and the rows that hold it."""
        spec, (q, k, _), whole = self.spec, self.spec.qkv_widths, slice(None)
        qkv = {"q": slice(q), "k": slice(q, q + k), "v": slice(q + k, None)}
        gate_up = {"gate": slice(spec.feed_forward), "up": slice(spec.feed_forward, None)}
        return {
            f"{module}.{name}_proj": (getattr(self, own), rows)
            for module, own, pieces in (
                ("self_attn", "qkv", {"qkv": whole} if spec.merged_names else qkv),
                ("self_attn", "out", {"o": whole}),
                ("mlp", "gate_up", {"gate_up": whole} if spec.merged_names else gate_up),
                ("mlp", "down", {"down": whole}),
            )
            if hasattr(self, own)
            for name, rows in pieces.items()
        }

    def parts(self) -> dict[str, Part]:
        """Each tensor of a layer, under Transformers' name for it."""
        norms = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
        if self.spec.post_norms:
            norms |= {"post_attention_layernorm": "out_norm", "pre_feedforward_layernorm": "mlp_norm"}
            norms |= {"post_feedforward_layernorm": "down_norm"}
        norms |= {"self_attn.q_norm": "q_norm", "self_attn.k_norm": "k_norm"}
        parts: dict[str, Part] = {
            f"{name}.weight": (getattr(self, own), slice(None)) for name, own in norms.items() if hasattr(self, own)
        }
        for name, (matrix, rows) in self.projections().items():
            parts |= matrix.parts(name, rows)
        return parts


class Llama(nn.Module):
    """The layers in `layers`, with the embedding if `first` and the final norm and output layer if `last`.

    By default `first` and `last` follow from the range; state them for a stage that holds no layer. Weights are fp32
    and hold nothing until `load`. Products run in `dtype`, and the residual stream is kept in `stream_dtype`. With
    `recompute`, all but the last `kept_layers` keep only their inputs and run again in the backward pass. `cuts` says
    whether the range starts after its first layer's attention, and whether it ends before its last layer's MLP.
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
        cuts: tuple[bool, bool] = (False, False),
        kept_layers: int = 0,
    ) -> None:
        super().__init__()
        self.layers = range(spec.layers) if layers is None else layers
        if not 0 <= self.layers.start <= self.layers.stop <= spec.layers or self.layers.step != 1:
            raise ValueError(f"expected consecutive layers within range({spec.layers}), found {self.layers}")
        self.spec, self.ops, self.recompute = spec, ops or Ops(), recompute
        self.dtype, self.stream_dtype, self.kept_layers = dtype, stream_dtype, kept_layers
        self.first = self.layers.start == 0 if first is None else first
        self.last = self.layers.stop == spec.layers if last is None else last
        if self.first:
            self.embedding = Matrix(spec.hidden, spec.vocab)
        self.blocks = nn.ModuleList(
            Block(spec, self.ops, dtype, not (cuts[0] and n == self.layers[0]), not (cuts[1] and n == self.layers[-1]))
            for n in self.layers
        )
        if self.last:
            self.norm = nn.Parameter(torch.empty(spec.hidden))
            self.head = self.embedding if spec.tied and self.first else Matrix(spec.hidden, spec.vocab)
        self.before_block: Callable[[nn.Module, Tensor], None] | None = None
        """Is called with each block and the stream that enters it, outside any compiled or recomputed code."""
        self.keeping_inputs: Callable[[int], AbstractContextManager[object]] = nullcontext
        """Is entered around each recomputed block, given its layer, and may put what that saves elsewhere."""
        self.prefix = ""
        """Where the model that `named` speaks of has a wrapper, as with PEFT, the name that it has in there."""
        self._tables: dict[tuple[object, ...], tuple[Tensor, ...]] = {}

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """Token ids (if `first`) or a residual stream in; normed hidden states (if `last`) or a stream out.

        `positions` is as in `Batch`.
        """
        spec, stream, branch = self.spec, x, None
        spec.check_length(x.shape[1])
        if self.first:
            stream = self.ops.embed(x, self.embedding, spec.pad_id)
            stream = (stream if spec.embed_scale == 1 else stream * spec.embed_scale).to(self.stream_dtype)
            if torch.is_grad_enabled() and not stream.requires_grad:  # autograd does not see an adapter's products
                stream.requires_grad_()
        if self.blocks and self.blocks[0]._compiled_call_impl:  # the first block then needs no compile of its own
            branch = torch.zeros_like(stream, dtype=self.dtype, requires_grad=True)
        kinds: dict[tuple[bool, bool], tuple[Tensor | None, ...]] = {}
        for layer, block in zip(self.layers, self.blocks, strict=True):
            if (kind := (layer in spec.global_layers, layer in spec.unrotated_layers)) not in kinds:
                kinds[kind] = self._positional(layer, kind, x, positions)
            if self.before_block:
                self.before_block(block, stream)
            inputs = stream, branch, *kinds[kind]
            if self.recompute and layer < self.layers.stop - self.kept_layers:
                with self.keeping_inputs(layer):
                    stream, branch = checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                stream, branch = block(*inputs)
        if self.last:
            return self.ops.add_norm(
                stream, branch, self.norm, spec.norm_eps, self.dtype, **_set(offset=spec.norm_offset)
            )[1]
        return stream if branch is None else stream + branch

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.head)

    def named(self, pick: Callable[[Tensor], Tensor | None] = Tensor.detach) -> dict[str, Tensor]:
        """Views of the weights under Transformers' names, or of what `pick` gives for each, such as its gradient."""
        whole = slice(None)
        parts: dict[str, Part] = {}
        if self.first:
            parts["model.embed_tokens.weight"] = self.embedding.weight, whole
        for layer, block in zip(self.layers, self.blocks, strict=True):
            assert isinstance(block, Block)
            parts |= {f"model.layers.{layer}.{name}": part for name, part in block.parts().items()}
        if self.last:
            parts["model.norm.weight"] = self.norm, whole
            parts["model.embed_tokens.weight" if self.spec.tied else "lm_head.weight"] = self.head.weight, whole
        views = {name: picked[rows] for name, (tensor, rows) in parts.items() if (picked := pick(tensor)) is not None}
        return {f"{self.prefix}.{name}": view for name, view in views.items()} if self.prefix else views

    def load(self, weights: Mapping[str, Tensor]) -> "Llama":
        """Copy in this range's share of a whole model's weights, given under Transformers' names."""
        for name, view in self.named().items():
            source = weights[name]
            if source.shape != view.shape:
                raise ValueError(f"expected {name} of shape {list(view.shape)}, found {list(source.shape)}")
            view.copy_(source)
        return self

    def replace(self, matrices: Mapping[Any, Matrix]) -> None:
        """Put each of these in the place of the matrix that is its key."""
        for owner in (self, *self.blocks):
            owner._modules.update(
                {name: matrices[child] for name, child in owner._modules.items() if child in matrices}
            )

    def _positional(self, layer: int, kind: object, x: Tensor, positions: Tensor | None) -> tuple[Tensor | None, ...]:
        """The cosines, sines and packing of every layer of this one's kind.

        Tables are kept for each power of two, and never freed: a CUDA graph may hold their address.
        """
        length, device = x.shape[1], x.device
        size, window = 1 << (length - 1).bit_length(), self.spec.window_of(layer, length)
        if (key := (kind, size, device)) not in self._tables:
            self._tables[key] = tuple(table.to(device) for table in rope_tables(self.spec, size, layer))
        cos, sin = self._tables[key]
        if positions is not None:
            return cos[positions], sin[positions], self.ops.pack(positions, **_set(window=window))
        packing = self.ops.pack(torch.arange(length, device=device)[None], window=window) if window else None
        return (cos, sin, packing) if size == length else (cos[:length], sin[:length], packing)
