"""What a pipeline run shows beside its table: each arm's gains, a picture of the timelines, and Perfetto traces."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...optim.pipeline.tracing.timeline import Span
from ...receipts.families.pipeline_advice import losses_text
from ...receipts.families.pipeline_details import DATA_PARALLEL, Gain, PipelineDetails, Scaling
from ...receipts.schema import Arm, Receipt
from ...receipts.table import printable

CAUSES = {"plan": "schedule and micro-batch"}


def summary(receipt: Receipt) -> list[str]:
    lines = []
    for arm in receipt.arms:
        facts = PipelineDetails.of(arm)
        parts = [_gain(gain, arm.name) for gain in facts.gains]
        if (bubble := facts.bubble) and bubble.ideal is not None:
            parts.insert(0, f"idle {bubble.measured:.0%} of a step (ideal {bubble.ideal:.0%})")
        lines += [f"{arm.name}: {text}" for text in ("; ".join(parts), losses_text(arm, receipt)) if text]
        if facts.projection:
            lines += [f"{arm.name}, {text}" for text in _projected(facts.projection)]
        elif facts.no_projection:
            lines.append(f"{arm.name} has no projection: {facts.no_projection}")
    return lines


def _projected(scaling: Scaling) -> Iterator[str]:
    rows = sorted((row for row in scaling.rows if row.speedup), key=lambda row: (row.devices, row.tokens_per_s))
    best = {(row.devices, row.schedule == DATA_PARALLEL): row for row in rows}
    for (devices, replicas), row in sorted(best.items()):
        way = "data parallelism" if replicas else f"{row.schedule}, {'compiled ' * row.compile}layers {row.partition}"
        rate = f"{row.tokens_per_s:,.0f} tokens/s ({row.speedup:.2f}x)"
        yield f"projected to {devices} devices: {rate} with {way} and micro-batches of {row.micro_batch}"
    if (inputs := scaling.inputs) and inputs.link_bytes_per_s:
        errors = ", ".join(f"{row.error:+.0%} for {row.measured_arm}" for row in rows if row.error is not None)
        yield (
            f"projected with a link of {inputs.link_bytes_per_s / 1e9:.1f} GB/s, {inputs.link}"
            + f"; off by {errors}" * bool(errors)
        )


def _gain(gain: Gain, name: str) -> str:
    cause = f"over {gain.over}" + f" from {CAUSES.get(gain.factor, gain.factor)}" * (gain.factor != "total")
    if gain.arm != name:
        cause = f"from kernels ({gain.arm} over {gain.over})"
    return f"{gain.ratio:.2f}x {cause}" + f" ({gain.verdict})" * (gain.verdict not in ("faster", "slower"))


def write_timelines(receipt: Receipt, folder: Path) -> list[Path]:
    arms = [arm for arm in receipt.arms if PipelineDetails.of(arm).timeline]
    paths = []
    for number, arm in enumerate(arms):
        name = arm.name if re.fullmatch(r"[\w-]{1,60}", arm.name) else f"arm.{number}"
        paths.append(folder / f"{receipt.id}-{name}.trace")
        paths[-1].write_text(json.dumps(perfetto_trace(arm)), encoding="utf-8")
    if arms:
        from ...receipts.report import figures, render  # Matplotlib takes most of a second to import

        lanes = figures.timelines(receipt)
        lanes.title = f"{lanes.title}, measured on {printable(arms[0].device)}"
        paths.append(folder / f"{receipt.id}-timeline.png")
        paths[-1].write_bytes(render.picture([lanes], "png"))
    return paths


def _spans(arm: Arm) -> list[Span]:
    timeline: Any = arm.details["timeline"]
    return [Span(*event) for event in timeline["events"]]


def perfetto_trace(arm: Arm) -> dict[str, Any]:
    """Chrome's trace event format, in microseconds, with a track for each rank."""
    spans = _spans(arm)
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": arm.name}}]
    for rank in sorted({span.rank for span in spans}):
        events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": rank + 1, "args": {"name": f"rank {rank}"}})
    for span in spans:
        start, end = round(span.start * 1e6), round(span.end * 1e6)
        task = {} if span.stage is None else {"stage": span.stage, "micro_batch": span.micro_batch}
        track = {"pid": 1, "tid": span.rank + 1}
        events.append({"ph": "X", "name": span.kind, **track, "ts": start, "dur": end - start, "args": task})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
