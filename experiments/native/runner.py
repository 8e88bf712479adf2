"""Builds a native arm inside its worker."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...optim.batch import Batch
from ...optim.errors import Unsupported
from ...optim.native import support
from ...optim.native.options import StepOptions
from ...optim.native.step import TrainStep
from ...optim.native.tuned import tuned_options
from ..job import Job, Subject
from ..meters import meter_for
from . import NativeArm


class PaddedStep(TrainStep):
    """Trains each document in a row of its own, padded to the batch's longest."""

    def step(self, batch: Batch, lr: float) -> Tensor:
        return super().step(batch.unpacked(), lr)

    def gradients(self, batch: Batch) -> dict[str, Tensor]:
        return super().gradients(batch.unpacked())


def build(job: Job) -> Subject:
    arm: NativeArm = job.arm
    if arm.peer:
        from .peers import build_peer

        return build_peer(job)
    options = _tuned(job) if arm.tuned else StepOptions(**arm.switches())
    support.require(options, job.device)
    kind = PaddedStep if arm.padded else TrainStep
    if arm.padded and options.micro_batch is None:  # as many rows at once as the packed arms have
        options = replace(options, micro_batch=job.config.workload.batch_size)
    if options.model == "compact":
        step = kind.from_weights(job.spec, job.weights, options, job.adamw, job.device)
    else:
        step = kind.from_transformers(job.transformers_model(job.device), options, job.adamw, job.device)
    return Subject(
        step,
        options.precision,
        meter_for(job.device),
        features=options.features() + ["padded=true"] * bool(arm.padded),
        details=lambda: details(job, options.micro_batch, step.network.attention),
    )


def details(job: Job, micro_batch: int | None, attention: str | None) -> dict[str, Any]:
    facts: dict[str, Any] = {"micro_batch": micro_batch or job.config.workload.batch_size}
    if attention:
        facts["attention"] = attention
    if job.device.type == "cpu":
        facts["threads"] = torch.get_num_threads()
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        counts: Mapping[str, int] = dynamo.counters["inductor"]
        if counts["fxgraph_cache_miss"] or counts["fxgraph_cache_hit"]:  # set-up time depends on it
            facts["compile_cache"] = "cold" if counts["fxgraph_cache_miss"] else "warm"
    return facts


def _tuned(job: Job) -> StepOptions:
    stated, workload = job.arm.switches(), job.config.workload
    try:
        spec = job.spec
    except Unsupported:
        if stated.get("precision") == "fp8":
            raise
        spec = None
    shape = stated.get("micro_batch", workload.batch_size), workload.seq_len
    packed = workload.documents == "isolated" and not job.arm.padded
    best = tuned_options(spec, job.device, shape, stated.get("precision"), packed)
    try:
        return replace(best, **stated)
    except ValueError as error:
        raise Unsupported(f"here tuned has {', '.join(best.features())}, and {error}") from None
