"""The peer that copies the whole model to every rank: DistributedDataParallel, through accelerate."""

from collections.abc import Mapping
from contextlib import nullcontext

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor

from ...optim.batch import Batch
from ...optim.native.optimizer import optimizer_for
from ...optim.native.options import StepOptions
from ...optim.pipeline.stage import Attention, Stage, require, split
from ...optim.trainer import TorchTrainer
from ..worker.job import Job


class DataParallel(TorchTrainer):
    """Each rank takes an equal share of the batch. Gradients are exchanged once, during the last backward pass."""

    def __init__(self, job: Job, options: StepOptions) -> None:
        assert options.micro_batch is not None
        require(options, job.device)
        self.device, self._micro_batch = job.device, options.micro_batch
        self._accelerator = Accelerator(
            cpu=job.device.type == "cpu",
            mixed_precision="no",  # the model casts for itself, as in every other arm
            device_placement=False,
            kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True, broadcast_buffers=False)],
        )
        with job.device:
            self._stage = Stage(job.spec, range(job.spec.layers), True, True, options)
        self._stage.model.load(job.weights)
        self._module = self._accelerator.prepare(self._stage)
        if not isinstance(self._module, torch.nn.parallel.DistributedDataParallel):
            raise RuntimeError(f"accelerate chose {self._accelerator.distributed_type.value}, not DDP")
        self._optimizer = optimizer_for(self._stage, options, job.adamw)
        self._attention = Attention(job.spec, options)

    def step(self, batch: Batch, lr: float) -> Tensor:
        loss = self._backward(batch)
        self._update(lr)
        return self._accelerator.reduce(loss, "mean")

    def gradients(self, batch: Batch) -> dict[str, Tensor]:
        self._backward(batch)
        gradients = self._stage.model.named(lambda parameter: parameter.grad)
        self._optimizer.zero_grad()
        return gradients

    def apply(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        self._optimizer.load_gradients(self._stage.model.named, gradients)
        self._update(lr)

    def weights(self) -> dict[str, Tensor]:
        return self._stage.model.named()

    def reset(self, weights: Mapping[str, Tensor]) -> None:
        self._stage.model.load(weights)
        self._optimizer.restart()

    def _backward(self, batch: Batch) -> Tensor:
        ranks, rank = self._accelerator.num_processes, self._accelerator.process_index
        rows = -(-len(batch.ids) // ranks)
        share = batch.padded_to(rows * ranks, batch.ids.shape[1]).rows(slice(rank * rows, (rank + 1) * rows))
        micro_batches = split(share, min(self._micro_batch, rows), self.device)
        micro_batches[0].scale.mul_(ranks)  # they all hold this one tensor; DDP averages where a sum is wanted
        self._stage.feed(micro_batches)
        with self._attention.chosen_for(micro_batches[0]):
            for micro in micro_batches:
                with nullcontext() if micro is micro_batches[-1] else self._accelerator.no_sync(self._module):
                    self._accelerator.backward(self._module(micro.ids))
        return torch.stack(self._stage.losses).sum()

    def _update(self, lr: float) -> None:
        self._optimizer.set_lr(lr)
        self._optimizer.step()
        self._optimizer.zero_grad()
