"""The two models that a step can train, behind one interface: Transformers' own, and the compact one."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..batch import MicroBatch
from ..errors import Unsupported
from ..layers import Matrix, Ops, attention
from ..layers import swiglu as plain_swiglu
from ..model import Llama
from ..spec import ModelSpec
from . import support
from .choose import attention_backend, fastest_attention
from .loss import chunked_output, cross_entropy
from .options import StepOptions
from .products import Products, embed

Pick = Callable[[Tensor], Tensor | None]


class Network(ABC):
    module: nn.Module
    vocab: int
    attention: str | None = None
    """The attention back end that was measured to be fastest, once a batch has run."""

    @abstractmethod
    def backward(self, ids: Tensor, targets: Tensor, positions: Tensor | None, scale: Tensor) -> Tensor:
        """Forward and backward for one micro-batch. Adds to the gradients, and returns the summed loss times scale."""

    @abstractmethod
    def named(self, pick: Pick = Tensor.detach) -> dict[str, Tensor]:
        """As `Llama.named`."""


def named_parameters(module: nn.Module, pick: Pick = Tensor.detach) -> dict[str, Tensor]:
    return {name: picked for name, p in module.named_parameters() if (picked := pick(p)) is not None}


def require_packing(model: Any) -> None:
    """Transformers keeps attention inside documents, given positions that restart, only for some architectures."""
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    masks = hasattr(sys.modules[type(model).__module__], "create_causal_mask")
    layers = {*(getattr(model.config, "layer_types", None) or ())}  # a convolution or a scan runs across documents
    if not (takes_positions and masks and layers <= {"full_attention", "sliding_attention"}):
        raise Unsupported(f"Transformers' {type(model).__name__} cannot keep attention inside packed documents")


class TransformersNetwork(Network):
    """Trains the model in place."""

    def __init__(self, model: Any, options: StepOptions, device: torch.device) -> None:
        if getattr(model.config, "output_router_logits", False):
            raise Unsupported("the step trains on cross-entropy alone, and output_router_logits asks for a router loss")
        self.module = model.to(device, torch.float32).train()
        self.vocab = model.config.get_text_config().vocab_size
        self._autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=options.low_precision)
        if options.checkpoint:
            if not model.supports_gradient_checkpointing:
                raise Unsupported(f"Transformers' {type(model).__name__} has no activation checkpointing")
            model.gradient_checkpointing_enable({"use_reentrant": False})

    def backward(self, ids: Tensor, targets: Tensor, positions: Tensor | None, scale: Tensor) -> Tensor:
        packed = {}
        if positions is not None:
            require_packing(self.module)
            packed["position_ids"] = positions
        with self._autocast():
            loss = cross_entropy(self.module(input_ids=ids, use_cache=False, **packed).logits, targets, scale)
        loss.backward()
        return loss.detach()

    def named(self, pick: Pick = Tensor.detach) -> dict[str, Tensor]:
        return named_parameters(self.module, pick)


def fused_ops(spec: ModelSpec, options: StepOptions, products: Products) -> Ops:
    """The model's operations, with those that `options.kernels` names replaced."""
    ops = Ops()
    if "accumulate" in options.kernels:
        ops = replace(ops, embed=embed, linear=products.linear, swiglu=partial(plain_swiglu, linear=products.linear))
    if "norm" in options.kernels:
        from .kernels.norm import add_norm

        direct = products if "accumulate" in options.kernels else None
        ops = replace(ops, add_norm=partial(add_norm, products=direct, mixed=options.residual == "mixed"))
    if "rope" in options.kernels:
        from .kernels.rope import split_rotate

        if spec.qk_norm:
            raise Unsupported("the rope kernel does not take a QK norm")
        ops = replace(ops, attention=partial(attention, split=split_rotate))
    if "attention" in options.kernels:
        from .kernels import attention as kernel

        if not takes_attention(spec):
            raise Unsupported("the attention kernel needs a head size of 16, 32, 64 or 128, and no QK norm")
        ops = replace(ops, attention=kernel.attention, pack=kernel.document_bounds)
    if "swiglu" in options.kernels:
        from .kernels.swiglu import swiglu

        if "epilogue" in options.kernels and not takes_epilogue(spec):
            raise Unsupported("the epilogue kernel needs an MLP without biases whose sizes are multiples of 8")
        epilogue, lean = "epilogue" in options.kernels, "lean" in options.kernels
        ops = replace(ops, swiglu=partial(swiglu, products=products, epilogue=epilogue, lean=lean))
    if options.loss == "epilogue" and not takes_softmax(spec):
        raise Unsupported("loss=epilogue needs a hidden size that is a multiple of 8")
    return ops


def takes_attention(spec: ModelSpec) -> bool:
    return not spec.qk_norm and spec.head_dim in (16, 32, 64, 128)


def takes_epilogue(spec: ModelSpec) -> bool:
    return not spec.mlp_bias and spec.hidden % 8 == 0 and spec.feed_forward % 8 == 0


def takes_softmax(spec: ModelSpec) -> bool:
    return spec.hidden % 8 == 0


class _ChunkedLoss(torch.autograd.Function):
    """The output layer's own gradient is added in the forward pass, so the loss must not be scaled afterwards."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Matrix, micro: MicroBatch, kind: str, products: Products) -> Tensor:
        loss, gradient = chunked_output(
            hidden,
            head,
            micro.targets,
            micro.scale,
            fused=kind == "fused",
            products=products,
            epilogue=kind == "epilogue",
        )
        ctx.save_for_backward(gradient)
        return loss

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0], None, None, None, None


class CompactModel(Llama):
    """The model, or the `part` of it that `Llama`'s arguments name, with a step's precision, compiling and loss."""

    def __init__(self, spec: ModelSpec, options: StepOptions, ops: Ops, **part: Any) -> None:
        dtype = torch.bfloat16 if options.low_precision else torch.float32
        stream_dtype = torch.bfloat16 if options.residual == "bf16" else torch.float32
        super().__init__(spec, **part, dtype=dtype, stream_dtype=stream_dtype, ops=ops, recompute=options.checkpoint)
        self._loss, self._cross_entropy = options.loss, cross_entropy
        self._head_products = Products(options.precision == "fp8" and spec.vocab % 16 == 0)
        if options.compile:
            for block in self.blocks:
                block.compile(fullgraph=True, dynamic=False)
            self._cross_entropy = torch.compile(cross_entropy, fullgraph=True, dynamic=False)

    def run(self, x: Tensor, micro: MicroBatch) -> Tensor:
        """Ids or the residual stream in; the stream out or, if `last`, the micro-batch's share of the loss."""
        hidden = self(x, micro.positions)
        if not self.last:
            return hidden
        if self._loss == "full":
            return self._cross_entropy(self.logits(hidden), micro.targets, micro.scale)
        return _ChunkedLoss.apply(hidden, self.head, micro, self._loss, self._head_products)


class CompactNetwork(Network):
    module: CompactModel

    def __init__(
        self, spec: ModelSpec, weights: Mapping[str, Tensor], options: StepOptions, device: torch.device
    ) -> None:
        fp8 = options.precision == "fp8"
        if fp8 and any(size % 16 for size in (spec.hidden, spec.feed_forward, *spec.qkv_widths)):
            raise Unsupported("fp8 products need hidden, feed-forward and attention widths that are multiples of 16")
        self._options, self._products = options, Products(fp8, overlap="overlap" in options.kernels)
        with device:
            self.module = CompactModel(spec, options, fused_ops(spec, options, self._products))
        self.module.load(weights)
        self.vocab, self._chosen = spec.vocab, "attention" in options.kernels

    def backward(self, ids: Tensor, targets: Tensor, positions: Tensor | None, scale: Tensor) -> Tensor:
        model = self.module
        if not self._chosen and positions is None:
            self.attention = fastest_attention(model.spec, (len(ids), ids.shape[1]), model.dtype, ids.device)
            self._chosen = True
        with attention_backend(self.attention if positions is None else None):
            loss = model.run(ids, MicroBatch(ids, targets, positions, scale))
            loss.backward()
        self._products.join()
        if self._options.compile:
            support.require_compiled()
        return loss.detach()

    def named(self, pick: Pick = Tensor.detach) -> dict[str, Tensor]:
        return self.module.named(pick)
