"""The receipt's timelines as files beside it: one picture of all arms, and a Perfetto trace for each."""

import json
import re
from pathlib import Path
from typing import Any

from ...optim.pipeline.timeline import Span
from ...receipts.schema import Arm, Receipt

COLORS = {
    "forward": "#4477aa",
    "backward": "#ee7733",
    "weights": "#ccbb44",
    "optimizer": "#228833",
    "transfer": "#aa3377",
}


def write_timelines(receipt: Receipt, folder: Path) -> list[Path]:
    arms = [arm for arm in receipt.arms if "timeline" in arm.details]
    paths = []
    for number, arm in enumerate(arms):
        name = arm.name if re.fullmatch(r"[\w-]{1,60}", arm.name) else f"arm.{number}"
        paths.append(folder / f"{receipt.id}-{name}.trace")
        paths[-1].write_text(json.dumps(perfetto_trace(arm)), encoding="utf-8")
    if arms:
        paths.append(folder / f"{receipt.id}-timeline.png")
        draw(arms, paths[-1])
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


def draw(arms: list[Arm], path: Path) -> None:
    """One panel for each arm and one lane for each rank, all on the same time axis."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    timelines = [_spans(arm) for arm in arms]
    lanes = 1 + max(span.rank for spans in timelines for span in spans)
    figure = Figure(figsize=(11, 0.9 + len(arms) * (0.4 + 0.25 * lanes)), layout="constrained")
    panels = figure.subplots(len(arms), sharex=True, squeeze=False)[:, 0]
    for panel, arm, spans in zip(panels, arms, timelines, strict=True):
        for rank in range(lanes):
            mine = [span for span in spans if span.rank == rank]
            bars = [(1000 * span.start, 1000 * (span.end - span.start)) for span in mine]
            colors = [COLORS[span.kind] for span in mine]
            panel.broken_barh(bars, (rank - 0.42, 0.84), facecolors=colors, edgecolor="white", linewidth=0.2)
        facts: dict[str, Any] = arm.details
        idle = f"idle {facts['bubble']['measured']:.0%} (ideal {facts['bubble']['ideal']:.0%})"
        title = f"{arm.name}: {facts['schedule']}, layers {facts['partition']}, {idle}"
        panel.set_title(title, loc="left", fontsize=10, parse_math=False)
        panel.set_yticks(range(lanes), [f"rank {rank}" for rank in range(lanes)], fontsize=8)
        panel.set_ylim(lanes - 0.5, -0.5)
        panel.spines[["top", "right", "left"]].set_visible(False)
    panels[-1].set_xlim(left=0)
    panels[-1].set_xlabel(f"milliseconds of one step, measured on {arms[0].device}", parse_math=False)
    handles = [Patch(color=color, label=kind) for kind, color in COLORS.items()]
    figure.legend(handles=handles, loc="outside upper right", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=120)
