"""A range of the shared model as the module that an engine drives: one tensor in and one out."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..errors import Unsupported
from ..layers import Matrix
from ..model import Llama
from ..native import support
from ..native.choose import attention_backend, fastest_attention
from ..native.loss import chunked_output, cross_entropy
from ..native.networks import fused_ops
from ..native.optimizer import FlatAdamW, Optimizer, TorchAdamW
from ..native.options import Precision, StepOptions
from ..native.products import Operand, Products
from ..native.tuned import tuned_options
from ..spec import ModelSpec
from ..trainer import AdamWSettings
from .cpu_ops import written_out
from .grouped import GroupedProducts
from .packed import PackedProducts, can_pack

PLAIN = StepOptions(model="compact", optimizer="fused", micro_batch=1)


@dataclass(frozen=True)
class StageOptions(StepOptions):
    """A step's switches, and three for the small micro-batches of a stage on a CPU."""

    cpu_ops: bool = False
    """The norm, RoPE and MLP of `cpu_ops`, which stand in for the Triton kernels."""
    packed_weights: bool = False
    grouped_gradients: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for_cpu = self.cpu_ops or self.packed_weights or self.grouped_gradients
        if for_cpu and (self.precision, self.kernels) != ("fp32", ("accumulate",)):
            raise ValueError(
                "cpu_ops, packed_weights and grouped_gradients need precision=fp32 and kernels=[accumulate]"
            )


class MicroBatch(NamedTuple):
    ids: Tensor
    targets: Tensor
    positions: Tensor | None
    scale: Tensor
    """1 over the whole batch's targets, so that micro-batches with few targets weigh little."""


def split(batch: Batch, size: int, device: torch.device) -> list[MicroBatch]:
    """Micro-batches of `size` sequences on the device. The last is filled up with rows that predict nothing."""
    batch = batch.padded_to(len(batch.ids) + -len(batch.ids) % size, batch.ids.shape[1])
    rows = torch.stack([batch.ids, batch.targets, *([] if batch.positions is None else [batch.positions])])
    rows = (rows.pin_memory() if device.type == "cuda" else rows).to(device, non_blocking=True)
    scale = torch.full((), 1 / max(batch.target_count, 1), device=device)
    return [MicroBatch(p[0], p[1], p[2] if len(p) > 2 else None, scale) for p in rows.split(size, dim=1)]


class DeferredProducts(Products):
    """Queues each weight gradient's product, so that the input's gradient can leave for the previous stage first."""

    def __init__(self, gradients: Products | None = None) -> None:
        super().__init__()
        self._gradients = gradients or Products()
        self.waiting: deque[tuple[Matrix, Operand, Operand]] = deque()
        self._taken = 0

    def add_gradient(self, matrix: Matrix, a: Operand, b: Operand) -> None:
        self.waiting.append((matrix, a, b))

    def take(self) -> Callable[[], None]:
        """What runs the products queued since the last call. Such functions must be called in their order."""
        count, self._taken = len(self.waiting) - self._taken, len(self.waiting)

        @torch.no_grad()
        def run() -> None:
            self._taken -= count
            for _ in range(count):
                self._gradients.add_gradient(*self.waiting.popleft())

        return run


class _ChunkedLoss(torch.autograd.Function):
    """The output layer's own gradient is added in the forward pass, so the loss must not be scaled afterwards."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Matrix, micro: MicroBatch, options: StepOptions) -> Tensor:
        fused, epilogue = options.loss == "fused", options.loss == "epilogue"
        loss, gradient = chunked_output(hidden, head, micro.targets, micro.scale, fused=fused, epilogue=epilogue)
        ctx.save_for_backward(gradient)
        return loss

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0], None, None, None


class Stage(nn.Module):
    """Takes ids or the residual stream, and returns the stream or, if `last`, the micro-batch's share of the loss.

    Every rank has the whole batch, so targets and positions never travel: `feed` hands them over, and each call takes
    the next. With `split`, the schedule runs weight gradients apart from the rest of the backward pass.
    """

    def __init__(
        self, spec: ModelSpec, layers: range, first: bool, last: bool, options: StepOptions, split: bool = False
    ) -> None:
        super().__init__()
        self.options = options
        self.own_products = "accumulate" in options.kernels
        """Whether weight gradients bypass autograd, so that `weight_work` must follow each backward pass."""
        extra = StageOptions(**vars(options))
        self.grouped = GroupedProducts() if extra.grouped_gradients else None
        """If there is one, its `finish` must follow a step's last pass."""
        self.products: Products
        if split and self.own_products:
            self.products = DeferredProducts(self.grouped)
        else:
            self.products = self.grouped or Products(overlap="overlap" in options.kernels)
        self._packed = PackedProducts(self.products) if extra.packed_weights else None
        products = self._packed or self.products
        ops = fused_ops(spec, options, products)
        self.model = Llama(
            spec,
            layers,
            first=first,
            last=last,
            dtype=compute_dtype(options),
            ops=written_out(ops, products) if extra.cpu_ops else ops,
            recompute=options.checkpoint,
        )
        self.losses: list[Tensor] = []
        self._pending: Iterator[MicroBatch] = iter(())

    def feed(self, micro_batches: Iterable[MicroBatch]) -> None:
        """Starts a step. The weights must stay as they are until its last pass."""
        self._pending, self.losses = iter(micro_batches), []
        if self._packed:
            self._packed.forget()

    def forward(self, x: Tensor) -> Tensor:
        out = self.compute(x, next(self._pending))
        if self.model.last:
            self.losses.append(out.detach())
        return out

    def compute(self, x: Tensor, micro: MicroBatch) -> Tensor:
        hidden = self.model(x, micro.positions)
        if not self.model.last:
            return hidden
        if self.options.loss == "full":
            return cross_entropy(self.model.logits(hidden), micro.targets, micro.scale)
        return _ChunkedLoss.apply(hidden, self.model.head, micro, self.options)

    def weight_work(self) -> Callable[[], None]:
        """Call right after a backward pass. Returns what completes that pass's weight gradients."""
        return self.products.take() if isinstance(self.products, DeferredProducts) else self.products.join

    def examples(self, micro: MicroBatch) -> tuple[Tensor, Tensor]:
        """Tensors like the stage's input and output."""
        shape, device = (*micro.ids.shape, self.model.spec.hidden), micro.ids.device

        def stream() -> Tensor:
            return torch.ones(shape, device=device, requires_grad=True)

        x = micro.ids.clone() if self.model.first else stream()
        return x, torch.ones((), device=device, requires_grad=True) if self.model.last else stream()


def tuned_stage_options(
    spec: ModelSpec, device: torch.device, shape: tuple[int, int], precision: Precision, packed: bool = False
) -> StageOptions:
    """The best options for micro-batches of this shape. The residual stream crosses between ranks, and stays fp32."""
    best = replace(tuned_options(spec, device, shape, precision, packed), residual="fp32", micro_batch=shape[0])
    on_cpu = device.type == "cpu" and precision == "fp32"
    return StageOptions(**vars(best), cpu_ops=on_cpu, packed_weights=on_cpu and can_pack(), grouped_gradients=on_cpu)


def compute_dtype(options: StepOptions) -> torch.dtype:
    return torch.bfloat16 if options.low_precision else torch.float32


def require(options: StepOptions, device: torch.device) -> None:
    """Raises Unsupported for a switch that a stage would not honour."""
    packs = StageOptions(**vars(options)).packed_weights
    for lacking, what in (
        (packs and not (device.type == "cpu" and can_pack()), "packed_weights without oneDNN on an x86 CPU"),
        (options.model != "compact", "model=transformers"),
        (options.compile, "compile"),
        (options.residual != "fp32", f"residual={options.residual}"),
        (options.precision not in ("fp32", "bf16"), f"precision={options.precision}"),
        (options.graph and "accumulate" not in options.kernels, "graph without the accumulate kernel"),
    ):
        if lacking:
            raise Unsupported(f"a pipeline stage does not take {what}")
    support.require(options, device)


def optimizer_for(module: nn.Module, options: StepOptions, settings: AdamWSettings) -> Optimizer:
    if options.optimizer == "flat":
        return FlatAdamW(module, settings, compute_dtype(options))
    return TorchAdamW(module, settings, fused=options.optimizer == "fused")


class Attention:
    """Keeps to the attention back end that is fastest at each shape, as the single-device step does."""

    def __init__(self, spec: ModelSpec, options: StepOptions) -> None:
        self._spec, self._dtype = spec, compute_dtype(options)
        self._own_kernel = "attention" in options.kernels
        self._chosen: dict[tuple[int, int], str | None] = {}

    def chosen_for(self, micro: MicroBatch) -> AbstractContextManager[object]:
        if micro.positions is not None or self._own_kernel:
            return nullcontext()
        shape = len(micro.ids), micro.ids.shape[1]
        if shape not in self._chosen:
            self._chosen[shape] = fastest_attention(self._spec, shape, self._dtype, micro.ids.device)
        return attention_backend(name) if (name := self._chosen[shape]) else nullcontext()
