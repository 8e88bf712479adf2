"""What a step needs of a model, and the compact model as such a network. `general` has Transformers' own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..batch import MicroBatch
from ..errors import Unsupported
from ..frozen import Frozen
from ..layers import Matrix, Ops, attention
from ..layers import swiglu as plain_swiglu
from ..model import Llama
from ..spec import ModelSpec
from . import support
from .adapters import AdapterProducts, OneDnnAdapterProducts, Weights, filled
from .choose import attention_backend, fastest_attention
from .kernels.cpu import written_out
from .kernels.onednn import OneDnnProducts
from .loss import chunked_output, cross_entropy
from .offload import Parking, bring_home, offload
from .options import Kernel, StepOptions
from .products import Products, embed

Pick = Callable[[Tensor], Tensor | None]


class Network(ABC):
    module: nn.Module
    vocab: int
    options: StepOptions
    attention: str | None = None
    """The attention back end that was measured to be fastest, once a batch has run."""
    copies: Mapping[Tensor, Tensor] | None = None
    """As `FlatOptimizer` takes them."""

    def passes(
        self, shape: tuple[int, int], packed: bool, device: torch.device, count: int = 1
    ) -> Callable[[], Tensor]:
        """What runs so many forward and backward passes on random ids, and leaves no gradient."""
        ids = torch.randint(self.vocab, shape, generator=torch.Generator().manual_seed(0)).to(device)
        rows = [ids, ids, *[torch.arange(shape[1], device=device).expand_as(ids)] * packed]
        micro = MicroBatch.of(torch.stack(rows), torch.full((), 1 / ids.numel(), device=device))

        def run() -> Tensor:
            losses = [self.backward(*micro) for _ in range(count)]
            self.module.zero_grad()
            return losses[-1]

        return run

    def abridged(self) -> AbstractContextManager[Any]:
        """Within it a pass may leave out what a race between kinds of blocks does not need. Its results are void."""
        return nullcontext()

    def pads_to(self, length: int) -> bool:
        """Whether sequences train the same when they are padded to this length."""
        return True

    def join(self) -> None:  # noqa: B027
        """Part of the way through a backward pass, makes the gradients so far safe to read on the current stream."""

    @abstractmethod
    def backward(self, ids: Tensor, targets: Tensor, positions: Tensor | None, scale: Tensor) -> Tensor:
        """Forward and backward for one micro-batch. Adds to the gradients, and returns the summed loss times scale."""

    @abstractmethod
    def named(self, pick: Pick = Tensor.detach) -> dict[str, Tensor]:
        """As `Llama.named`."""


def named_parameters(module: nn.Module, pick: Pick = Tensor.detach) -> dict[str, Tensor]:
    return {name: picked for name, p in module.named_parameters() if (picked := pick(p)) is not None}


def products_of(options: StepOptions, adapter: bool = False) -> type[Products]:
    if adapter and "adapter" in options.kernels:
        from .kernels.adapter import KernelAdapterProducts

        return KernelAdapterProducts
    if adapter:
        return OneDnnAdapterProducts if "onednn" in options.kernels else AdapterProducts
    return OneDnnProducts if "onednn" in options.kernels else Products


def fused_ops(spec: ModelSpec, options: StepOptions, products: Products) -> Ops:
    """The model's operations, with those that `options.kernels` names replaced."""
    ops = attention_ops(spec, options.kernels)
    if "accumulate" in options.kernels:
        ops = replace(ops, embed=embed, linear=products.linear, swiglu=partial(plain_swiglu, linear=products.linear))
    if {"accumulate", "attention"} <= {*options.kernels} and "flash4" not in options.kernels:
        from .kernels.qkv import projected_attention

        ops = replace(ops, projected_attention=partial(projected_attention, products=products))
    if "cpu" in options.kernels:
        ops = written_out(ops, products)
    if "norm" in options.kernels:
        from .kernels.norm import add_norm

        direct = products if "accumulate" in options.kernels else None
        ops = replace(ops, add_norm=partial(add_norm, products=direct, mixed=options.residual == "mixed"))
    if "swiglu" in options.kernels:
        from .kernels.swiglu import swiglu

        if "epilogue" in options.kernels and not takes_epilogue(spec):
            raise Unsupported("the epilogue kernel needs an MLP without biases whose sizes are multiples of 8")
        epilogue, lean = "epilogue" in options.kernels, "lean" in options.kernels
        ops = replace(ops, swiglu=partial(swiglu, products=products, epilogue=epilogue, lean=lean))
    if options.loss == "epilogue" and not takes_softmax(spec):
        raise Unsupported("loss=epilogue needs a hidden size that is a multiple of 8")
    return ops


def attention_ops(spec: ModelSpec, kernels: Sequence[Kernel]) -> Ops:
    """The plain operations, with the attention that `kernels` names."""
    if "attention" in kernels:
        from .kernels import attention as kernel
        from .kernels import flash4

        if not takes_attention(spec):
            raise Unsupported("the attention kernel needs a head size from 16 to 256 that is a multiple of 8")
        return Ops(attention=flash4.load() if "flash4" in kernels else kernel.attention, pack=kernel.document_bounds)
    if "rope" in kernels:
        from .kernels.rope import split_rotate

        return Ops(attention=partial(attention, split=split_rotate))
    return Ops()


def takes_attention(spec: ModelSpec) -> bool:
    return 16 <= spec.head_dim <= 256 and spec.head_dim % 8 == 0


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
        dtype = support.dtype_of(options.precision)
        stream_dtype = torch.bfloat16 if options.residual == "bf16" else torch.float32
        part |= {"recompute": options.checkpoint, "kept_layers": options.kept_layers}
        super().__init__(spec, **part, dtype=dtype, stream_dtype=stream_dtype, ops=ops)
        self._loss, self._cross_entropy = options.loss, cross_entropy
        self._head_products = products_of(options)(options.precision == "fp8" and spec.vocab % 16 == 0)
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

    def __init__(self, spec: ModelSpec, weights: Weights, options: StepOptions, device: torch.device) -> None:
        fp8, adapter = options.precision == "fp8", isinstance(weights, nn.Module)
        if fp8 and adapter:
            raise Unsupported("an adapter does not train in fp8")
        if "adapter" in options.kernels and not adapter:
            raise Unsupported("the adapter kernel needs a model with an adapter")
        if options.kept_layers >= spec.layers:
            raise Unsupported(f"kept_layers={options.kept_layers} leaves none of the {spec.layers} layers to recompute")
        if fp8 and any(size % 16 for size in (spec.hidden, spec.feed_forward, *spec.qkv_widths)):
            raise Unsupported("fp8 products need hidden, feed-forward and attention widths that are multiples of 16")
        self.options, self._products = options, products_of(options, adapter)(fp8, overlap="overlap" in options.kernels)
        build = partial(CompactModel, spec, options, fused_ops(spec, options, self._products))
        if options.offload and not adapter:
            self.module = filled(build, weights, torch.device("cpu"))
            offload(self.module, device)
        else:
            self.module = filled(build, weights, device)
        if options.offload:
            self.module.keeping_inputs = Parking(device).block
        if "adapter" in options.kernels:
            from .kernels.nf4 import widen

            for matrix in (module for module in self.module.modules() if isinstance(module, Frozen)):
                matrix.widen = widen
        self.vocab, self._chosen = spec.vocab, "attention" in options.kernels

    def backward(self, ids: Tensor, targets: Tensor, positions: Tensor | None, scale: Tensor) -> Tensor:
        model = self.module
        unmasked = positions is None and not model.spec.slides(ids.shape[1])
        if not self._chosen and unmasked:
            self.attention = fastest_attention(model.spec, (len(ids), ids.shape[1]), model.dtype, ids.device)
            self._chosen = True
        with attention_backend(self.attention if unmasked else None):
            loss = model.run(ids, MicroBatch(ids, targets, positions, scale))
            loss.backward()
        self._products.join()
        if self.options.compile:
            support.require_compiled()
        return loss.detach()

    def named(self, pick: Pick = Tensor.detach) -> dict[str, Tensor]:
        if self.options.offload:
            bring_home(self.module)
        return self.module.named(pick)

    def pads_to(self, length: int) -> bool:
        return length <= self.module.spec.longest

    def join(self) -> None:
        self._products.join()
