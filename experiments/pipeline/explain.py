"""Why a pipeline has its speed: extra steps after the timed passes give its timeline, its bubble and its memory."""

from dataclasses import replace
from typing import Any

from ...optim.batch import Batch
from ...optim.errors import Unsupported
from ...optim.pipeline.plan import require_micro_batches
from ...optim.pipeline.staged import StagedTrainer
from ...optim.pipeline.tracing.activations import peak_activation_bytes
from ...optim.pipeline.tracing.timeline import Span, busy_seconds, with_transfers
from ...receipts.families.pipeline import ideal_bubble
from ...receipts.families.pipeline_details import MAX_EVENTS
from ..worker.job import Job
from ..worker.meters import Meter
from .data_parallel import Shares
from .group import Group
from .settings import PipelineConfig

TRACED_STEPS = 3


def explain(job: Job, trainer: StagedTrainer, group: Group, meter: Meter) -> dict[str, Any]:
    """Every rank calls it, and gets the same facts."""
    assert isinstance(job.config, PipelineConfig)
    plan, batch = trainer.plan, job.batch(0)
    count = len(batch.ids) // trainer.micro_batch
    job.progress("tracing")
    activation_bytes = _activation_bytes(trainer, batch)  # takes a step, whose peak the meter then has
    stages = group.gather(
        {
            "rank": trainer.rank,
            "device": meter.device.name,
            "layers": [list(plan.span(stage)) for stage in trainer.stages],
            "parameters": sum(parameter.numel() for parameter in trainer.module.parameters()),
            "peak_memory_bytes": meter.peak_bytes(),
            "peak_activation_bytes": activation_bytes,
        }
    )
    facts: dict[str, Any] = {"schedule": plan.schedule, "partition": list(plan.partition)}
    facts |= {"micro_batches": count, "stages": stages}
    spans = [] if group.seat.shared else with_transfers(_typical_step(trainer, group, batch), plan.stages)
    if 0 < len(spans) <= MAX_EVENTS:
        seconds = max(span.end for span in spans)
        for stage in stages:
            busy = busy_seconds(spans, stage["rank"])
            stage |= {"busy_seconds": round(busy, 6), "idle_seconds": round(seconds - busy, 6)}
        ideal, formula = ideal_bubble(plan.schedule, plan.ranks, count)
        idle = sum(stage["idle_seconds"] for stage in stages) / (plan.ranks * seconds)
        facts |= {"timeline": _timeline(spans), "bubble": {"measured": idle, "ideal": ideal, "formula": formula}}
    if counts := job.config.pipeline.memory_sweep:
        facts["memory_sweep"] = [_memory(job, trainer, group, meter, count) for count in sorted(set(counts))]
    return facts


def explain_shares(job: Job, trainer: Shares, group: Group) -> dict[str, Any]:
    """A data-parallel step's timeline, in which all of a rank's passes are one task."""
    job.progress("tracing")
    if group.seat.shared:
        return {}
    return {"timeline": _timeline(_typical_step(trainer, group, job.batch(0), in_a_row=job.device.type == "cuda"))}


def _timeline(spans: list[Span]) -> dict[str, Any]:
    events = [list(span._replace(start=round(span.start, 6), end=round(span.end, 6))) for span in spans]
    seconds = round(max(span.end for span in spans), 6)
    return {"evidence": "measured", "seconds": seconds, "columns": list(Span._fields), "events": events}


def _typical_step(trainer: StagedTrainer | Shares, group: Group, batch: Batch, in_a_row: bool = False) -> list[Span]:
    """All ranks' spans for the step of median length. Each rank counts from the moment that it left a barrier.

    With `in_a_row`, it counts from the end of a step before, whose new weights may still be on their way.
    """
    steps = []
    for _ in range(TRACED_STEPS):
        trainer.synchronize()
        group.gather(None)
        if in_a_row:
            trainer.step(batch, 0.0)
        ranks = group.gather(trainer.tracer.record(lambda: trainer.step(batch, 0.0)))
        steps.append([span for spans in ranks for span in spans])
    steps.sort(key=lambda spans: max(span.end for span in spans))
    return steps[len(steps) // 2]


def _activation_bytes(trainer: StagedTrainer, batch: Batch) -> int | None:
    """CUDA graphs keep their activations for good, where only the device's peak shows them."""
    if trainer.options.graph:
        return None
    return peak_activation_bytes(list(trainer.stages.values()), lambda: trainer.step(batch, 0.0))


def _memory(job: Job, trainer: StagedTrainer, group: Group, meter: Meter, count: int) -> dict[str, Any]:
    """A step of `count` micro-batches of the arm's size."""
    job.progress(f"memory with {count} micro-batches")
    try:
        require_micro_batches(trainer.plan.schedule, trainer.plan.ranks, count)
    except Unsupported as error:
        return {"micro_batches": count, "unsupported": str(error)}
    workload = job.config.workload.model_copy(update={"batch_size": count * trainer.micro_batch})
    batch = replace(job, config=job.config.model_copy(update={"workload": workload})).batch(0)
    meter.reset_peak()
    trainer.step(batch, 0.0)
    peaks = group.gather(meter.peak_bytes())
    held = group.gather(_activation_bytes(trainer, batch))
    return {"micro_batches": count, "peak_activation_bytes": held, "peak_memory_bytes": peaks}
