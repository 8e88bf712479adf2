"""Receipts of pipelines: each gain with its cause, each projection beside what was measured, and the bubble."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from .. import stats
from ..schema import Arm, Receipt
from .base import Family, own
from .pipeline_advice import advice
from .pipeline_details import DATA_PARALLEL, Factor, Gain, PipelineDetails, compiled

FROM_THE_RUN = ("speedup", "measured_arm", "measured_tokens_per_s", "error")


class Pipeline(Family):
    details = PipelineDetails

    def derive(self, receipt: Receipt) -> None:
        entrants = [Entrant(arm, receipt) for arm in receipt.arms]
        ranked = [entrant for entrant in entrants if entrant.arm.ranked]
        for entrant in entrants:
            if not entrant.factory:
                entrant.arm.details.pop("gains", None)
        for entrant in ranked:
            gains: list[Any] = [_gain(*pair, receipt) for pair in dict.fromkeys(_pairs(entrant, ranked))]
            if gains:
                entrant.arm.details["gains"] = gains
            _check_projection(entrant, receipt)

    def advice(self, receipt: Receipt) -> list[str]:
        return advice(receipt)

    def stated_precision(self, receipt: Receipt, arm: Arm) -> str | None:
        stated = receipt.setting("pipeline", "precision")
        return ("bf16" if "precision=bf16" in arm.features else "fp32") if stated == "auto" else stated

    def problems(self, receipt: Receipt) -> Iterator[str]:
        yield from super().problems(receipt)
        for arm in receipt.arms:
            if not own(receipt, arm):
                facts = PipelineDetails.of(arm)
                if "projection" in arm.details and not (facts.projection and facts.projection.inputs):
                    yield f"arms.{arm.name}.details.projection: its inputs are missing or malformed"
                if "bubble" in arm.details and not (facts.bubble and facts.timeline and facts.stages):
                    yield f"arms.{arm.name}.details.bubble: its timeline or stages are missing or malformed"
                for where, stated, derived, rounding in _traced(facts):
                    if stated is None or not math.isclose(stated, derived, rel_tol=1e-9, abs_tol=rounding):
                        yield f"arms.{arm.name}.details.{where}: the receipt says {stated}, its data gives {derived}"


def ideal_bubble(schedule: str, ranks: int, micro_batches: int) -> tuple[float, str]:
    """The idle share of a step with p equal ranks, m micro-batches and free transfers, and its formula."""
    p, m = ranks, micro_batches
    if schedule == "sequential":
        return (p - 1) / p, "(p - 1) / p"
    if schedule == "interleaved":
        return (p - 1) / (2 * m + p - 1), "(p - 1) / (2m + p - 1)"
    if schedule == "zero-bubble":
        # Ranks meet at every step to clip, so the last one still waits p - 1 tasks for its first, of 6m equal ones.
        return (p - 1) / (6 * m + p - 1), "(p - 1) / (6m + p - 1)"
    return (p - 1) / (m + p - 1), "(p - 1) / (m + p - 1)"


class Entrant:
    """An arm with its settings and its layout."""

    def __init__(self, arm: Arm, receipt: Receipt) -> None:
        self.arm, self.facts = arm, PipelineDetails.of(arm)
        self.layout = self.facts.schedule, self.facts.partition, self.facts.micro_batch
        keys = "engine", "factory", "kernels", "graph", "checkpoint"
        self.engine, self.factory, self.kernels, self.graph, self.checkpoint = (
            receipt.setting("arm", arm.name, key) for key in keys
        )

    def factor(self, over: "Entrant") -> Factor:
        """What the two differ in: schedule and partition, those and a searched micro-batch, kernels, or more."""
        if (self.engine, bool(self.checkpoint), self.factory) != (over.engine, bool(over.checkpoint), over.factory):
            return "total"
        if (bool(self.kernels), self.graph) == (bool(over.kernels), over.graph):
            if compiled(self.arm) != compiled(over.arm):
                return "total"
            searched = any(trial.micro_batch for trial in self.facts.search)
            return "schedule" if self.facts.micro_batch == over.facts.micro_batch else "plan" if searched else "total"
        return "kernels" if self.layout == over.layout else "total"


def _pairs(ours: Entrant, ranked: Sequence[Entrant]) -> Iterator[tuple[Entrant, Entrant]]:
    others = [other for other in ranked if other is not ours and ours.arm.role == "candidate" and ours.facts.schedule]
    for baseline in (other for other in others if other.arm.role == "baseline"):
        yield ours, baseline
        for middle in others:  # the baseline with this arm's kernels splits the total into two factors
            if middle.factor(baseline) == "kernels" and ours.factor(middle) in ("schedule", "plan"):
                yield from ((middle, baseline), (ours, middle))
    for other in others:
        over_gpipe = (ours.facts.schedule, other.facts.schedule) == ("1f1b", "gpipe")
        if other.arm.role == "peer" or (over_gpipe and ours.factor(other) == "schedule"):
            yield ours, other


def _gain(ours: Entrant, over: Entrant, receipt: Receipt) -> dict[str, Any]:
    found = stats.ratio(ours.arm, over.arm, receipt)
    return Gain(
        factor=ours.factor(over),
        arm=ours.arm.name,
        over=over.arm.name,
        ratio=found.middle,
        interval=found.interval,
        verdict=stats.verdict(found, receipt),
    ).model_dump()


def checks_of(single: Arm, receipt: Receipt) -> dict[Any, Arm]:
    """The arms that ran what a one-device arm projects, by their schedule, partition and micro-batch."""
    ours, found = Entrant(single, receipt), {}
    for other in (Entrant(arm, receipt) for arm in receipt.ranked):
        facts, switches = other.facts, (other.kernels, other.graph, other.checkpoint)
        if not other.factory and switches == (ours.kernels, ours.graph, ours.checkpoint):
            if facts.engine == "torch":
                found[facts.schedule, tuple(facts.partition or ()), facts.micro_batch] = other.arm
            elif facts.engine in ("ddp", "sharded") and compiled(other.arm) == compiled(single):
                found[DATA_PARALLEL, (), facts.micro_batch] = other.arm
    return found


def _check_projection(single: Entrant, receipt: Receipt) -> None:
    """Give each projected row its gain over the one device, and its error where an arm of this run measured it."""
    if not (scaling := single.facts.projection) or not scaling.inputs:
        return
    alike = checks_of(single.arm, receipt)
    stored: Any = single.arm.details["projection"]
    rows, alone = [], stats.rate(single.arm.samples)
    for step, row in zip(scaling.rows, stored["rows"], strict=True):
        rows.append({key: value for key, value in row.items() if key not in FROM_THE_RUN})
        rows[-1]["speedup"] = step.tokens_per_s / alone
        arm = alike.get((step.schedule, tuple(step.partition), step.micro_batch or scaling.inputs.micro_batch))
        if arm and step.compile == compiled(arm) and PipelineDetails.of(arm).ranks in (None, step.devices):
            measured = stats.rate(arm.samples)
            error = step.tokens_per_s / measured - 1
            rows[-1] |= {"measured_arm": arm.name, "measured_tokens_per_s": measured, "error": error}
    single.arm.details["projection"] = stored | {"rows": rows}


def _traced(facts: PipelineDetails) -> Iterator[tuple[str, float | None, float, float]]:
    """Each figure that a worker took from its own timeline or projection, what that gives, and the rounding allowed."""
    if (scaling := facts.projection) and scaling.inputs:
        for step in scaling.rows:
            derived = scaling.inputs.tokens_per_step / (step.step_seconds or math.inf)
            yield f"projection, {step.name}", step.tokens_per_s, derived, 0.0
    if not (timeline := facts.timeline) or not facts.stages or not facts.bubble:
        return
    rounding = 1e-6 * (len(timeline.events) + 2)  # events are stored to the microsecond
    yield "timeline.seconds", timeline.seconds, max((event[-1] for event in timeline.events), default=0.0), 2e-6
    busy = dict.fromkeys((stage.rank for stage in facts.stages), 0.0)
    for rank, kind, _, _, start, end in timeline.events:
        busy[rank] = busy.get(rank, 0.0) + (end - start) * (kind != "transfer")
    for stage in facts.stages:
        yield f"stages.{stage.rank}.busy_seconds", stage.busy_seconds, busy[stage.rank], rounding
        yield f"stages.{stage.rank}.idle_seconds", stage.idle_seconds, timeline.seconds - busy[stage.rank], rounding
    idle = 1 - sum(busy.values()) / (len(busy) * timeline.seconds)
    yield "bubble.measured", facts.bubble.measured, idle, rounding / timeline.seconds
    ideal, _ = ideal_bubble(facts.schedule or "", len(busy), facts.micro_batches or 1)
    yield "bubble.ideal", facts.bubble.ideal, ideal, 0.0
