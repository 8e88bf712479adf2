"""The peer that copies the whole model to every rank: DistributedDataParallel, through accelerate."""

from collections.abc import Mapping
from contextlib import nullcontext

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

from ...optim.batch import Batch, MicroBatch
from ...optim.native.optimizer import TorchAdamW
from ...optim.native.options import StepOptions
from ..worker.job import Job
from .replica import Replicated


def accelerator_for(job: Job, find_unused: bool = False) -> Accelerator:
    ddp = DistributedDataParallelKwargs(
        gradient_as_bucket_view=True, broadcast_buffers=False, find_unused_parameters=find_unused
    )
    return Accelerator(
        cpu=job.device.type == "cpu",
        mixed_precision="no",  # the model casts for itself, as in every other arm
        device_placement=False,
        kwargs_handlers=[ddp],
    )


def _in_bf16(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Under its own name DDP takes this hook only with NCCL, though gloo sums bf16 too."""
    return bf16_compress_hook(group, bucket)


class DataParallel(Replicated):
    """Gradients are exchanged once, during the last backward pass."""

    def __init__(self, job: Job, options: StepOptions) -> None:
        super().__init__(job, options)
        self._accelerator = accelerator_for(job, find_unused=bool(self.replica.unused))  # which costs every pass
        self.features += ["find_unused_parameters=true"] * bool(self.replica.unused)
        self._module = self._accelerator.prepare(self.replica)
        if not isinstance(self._module, torch.nn.parallel.DistributedDataParallel):
            raise RuntimeError(f"accelerate chose {self._accelerator.distributed_type.value}, not DDP")
        if options.low_precision:  # as the other data-parallel arms send theirs
            self._module.register_comm_hook(dist.group.WORLD, _in_bf16)
            self.features.append("comm_hook=bf16")
        self._optimizer = TorchAdamW(self.replica, job.adamw, fused=True)

    def gradients(self, batch: Batch) -> dict[str, Tensor]:
        self._backward(batch)
        gradients = self.replica.named(lambda parameter: parameter.grad)
        self._optimizer.zero_grad()
        return gradients

    def apply(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        self._optimizer.load_gradients(self.replica.named, gradients)
        self._update(lr)

    def weights(self) -> dict[str, Tensor]:
        return self.replica.named()

    def reset(self, weights: Mapping[str, Tensor]) -> None:
        for name, view in self.weights().items():
            view.copy_(weights[name])
        self._optimizer.restart()

    def _pass(self, micro: MicroBatch, last: bool) -> Tensor:
        with nullcontext() if last else self._accelerator.no_sync(self._module):
            self._accelerator.backward(loss := self._module(micro))
        return loss

    def _update(self, lr: float) -> None:
        self._optimizer.set_lr(lr)
        self._optimizer.step()
        self._optimizer.zero_grad()
