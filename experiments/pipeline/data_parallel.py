"""Builds the arms that give every rank a whole model: the tuned step in a process group, and its peers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...optim.batch import Batch
from ...optim.data_parallel.step import DataParallelStep
from ...optim.native.options import StepOptions
from ...optim.native.step import TrainStep
from ...optim.native.tuner import Tuner
from ...optim.trainer import TorchTrainer, Trainer
from ..worker.job import Job


class Shares(TorchTrainer):
    """Hands a step in a process group this rank's share of each batch."""

    def __init__(self, step: DataParallelStep) -> None:
        self.step_of_rank, self.device, self.tracer = step, step.device, step.tracer
        self._share = partial(Batch.share, rank=dist.get_rank(), ranks=dist.get_world_size())

    def step(self, batch: Batch, lr: float) -> Tensor:
        return self.step_of_rank.step(self._share(batch), lr)

    def gradients(self, batch: Batch) -> Mapping[str, Tensor]:
        return self.step_of_rank.gradients(self._share(batch))

    def apply(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        self.step_of_rank.apply(gradients, lr)

    def weights(self) -> Mapping[str, Tensor]:
        return self.step_of_rank.weights()

    def reset(self, weights: Mapping[str, Tensor]) -> None:
        self.step_of_rank.reset(weights)


def build_data_parallel(job: Job, plain: StepOptions) -> tuple[Trainer, list[str]]:
    """The arm's trainer and its features. `plain` has its precision, micro-batch and checkpointing."""
    if job.arm.engine == "sharded":
        step = tuned(job, plain, dist.group.WORLD)
        assert isinstance(step, DataParallelStep)
        return Shares(step), step.features()
    options = replace(plain, compile=job.device.type == "cuda" if job.arm.compile is None else job.arm.compile)
    peer: Any
    if job.arm.engine == "ddp":
        from .ddp import DataParallel as peer
    elif job.arm.engine == "fsdp2":
        from .fsdp import FullySharded as peer
    else:
        from .zero import Zero2 as peer
    trainer = peer(job, options)
    options = options if trainer.replica.compact else replace(options, model="transformers")
    return trainer, options.features() + trainer.features


def tuned(job: Job, plain: StepOptions, group: dist.ProcessGroup | None = None) -> TrainStep:
    """The native family's tuned step, for any model, on one device or on a rank's share of the batch."""
    arm, workload = job.arm, job.config.workload
    shape = -(-workload.batch_size // (group.size() if group else 1)), workload.seq_len
    stated: dict[str, Any] = {"precision": plain.precision, "checkpoint": plain.checkpoint, "offload": False}
    if plain.micro_batch and plain.micro_batch < shape[0]:
        stated["micro_batch"] = plain.micro_batch
    stated |= {name: value for name in ("graph", "compile") if (value := getattr(arm, name)) is not None}
    tuner = Tuner(*job.sources(plain.precision), job.device, shape, workload.documents == "isolated", stated)
    return tuner.step(TrainStep, job.adamw, group)
