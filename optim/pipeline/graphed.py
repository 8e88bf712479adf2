"""A stage whose passes replay as CUDA graphs. Micro-batches are small, so launching kernels is much of their time."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..batch import MicroBatch
from ..native.options import StepOptions
from .stage import DeferredProducts, Stage


class _Slot:
    """The graphs and the memory for one micro-batch in flight. Slots interleave freely, so each has its own pool."""

    def __init__(self, stage: Stage, micro: MicroBatch, stream: torch.cuda.Stream) -> None:
        positions = None if micro.positions is None else micro.positions.clone()
        self.micro = micro._replace(targets=micro.targets.clone(), positions=positions, scale=micro.scale.clone())
        self.x, self.dy = stage.examples(micro)
        self.dy.requires_grad_(False)
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        self.weights: torch.cuda.CUDAGraph | None = None
        pool = torch.cuda.graph_pool_handle()

        def capturing(graph: torch.cuda.CUDAGraph) -> torch.cuda.graph:
            # NCCL's watchdog thread polls events all the while, which a global capture would forbid.
            return torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")

        with capturing(self.forward):
            out = Stage.compute(stage, self.x, self.micro)
        with capturing(self.backward):
            out.backward(self.dy)
            stage.products.join()
        if isinstance(stage.products, DeferredProducts) and stage.products.waiting:
            self.weights = torch.cuda.CUDAGraph()
            with capturing(self.weights):
                stage.products.take()()
        self.out = out.detach()


class _Replay(torch.autograd.Function):
    """Returns copies: the engine may still be sending a result when the slot is used again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, slot: _Slot, finished: list[_Slot]) -> Tensor:
        ctx.slot, ctx.finished = slot, finished
        slot.x.copy_(x)
        slot.forward.replay()
        return slot.out.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None, None, None]:
        slot = ctx.slot
        slot.dy.copy_(dy)
        slot.backward.replay()
        ctx.finished.append(slot)
        return None if slot.x.grad is None else slot.x.grad.clone(), None, None, None


class GraphedStage(Stage):
    """Call `capture` first. The graphs add to the gradient tensors that the parameters had at that time."""

    def capture(self, slots: int, micro: MicroBatch) -> None:
        """Waits for the device, so no transfer may be pending. Leaves garbage in the gradients."""
        self._free: deque[_Slot] = deque()
        self._finished: list[_Slot] = []
        self._anchor = torch.zeros((), device=micro.ids.device, requires_grad=True)  # ids alone start no backward pass
        # One eager pass compiles the kernels. cuBLAS and autograd keep state for each stream, so it uses the same one.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            x, dy = self.examples(micro)
            super().compute(x, micro).backward(dy.detach())
            super().weight_work()()
        stream.synchronize()
        self._free.extend(_Slot(self, micro, stream) for _ in range(slots))

    def compute(self, x: Tensor, micro: MicroBatch) -> Tensor:
        slot = self._free.popleft()
        if self.model.last:
            slot.micro.targets.copy_(micro.targets)
            slot.micro.scale.copy_(micro.scale)
        if slot.micro.positions is not None and micro.positions is not None:
            slot.micro.positions.copy_(micro.positions)
        return _Replay.apply(x, self._anchor, slot, self._finished)

    def weight_work(self) -> Callable[[], None]:
        slot = self._finished.pop()

        def run() -> None:
            if slot.weights is not None:
                slot.weights.replay()
            self._free.append(slot)

        return run


def stage_class(options: StepOptions) -> type[Stage]:
    return GraphedStage if options.graph else Stage


def fixed_gradients(module: torch.nn.Module) -> dict[Tensor, Tensor]:
    """Give every parameter a gradient tensor that graphs can add to: its place in a flat buffer, where it has one."""
    slots = {part.weight: part.slot for part in module.modules() if getattr(part, "slot", None) is not None}
    gradients: dict[Tensor, Any] = {p: slots[p] if p in slots else torch.zeros_like(p) for p in module.parameters()}
    for parameter, gradient in gradients.items():
        parameter.grad = gradient
    return gradients


def idle_pool_bytes() -> int:
    """Memory that graphs keep for their activations. The allocator counts it as free, but nothing else can use it."""
    pools = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    return sum(segment["total_size"] - segment["allocated_size"] for segment in pools)
