"""The figures of a receipt and of a sweep. Each is empty where the receipt has nothing for it to show."""

import itertools
from collections.abc import Iterator, Sequence

from ..compare import stated_rate
from ..derive import ranked
from ..ranking import by_workload
from ..schema import Arm, Receipt
from ..table import RATES, rate_text, ratio_text, speedup_text
from .charts import Bar, Series, bars, colour, figure, legend, lines, text
from .details import Bubble, MemorySweep, Scaling, Split, Timeline, read

KINDS = {"forward": "c0", "backward": "c1", "weights": "c2", "optimizer": "c3", "transfer": "c4"}
MAX_SERIES = 16
AGREEING = "Curves that agree lie on top of each other."


def of_receipt(receipt: Receipt) -> str:
    drawn = [
        *_losses(receipt),
        _memory(receipt),
        _activations(receipt),
        _gaps(receipt),
        _budget(receipt),
        _claim(receipt),
    ]
    drawn += [_split(arm) + _scaling(arm) for arm in receipt.arms]
    return "".join([_ladder(receipt), *drawn, _timelines(receipt)])


def rungs(receipt: Receipt) -> list[Bar]:
    """Each arm's rate. The interval is that of its speed-up, in the same unit."""
    rows = []
    for arm in receipt.arms:
        interval = None
        if arm.speedup_interval and arm.rate and arm.speedup and arm.verdict != "baseline":
            low, high = (end * arm.rate / arm.speedup for end in arm.speedup_interval)
            interval = low, high
        tie = "no difference" * (arm.verdict == "no difference")
        label = " · ".join(filter(None, [stated_rate(arm, receipt), speedup_text(arm), tie])) or "not timed"
        style = arm.role if ranked(arm) or not arm.samples else "unranked"
        rows.append(Bar(arm.name, arm.rate, label, f"{receipt.evidence} {style}", interval))
    return rows


def _ladder(receipt: Receipt) -> str:
    rows = rungs(receipt)
    if not any(row.value for row in rows):
        return ""
    roles = dict.fromkeys(row.style.split()[1] for row in rows if row.value)
    key = legend((role, role) for role in roles) if receipt.evidence == "measured" else ""
    caption = "A whisker is the interval of the speed-up." * any(row.interval for row in rows)
    return figure(f"Rate, {RATES[receipt.unit]}", receipt.evidence, bars(rows) + key, caption, wide=True)


def _losses(receipt: Receipt) -> Iterator[str]:
    def curve(name: str, style: str, losses: Sequence[float | None]) -> Series:
        return Series(name, style, [(step, loss) for step, loss in enumerate(losses, 1) if loss is not None])

    against = receipt.reference or (receipt.baseline and receipt.baseline.parity)
    arms = [(arm.name, colour(at), arm.parity.losses) for at, arm in enumerate(receipt.arms)]
    reference = [curve("fp32 reference", "ink dashed", receipt.reference.losses)] if receipt.reference else []
    yield figure("Loss", receipt.evidence, lines([*(curve(*arm) for arm in arms), *reference], "step"), AGREEING)
    if against and against.losses:
        gaps = [
            curve(name, style, [None if a is None or b is None else a - b for a, b in zip(losses, against.losses)])  # noqa: B905
            for name, style, losses in arms
        ]
        title = f"Loss less the {'reference' if receipt.reference else 'baseline'}'s"
        yield figure(title, receipt.evidence, lines(gaps, "step", zero=True))


def _memory(receipt: Receipt) -> str:
    rows = [
        Bar(arm.name, peak, f"{peak / 2**30:,.2f} GiB" + ", spilled" * arm.spilled, f"{receipt.evidence} {arm.role}")
        for arm in receipt.arms
        if (peak := arm.peak_memory_bytes)
    ]
    return figure("Peak memory", receipt.evidence, bars(rows))


def _activations(receipt: Receipt) -> str:
    series = []
    for at, arm in enumerate(receipt.arms):
        if sweep := read(MemorySweep, arm, "memory_sweep"):
            held = [(row.micro_batches, row.peak_activation_bytes) for row in sweep.root]
            series.append(Series(arm.name, colour(at), [(count, max(ranks) / 2**20) for count, ranks in held if ranks]))
    return figure("Activations on the fullest rank, MiB", receipt.evidence, lines(series, "micro-batches", zero=True))


def _gaps(receipt: Receipt) -> str:
    series = []
    for at, arm in enumerate(receipt.arms):
        gaps = (b - a for sample in arm.samples for a, b in itertools.pairwise(sample.packets))
        series.append(Series(arm.name, colour(at), [(number, gap * 1000) for number, gap in enumerate(gaps, 1)]))
    return figure("Gap between packets, ms", receipt.evidence, lines(series, "packet", zero=True))


def _budget(receipt: Receipt) -> str:
    runs = [(arm, arm.projection) for arm in receipt.arms if arm.projection]
    rows = [
        Bar(arm.name, run.seconds, f"{run.seconds:,.0f} s · {ratio_text(run.speedup)}".strip(" ·"), "projected")
        for arm, run in runs
    ]
    title = f"Time for {receipt.token_budget or 0:,} tokens"
    return figure(title, "projected", bars(rows), runs[0][1].formula if runs else "")


def _claim(receipt: Receipt) -> str:
    if not (claim := receipt.claim) or claim.of == "throughput":
        return ""
    rows = [
        Bar("throughput", arm.speedup, f"{arm.speedup:.3g}x, {receipt.evidence}", receipt.evidence)
        for arm in receipt.arms
        if arm.speedup and arm.role == "candidate"
    ]
    rows.append(Bar(claim.of, claim.ratio, f"{claim.ratio:.3g}x, {claim.evidence}", claim.evidence))
    return figure("The claim beside its own rates", claim.evidence, bars(rows), wide=True)


def _split(arm: Arm) -> str:
    if not (split := read(Split, arm, "share_of_flops")):
        return ""
    sides = [("OpenCL device", "c0", split.opencl), ("CPU", "c1", max(split.cpu, 0.0))]
    body = "".join(f'<i class="{style}" style="width:{share:.2%}"></i>' for _, style, share in sides)
    body = f'<div class="split">{body}</div>' + legend((f"{name} {share:.0%}", style) for name, style, share in sides)
    if isinstance(seconds := arm.details.get("seconds_per_step"), dict):
        times = {name: value for name, value in seconds.items() if isinstance(value, float) and 0 <= value < 1e30}
        body += bars([Bar(name.replace("_", " "), value, f"{value * 1000:,.1f} ms") for name, value in times.items()])
    verdict = str(arm.details.get("verdict") or "")
    return figure(f"{arm.name}: share of a step's FLOPs, and its time", "measured", body, verdict, wide=True)


def _scaling(arm: Arm) -> str:
    if not (scaling := read(Scaling, arm, "projection")):
        return ""
    rows = []
    for row in scaling.rows:
        label = f"{rate_text(row.tokens_per_s)} · {ratio_text(row.speedup)} · projected"
        rows.append(Bar(row.name, row.tokens_per_s, label, "projected"))
        if measured := row.measured_tokens_per_s:
            rows.append(Bar(row.name, measured, f"{rate_text(measured)} · measured"))
    return figure(f"{arm.name} on more devices, tokens/s", "projected", bars(rows), scaling.formula, wide=True)


def _timelines(receipt: Receipt) -> str:
    traced = [(arm, timeline) for arm in receipt.arms if (timeline := read(Timeline, arm, "timeline"))]
    if not traced:
        return ""
    longest, parts, kinds = max(timeline.seconds for _, timeline in traced), [], set()
    for arm, timeline in traced:
        lanes: dict[int, dict[str, list[str]]] = {}
        for rank, kind, _, micro_batch, start, end in timeline.events:
            kinds.add(kind)
            left, right = (1000 * min(time / longest, 1) for time in (start, end))
            style = KINDS.get(kind, "ink") + " odd" * ((micro_batch or 0) % 2)
            lanes.setdefault(rank, {}).setdefault(style, []).append(f"M{left:.1f} 0H{right:.1f}V1H{left:.1f}z")
        idle = ""
        if bubble := read(Bubble, arm, "bubble"):
            idle = f", {bubble.measured:.0%} idle" + ("" if bubble.ideal is None else f" (ideal {bubble.ideal:.0%})")
        parts.append(f"<h4>{text(arm.name)} <small>{timeline.seconds * 1000:,.0f} ms{idle}</small></h4>")
        for rank, styles in sorted(lanes.items()):
            shapes = "".join(f'<path class="{style}" d="{"".join(boxes)}"/>' for style, boxes in styles.items())
            drawing = f'<svg viewBox="0 0 1000 1" preserveAspectRatio="none">{shapes}</svg>'
            parts.append(f'<div class="lane"><b>rank {rank}</b>{drawing}</div>')
    key = legend((kind, style) for kind, style in KINDS.items() if kind in kinds)
    caption = "One traced step of each arm, on one time scale. Gaps are idle time. Micro-batches alternate in shade."
    return figure("Pipeline timelines", "measured", "".join(parts) + key, caption, wide=True)


def of_sweep(jobs: Sequence[Receipt]) -> str:
    """Rate against each key that varies, with a line for each arm and each setting of the other keys."""
    values = [(receipt, receipt.sweep.values) for receipt in jobs if receipt.sweep]
    drawn, apart = [], " The jobs train different workloads, so this is no ranking." * (len(by_workload(jobs)) > 1)
    for unit, key in dict.fromkeys((receipt.unit, key) for receipt, varied in values for key in varied):
        places: dict[str, int] = {}
        found: dict[str, list[tuple[int, Arm]]] = {}
        for receipt, varied in values:
            if receipt.unit == unit and key in varied:
                place = places.setdefault(varied[key], len(places))
                rest = [f"{other}={value}" for other, value in varied.items() if other != key]
                for arm in filter(ranked, receipt.arms):
                    found.setdefault(" ".join([arm.name, *rest]), []).append((place, arm))
        series = []
        for at, (name, arms) in enumerate(itertools.islice(found.items(), MAX_SERIES)):
            ranges = [(x, min(s.rate for s in arm.samples), max(s.rate for s in arm.samples)) for x, arm in arms]
            series.append(Series(name, colour(at), [(x, arm.rate or 0.0) for x, arm in arms], ranges))
        caption = "A whisker spans the slowest and fastest pass." + apart
        caption += f" The first {MAX_SERIES} of {len(found)} lines are drawn." * (len(found) > MAX_SERIES)
        body = lines(series, key, {place: value for value, place in places.items()}, zero=True)
        drawn.append(figure(f"{RATES[unit]} by {key}", "measured", body, caption))
    return "".join(drawn)
