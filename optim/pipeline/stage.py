"""A range of the shared model as the module that an engine drives: one tensor in and one out."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..batch import Batch, MicroBatch
from ..errors import Unsupported
from ..layers import Matrix
from ..native import support
from ..native.choose import attention_backend, fastest_attention
from ..native.kernels import onednn
from ..native.kernels.cpu import written_out
from ..native.networks import CompactModel, fused_ops, products_of
from ..native.options import Precision, StepOptions
from ..native.products import Operand, Products
from ..native.tuned import cpu_kernels, tuned_options
from ..spec import ModelSpec
from .packed import PACKED_ROWS, PackedProducts

PLAIN = StepOptions(model="compact", optimizer="fused", micro_batch=1)


@dataclass(frozen=True)
class StageOptions(StepOptions):
    """A step's switches, and two for a stage on a CPU."""

    cpu_ops: bool = False
    """The norm, RoPE and MLP of `cpu_ops`, which stand in for the Triton kernels."""
    packed_weights: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        plain = self.precision == "fp32" and {*self.kernels} - {"onednn"} == {"accumulate"}
        if (self.cpu_ops or self.packed_weights) and not plain:
            raise ValueError("cpu_ops and packed_weights need precision=fp32 and kernels=[accumulate]")


def split(batch: Batch, size: int, device: torch.device) -> list[MicroBatch]:
    """Micro-batches of `size` sequences on the device. The last is filled up with rows that predict nothing."""
    batch = batch.padded_to(len(batch.ids) + -len(batch.ids) % size, batch.ids.shape[1])
    scale = torch.full((), 1 / max(batch.target_count, 1), device=device)
    return [MicroBatch.of(part, scale) for part in batch.upload(device).split(size, dim=1)]


class DeferredProducts(Products):
    """Queues each weight gradient's product, so that the input's gradient can leave for the previous stage first."""

    def __init__(self, products: Products) -> None:
        super().__init__()
        self._products = products
        self.waiting: deque[tuple[Matrix, Operand, Operand]] = deque()
        self._taken = 0

    def multiply(self, a: Operand, b: Operand, bias: Tensor | None = None, room: Tensor | None = None) -> Tensor:
        return self._products.multiply(a, b, bias, room)

    def add_gradient(self, matrix: Matrix, a: Operand, b: Operand) -> None:
        self.waiting.append((matrix, a, b))

    def take(self) -> Callable[[], None]:
        """What runs the products queued since the last call. Such functions must be called in their order."""
        count, self._taken = len(self.waiting) - self._taken, len(self.waiting)

        @torch.no_grad()
        def run() -> None:
            self._taken -= count
            for _ in range(count):
                self._products.add_gradient(*self.waiting.popleft())

        return run


class Stage(nn.Module):
    """Takes ids or the residual stream, and returns the stream or, if `last`, the micro-batch's share of the loss.

    Every rank has the whole batch, so targets and positions never travel: `feed` hands them over, and each call takes
    the next. With `split`, the schedule runs weight gradients apart from the rest of the backward pass.
    """

    def __init__(
        self,
        spec: ModelSpec,
        layers: range,
        first: bool,
        last: bool,
        options: StepOptions,
        split: bool = False,
        cuts: tuple[bool, bool] = (False, False),
    ) -> None:
        super().__init__()
        self.options = options
        self.own_products = "accumulate" in options.kernels
        """Whether weight gradients bypass autograd, so that `weight_work` must follow each backward pass."""
        extra = StageOptions(**vars(options))
        deferred = split and self.own_products
        self.products = products_of(options)(overlap="overlap" in options.kernels and not deferred)
        if deferred:
            self.products = DeferredProducts(self.products)
        self._packed = PackedProducts(self.products) if extra.packed_weights else None
        products = self._packed or self.products
        ops = fused_ops(spec, options, products)
        ops = written_out(ops, products) if extra.cpu_ops else ops
        self.model = CompactModel(spec, options, ops, layers=layers, first=first, last=last, cuts=cuts)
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
        return self.model.run(x, micro)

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
    if (device.type, precision) != ("cpu", "fp32"):
        return StageOptions(**vars(best))
    if "onednn" in cpu_kernels(spec, shape):
        best = replace(best, kernels=(*best.kernels, "onednn"))
    packs = "onednn" in best.kernels and shape[0] * shape[1] <= PACKED_ROWS
    return StageOptions(**vars(best), cpu_ops=True, packed_weights=packs)


def compiled_stage_options(options: StepOptions) -> StepOptions:
    """Compiled blocks in the place of a CPU's kernels. Their backward pass is one piece, so zero-bubble cannot run."""
    return replace(
        PLAIN,
        precision=options.precision,
        loss=options.loss,
        compile=True,
        checkpoint=options.checkpoint,
        micro_batch=options.micro_batch,
    )


def require(options: StepOptions, device: torch.device) -> None:
    """Raises Unsupported for a switch that a stage would not honour."""
    packs = StageOptions(**vars(options)).packed_weights
    for lacking, what in (
        (packs and not (device.type == "cpu" and onednn.available()), "packed_weights without oneDNN on an x86 CPU"),
        (options.model != "compact", "model=transformers"),
        (options.compile and device.type != "cpu", "compile on a GPU"),
        (options.residual != "fp32", f"residual={options.residual}"),
        (options.precision not in ("fp32", "bf16"), f"precision={options.precision}"),
        (options.graph and "accumulate" not in options.kernels, "graph without the accumulate kernel"),
    ):
        if lacking:
            raise Unsupported(f"a pipeline stage does not take {what}")
    support.require(options, device)


class Attention:
    """Keeps to the attention back end that is fastest at each shape, as the single-device step does."""

    def __init__(self, spec: ModelSpec, options: StepOptions) -> None:
        self._spec, self._dtype = spec, torch.bfloat16 if options.low_precision else torch.float32
        self._own_kernel = "attention" in options.kernels
        self._chosen: dict[tuple[int, int], str | None] = {}

    def chosen_for(self, micro: MicroBatch) -> AbstractContextManager[object]:
        if micro.positions is not None or self._own_kernel or self._spec.slides(micro.ids.shape[1]):
            return nullcontext()
        shape = len(micro.ids), micro.ids.shape[1]
        if shape not in self._chosen:
            self._chosen[shape] = fastest_attention(self._spec, shape, self._dtype, micro.ids.device)
        return attention_backend(self._chosen[shape])
