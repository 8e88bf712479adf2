"""What follows from all arms together: each gain with its cause, and each projection beside what was measured."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...receipts import stats
from ...receipts.derive import ranked
from ...receipts.schema import Arm, Receipt
from .settings import PipelineArm


def add_gains(receipt: Receipt, settings: Mapping[str, PipelineArm]) -> None:
    arms = list(filter(ranked, receipt.arms))
    for arm in arms:
        if arm.role != "candidate" or "schedule" not in arm.details:
            continue
        gains: list[Any] = []
        for ours, over in dict.fromkeys((a.name, b.name) for a, b in _pairs(arm, arms, settings)):
            a, b = (next(found for found in arms if found.name == name) for name in (ours, over))
            low, high = stats.interval(a, b, receipt.baseline)
            ratio = stats.rate(a.samples) / stats.rate(b.samples)
            named = {"factor": _factor(a, b, settings), "arm": ours, "over": over}
            gains.append(named | {"ratio": ratio, "interval": [low, high], "verdict": stats.verdict(low, high)})
        if gains:
            arm.details["gains"] = gains


def _layout(arm: Arm) -> list[Any]:
    return [arm.details.get(key) for key in ("schedule", "partition", "micro_batch")]


def _factor(arm: Arm, over: Arm, settings: Mapping[str, PipelineArm]) -> str:
    """What the two differ in: only the schedule and its partition, only the kernels, or more."""
    a, b = settings[arm.name], settings[over.name]
    if (a.engine, bool(a.checkpoint), a.factory) != (b.engine, bool(b.checkpoint), b.factory):
        return "total"
    if (bool(a.kernels), a.graph) == (bool(b.kernels), b.graph):
        return "schedule" if arm.details["micro_batch"] == over.details["micro_batch"] else "total"
    return "kernels" if _layout(arm) == _layout(over) else "total"


def _pairs(arm: Arm, arms: Sequence[Arm], settings: Mapping[str, PipelineArm]) -> Iterator[tuple[Arm, Arm]]:
    others = [other for other in arms if other is not arm]
    for baseline in (other for other in others if other.role == "baseline"):
        yield arm, baseline
        for middle in others:  # the baseline with this arm's kernels splits the total into two factors
            if (_factor(middle, baseline, settings), _factor(arm, middle, settings)) == ("kernels", "schedule"):
                yield from ((middle, baseline), (arm, middle))
    for other in others:
        over_gpipe = (arm.details["schedule"], other.details.get("schedule")) == ("1f1b", "gpipe")
        if other.role == "peer" or (over_gpipe and _factor(arm, other, settings) == "schedule"):
            yield arm, other


def check_projections(receipt: Receipt, settings: Mapping[str, PipelineArm]) -> None:
    """Give each projected row its gain over the one device, and its error where an arm of this run measured it."""
    arms = list(filter(ranked, receipt.arms))
    for single in arms:
        projection: Any = single.details.get("projection")
        if not projection:
            continue
        alike = settings[single.name].model_dump(include={"kernels", "graph", "checkpoint"})
        staged = [arm for arm in arms if arm.details.get("engine") == "torch" and not settings[arm.name].factory]
        for row in projection["rows"]:
            row["speedup"] = row["tokens_per_s"] / stats.rate(single.samples)
            layout = [row["schedule"], row["partition"], projection["inputs"]["micro_batch"]]
            for arm in staged:
                if _layout(arm) == layout and settings[arm.name].model_dump(include=set(alike)) == alike:
                    measured = stats.rate(arm.samples)
                    error = row["tokens_per_s"] / measured - 1
                    row |= {"measured_arm": arm.name, "measured_tokens_per_s": measured, "error": error}


def summary(receipt: Receipt) -> list[str]:
    """The lines that a run ends with, beside the table of arms."""
    lines = []
    for arm in receipt.arms:
        facts: dict[str, Any] = arm.details
        parts = [
            f"{gain['ratio']:.2f}x "
            + _over(gain, arm.name)
            + (" (no difference)" * (gain["verdict"] == "no difference"))
            for gain in facts.get("gains", ())
        ]
        if bubble := facts.get("bubble"):
            parts.insert(0, f"idle {bubble['measured']:.0%} of a step (ideal {bubble['ideal']:.0%})")
        if parts:
            lines.append(f"{arm.name}: {'; '.join(parts)}")
        rows = [row for row in facts.get("projection", {}).get("rows", ()) if "speedup" in row]
        for devices in dict.fromkeys(row["devices"] for row in rows):
            best = max((row for row in rows if row["devices"] == devices), key=lambda row: row["speedup"])
            lines.append(
                f"{arm.name}, projected to {devices} devices: {best['tokens_per_s']:,.0f} tokens/s "
                f"({best['speedup']:.2f}x) with {best['schedule']} and layers {best['partition']}"
            )
    return lines


def _over(gain: Mapping[str, Any], name: str) -> str:
    if gain["arm"] != name:
        return f"from kernels ({gain['arm']} over {gain['over']})"
    cause = "" if gain["factor"] == "total" else f" from {gain['factor']}"
    return f"over {gain['over']}{cause}"
