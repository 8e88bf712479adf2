"""The peer that shards gradients and moments: DeepSpeed's ZeRO stage 2."""

import math
from collections.abc import Mapping
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from ...optim.batch import Batch, MicroBatch
from ...optim.data_parallel.buckets import BUCKET_ELEMENTS
from ...optim.native.optimizer import decay_groups
from ...optim.native.options import StepOptions
from ...optim.pipeline.deepspeed_engine import import_deepspeed
from ..worker.job import Job
from .replica import Replicated


def _pass_over_unused(adamw: torch.optim.Optimizer, *_: object) -> None:
    """The engine gives zeros for a missing gradient, with which AdamW would decay a weight that it should leave."""
    for shard in (shard for group in adamw.param_groups if group.get("unused") for shard in group["params"]):
        if shard.grad is not None and not shard.grad.any():
            shard.grad = None


class Zero2(Replicated):
    def __init__(self, job: Job, options: StepOptions) -> None:
        super().__init__(job, options)
        deepspeed, settings = import_deepspeed(), job.adamw
        deepspeed.init_distributed(dist.get_backend())
        unused = self.replica.unused
        groups = decay_groups(self.replica, settings, {*self.replica.parameters()} - unused)
        groups += [group | {"unused": True} for group in decay_groups(self.replica, settings, unused)]
        groups = [group for group in groups if group["params"]]
        self._adamw = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=True)
        if unused:
            self._adamw.register_step_pre_hook(_pass_over_unused)
        config = {
            "train_micro_batch_size_per_gpu": options.micro_batch,
            "gradient_clipping": settings.clip_norm if settings.clip_norm < math.inf else 0.0,
            "bf16": {"enabled": options.low_precision},
            "zero_optimization": {
                "stage": 2,
                "overlap_comm": job.device.type == "cuda",
                "reduce_bucket_size": BUCKET_ELEMENTS,  # by default a small model is one bucket, with no overlap
            },
            "steps_per_print": 2**62,
            "timers": {"throughput": {"enabled": False}},  # they wait for the GPU
        }
        buffers = {name: buffer.clone() for name, buffer in self.replica.named_buffers()}
        self._engine: Any = deepspeed.initialize(model=self.replica, optimizer=self._adamw, config=config)[0]
        for name, buffer in buffers.items():  # in bf16 it has rounded them too, RoPE's frequencies among them
            self.replica.get_buffer(name).data = buffer
        self._utils = deepspeed.utils
        self.reset(job.weights)  # and the weights from which it took its masters

    def gradients(self, batch: Batch) -> dict[str, Tensor]:
        self._backward(batch)
        gradients = self._whole(self._gradient)
        with patch.object(self._adamw, "step"):  # only the engine's own step drops its gradients
            self._engine.step()
        return gradients

    def apply(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        merged = self._merged(gradients)
        self._pass(None, last=True)  # the engine has a place for gradients only after a backward pass
        for parameter, whole in merged.items():
            self._utils.safe_set_full_grad(parameter, whole)
        self._update(lr)

    def weights(self) -> dict[str, Tensor]:
        return self._whole(self._utils.safe_get_full_fp32_param)

    def reset(self, weights: Mapping[str, Tensor]) -> None:
        for parameter, whole in self._merged(weights).items():
            self._utils.safe_set_full_fp32_param(parameter, whole)
            parameter.data.copy_(whole)
        for state in self._adamw.state.values():
            for tensor in state.values():
                tensor.zero_()

    def _gradient(self, parameter: Tensor) -> Tensor | None:
        whole = self._utils.safe_get_full_grad(parameter)
        return None if whole is not None and parameter in self.replica.unused and not whole.any() else whole

    def _pass(self, micro: MicroBatch | None, last: bool) -> Tensor:
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(loss := self._engine(micro))
        return loss

    def _update(self, lr: float) -> None:
        for group in self._adamw.param_groups:
            group["lr"] = lr
        self._engine.step()
