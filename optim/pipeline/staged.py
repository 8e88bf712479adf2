"""What makes a pipeline the same training as one process, whichever engine moves its micro-batches."""

from abc import abstractmethod
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..batch import Batch, MicroBatch
from ..errors import Unsupported
from ..native.optimizer import optimizer_for
from ..native.options import StepOptions
from ..native.step import compiling
from ..native.support import require_compiled
from ..spec import ModelSpec
from ..trainer import AdamWSettings, TorchTrainer
from .alike import checksum, ranks_agree
from .graphed import GraphedStage, fixed_gradients, stage_class
from .order import most_in_flight
from .plan import Plan, require_micro_batches, splits_backward
from .stage import PLAIN, Attention, require, split
from .tied import Tied
from .tracing.tracer import Tracer

# Comparing the ranks' batches makes the host wait for the device, so it is done in the first steps and then seldom.
FIRST_COMPARED, COMPARED_EVERY = 3, 100


class StagedTrainer(TorchTrainer):
    """This rank's stages and their optimizer. Every rank of the default process group makes the same calls.

    Each rank is given the whole batch, and each gets the loss back. A tied embedding that lies on two ranks gets the
    sum of both gradients on both, and counts once in the norm that all ranks clip by.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Tensor],
        plan: Plan,
        options: StepOptions = PLAIN,
        settings: AdamWSettings | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.plan, self.options, self.rank = plan, options, dist.get_rank()
        self.device = torch.empty(0, device=device).device
        if (plan.ranks, sum(plan.partition)) != (dist.get_world_size(), spec.layers):
            found = f"{sum(plan.partition)} layers on {plan.ranks}"
            raise ValueError(
                f"expected a plan for {spec.layers} layers on {dist.get_world_size()} ranks, found {found}"
            )
        if options.micro_batch is None:
            raise ValueError("a pipeline needs options.micro_batch, the sequences in each micro-batch")
        if options.compile and splits_backward(plan.schedule):
            raise Unsupported("a pipeline stage does not take compile under zero-bubble, which splits its passes")
        require(options, self.device)
        self.micro_batch, last = options.micro_batch, plan.stages - 1
        with self.device:
            self.stages = {
                index: stage_class(options)(
                    spec,
                    plan.layers(index),
                    index == 0,
                    index == last,
                    options,
                    splits_backward(plan.schedule),
                    plan.cuts(index),
                )
                for index in plan.stages_of(self.rank)
            }
        self._tied: Tied | None = None
        if spec.tied:
            self._tie(plan.owner(last))
        self._has_copies = spec.tied and plan.owner(last) != 0
        self.module = nn.ModuleList(self.stages.values())
        self._load(weights)
        self.optimizer = optimizer_for(self.module, options, settings or AdamWSettings())
        self.tracer = Tracer(self.device, self.rank)
        self.grad_norm = torch.zeros((), device=self.device)
        """The whole model's, before the last update clipped it."""
        self._attention = Attention(spec, options)
        self._fixed = fixed_gradients(self.module) if options.graph else {}
        self._shape: tuple[object, ...] = ()
        self._count = self._batches = 0

    @abstractmethod
    def _prepare(self, micro_batches: list[MicroBatch]) -> None:
        """Make the engine ready for this number and shape of micro-batches."""

    @abstractmethod
    def _run(self, micro_batches: list[MicroBatch]) -> None:
        """Every forward and backward pass of a step, which leaves this rank's gradients in its parameters."""

    def step(self, batch: Batch, lr: float) -> Tensor:
        return self._update(lr, self._backward(batch))

    def gradients(self, batch: Batch) -> dict[str, Tensor]:
        self._backward(batch)
        gradients = self._named(lambda parameter: parameter.grad)
        self.optimizer.zero_grad()
        return gradients

    def apply(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        self.optimizer.load_gradients(self._named, gradients)
        self._update(lr, torch.zeros((), device=self.device))

    def weights(self) -> dict[str, Tensor]:
        return self._named(Tensor.detach)

    def reset(self, weights: Mapping[str, Tensor]) -> None:
        self._load(weights)
        self.optimizer.restart()

    def _load(self, weights: Mapping[str, Tensor]) -> None:
        for stage in self.stages.values():
            stage.model.load(weights)
        if self._has_copies and not ranks_agree(checksum([self._tied.weight]) if self._tied else None, self.device):
            raise ValueError(
                "expected the same weights on all ranks, and their tied embeddings differ; "
                "load one checkpoint on all, or build the model from one seed"
            )

    def _compare(self, batch: Batch) -> None:
        """The first rank's ids meet the last one's targets, and a transfer of the wrong size ends the process."""
        if self._batches < FIRST_COMPARED or self._batches % COMPARED_EVERY == 0:
            parts = [part for part in (batch.ids, batch.targets, batch.positions) if part is not None]
            if not ranks_agree(checksum(parts), self.device):
                raise ValueError(
                    "expected the same whole batch on all ranks of a pipeline, and theirs differ; "
                    "give every rank the same data in the same order, with no DistributedSampler"
                )
        self._batches += 1

    def _tie(self, last_rank: int) -> None:
        models = [stage.model for stage in self.stages.values()]
        if last_rank == 0:  # a V has both ends on one rank, where they can be one parameter
            if self.rank == 0:
                models[-1].head = models[0].embedding
        elif self.rank == 0:
            self._tied = Tied(models[0].embedding.weight, last_rank)
        elif self.rank == last_rank:
            self._tied = Tied(models[-1].head.weight, 0)

    def _before_backward(self, stage: int, micro_batch: int) -> None:
        """An engine calls this once the pass's input has been asked for."""
        if self._tied and stage == 0 and micro_batch == self._count - 1:
            self._tied.start()

    def _named(self, pick: Callable[[Tensor], Tensor | None]) -> dict[str, Tensor]:
        return {name: view for stage in self.stages.values() for name, view in stage.model.named(pick).items()}

    def _backward(self, batch: Batch) -> Tensor:
        """Returns the loss on the rank that has the last stage, and zero on the others."""
        self._compare(batch)
        micro_batches = split(batch, self.micro_batch, self.device)
        first, count = micro_batches[0], len(micro_batches)
        self._count = count
        rows = batch.ids.unique().to(self.device) if self._tied else None  # now, while the device is idle
        for parameter in self.optimizer.parameters:
            parameter.grad = self._fixed.get(parameter)
        with self._attention.chosen_for(first), compiling(self.options):
            shape = count, first.ids.shape, first.positions is None
            if shape != self._shape:
                require_micro_batches(self.plan.schedule, self.plan.ranks, count)
                for index, stage in self.stages.items():
                    if isinstance(stage, GraphedStage):
                        stage.capture(most_in_flight(self.plan, index, count), first)
                self._prepare(micro_batches)
                self._shape = shape
            if self._fixed:
                torch._foreach_zero_(list(self._fixed.values()))
            for stage in self.stages.values():
                stage.feed(micro_batches)
            self._run(micro_batches)
        if self.options.compile and any(stage.model.blocks for stage in self.stages.values()):
            require_compiled()
        if self._tied and rows is not None:
            self._tied.finish(rows)
        losses = [loss for stage in self.stages.values() for loss in stage.losses]
        return torch.stack(losses).sum() if losses else torch.zeros((), device=self.device)

    def _update(self, lr: float, loss: Tensor) -> Tensor:
        with self.tracer.span("optimizer"):
            square = self.optimizer.grad_norm().double() ** 2
            if self._tied is not None and self.rank != 0:
                square -= torch.linalg.vector_norm(self._tied.weight.grad).double() ** 2
            totals = torch.stack([square, loss.double()])
        dist.all_reduce(totals)  # the loss rides along with the norm
        with self.tracer.span("optimizer"):
            self.grad_norm = totals[0].sqrt().float()
            self.optimizer.set_lr(lr)
            self.optimizer.step(self.grad_norm)
            self.optimizer.zero_grad()
        return totals[1]
