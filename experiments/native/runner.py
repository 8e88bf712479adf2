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
from ..worker.job import Job, Subject
from ..worker.meters import meter_for
from .padding import padded_rows
from .settings import NativeArm


class PaddedStep(TrainStep):
    """Trains each document in a row of its own."""

    tokens_at_once: int

    def _upload(self, batch: Batch) -> None:
        batch, self._parts = padded_rows(batch, self.tokens_at_once)
        super()._upload(batch)

    def _micro_batches(self) -> list[Tensor]:
        return [self._inputs[:, rows, columns] for rows, columns in self._parts]


def build(job: Job) -> Subject:
    arm: NativeArm = job.arm
    if arm.peer:
        from .peers import build_peer

        return build_peer(job)
    options = _tuned(job) if arm.tuned else StepOptions(**arm.switches())
    support.require(options, job.device)
    kind = PaddedStep if arm.padded else TrainStep
    if options.model == "compact":
        step = kind.from_weights(job.spec, job.weights, options, job.adamw, job.device)
    else:
        step = kind.from_transformers(job.transformers_model(job.device), options, job.adamw, job.device)
    if isinstance(step, PaddedStep):
        workload = job.config.workload
        step.tokens_at_once = (options.micro_batch or workload.batch_size) * workload.seq_len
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
    # Padded rows change shape from step to step. A graph would be captured again and cuDNN would plan again for each,
    # so they get no graph, and the attention kernel of packed rows.
    best = tuned_options(spec, job.device, shape, stated.get("precision"), packed=workload.documents == "isolated")
    best = replace(best, graph=best.graph and not job.arm.padded)
    try:
        return replace(best, **stated)
    except ValueError as error:
        raise Unsupported(f"here tuned has {', '.join(best.features())}, and {error}") from None
