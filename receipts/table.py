"""A receipt in the terminal."""

import sys
from collections.abc import Container, Iterable, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from . import stats
from .convergence import words
from .families import family_of
from .families.command import CommandDetails
from .schema import Arm, Receipt, Stream
from .units import duration_text, memory_text, rate_text, ratio_text

RATES = {"tokens": "tokens/s", "audio_seconds": "RTFx"}
CLOCKS = {"harness": "the harness", "program": "the program itself"}


def printable(text: object) -> str:
    """Text with its control characters spelled out, so that it cannot steer a terminal."""
    if (plain := str(text)).isprintable():
        return plain
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in plain)


def heading(receipt: Receipt) -> str:
    """The name of the figure that a receipt's arms are ranked by."""
    return "time to target" if receipt.study else RATES[receipt.unit]


def figure(arm: Arm) -> str:
    return words.time_text(arm.convergence.seconds) if arm.convergence else rate_text(arm.rate)


def speedup_text(arm: Arm) -> str:
    """The speed-up with its interval, or why there is none."""
    if arm.verdict == "baseline":
        return "baseline"
    text = ratio_text(arm.speedup, *arm.speedup_interval or ()) + ", unchecked" * bool(arm.unchecked and arm.speedup)
    return text or ("" if arm.status == "ok" else arm.status)


def grid(headings: Sequence[str], rows: Iterable[Sequence[str]], right: Container[str] = ()) -> Table:
    """A table whose cells are never read as markup. An empty row leaves a gap."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(line(heading), justify="right" if heading in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(line, row))
    return table


def line(text: object, style: str = "") -> Text:
    return Text(printable(text), style=style)


def show(*parts: RenderableType) -> None:
    """Print to standard output. Lines of text are left whole, so that a path or a command can be copied."""
    console = Console(width=None if sys.stdout.isatty() else 160)
    for part in parts:
        if isinstance(part, Group):
            show(*part.renderables)
        else:
            console.print(part, soft_wrap=isinstance(part, Text) and not console.is_terminal)


def complain(message: object) -> None:
    print(f"gpu-receipts: {printable(message)}", file=sys.stderr)


def warnings(receipt: Receipt) -> list[str]:
    """The recorded warnings, and those that follow from the figures."""
    found = list(receipt.warnings)
    if not receipt.complete:
        found.append("This receipt is incomplete: the run stopped before its end.")
    if receipt.drift is not None and abs(receipt.drift) > stats.DRIFT_WARNING:
        effect = "that hit all arms alike" if receipt.took_turns else "the intervals include that"
        found.append(f"The baseline's rate drifted by {receipt.drift:+.1%} during the run; {effect}.")
    found += words.warnings(receipt, receipt.study) if receipt.study else []
    spilled = [arm.name for arm in receipt.arms if arm.spilled]
    return found + [f"{name} used more memory than the device has, so it is not ranked." for name in spilled]


def fastest_peer(receipt: Receipt) -> Arm | None:
    """None where the baseline is quicker than every peer, since a gain over those would flatter more than its own."""
    rivals = [arm for arm in receipt.ranked if arm.role != "candidate"]
    best = max(rivals, key=lambda arm: arm.speedup or arm.pace, default=None)
    return best if best and best.role == "peer" else None


def against_fastest_peer(receipt: Receipt) -> str | None:
    peer, ours = fastest_peer(receipt), [arm for arm in receipt.ranked if arm.role == "candidate"]
    if not peer or not ours:
        return None
    best = max(ours, key=lambda arm: arm.speedup or arm.pace)
    found = stats.ratio(best, peer, receipt)
    outcome = f"{ratio_text(*found)}, {stats.verdict(found, receipt)}"
    outcome += ", unchecked" if best.unchecked or peer.unchecked else ""
    return f"{best.name} against the fastest peer, {peer.name}: {outcome}"


def columns(receipt: Receipt) -> list[str]:
    if receipt.study:
        return words.COLUMNS
    return ["arm", RATES[receipt.unit], "speed-up", "interval", "result", "parity", "memory", "set-up"]


def cells(arm: Arm) -> list[str]:
    if arm.convergence:
        return words.cells(arm, arm.convergence)
    interval = arm.speedup_interval if arm.verdict != "baseline" else None
    stated = arm.status == "ok" and not arm.samples
    return [
        arm.name,
        rate_text(arm.rate),
        ratio_text(arm.speedup),
        f"{interval[0]:.2f}-{interval[1]:.2f}" if interval else "",
        arm.verdict or ("not timed" if stated else arm.status),
        _parity(arm),
        memory_text(arm.peak_memory_bytes),
        f"{arm.setup_seconds:.1f} s" if arm.setup_seconds is not None else "",
    ]


def hardware(receipt: Receipt) -> str:
    """What the arms ran on, or failing that what the machine has."""
    counts = {device.name: device.count for device in receipt.environment.devices if device.type != "cpu"}
    names = [arm.device for arm in receipt.arms if arm.device] or [d.name for d in receipt.environment.devices]
    return ", ".join(f"{counts[name]} x {name}" if counts.get(name, 1) > 1 else name for name in dict.fromkeys(names))


def notes(receipt: Receipt) -> list[str]:
    found = [note for arm in receipt.arms for note in _notes(arm)]
    for clock, holder in CLOCKS.items():
        if names := [arm.name for arm in receipt.arms if arm.clock == clock]:
            found.append(f"Timed by {holder}: {', '.join(names)}")
    if any(arm.stream and arm.clock == "program" for arm in receipt.arms):
        found.append("Packets are timed by the harness, as they arrive.")
    if claim := receipt.claim:
        found.append(f'{claim.publisher} claims {claim.statement} ({claim.evidence}), in "{claim.source}".')
    if origin := receipt.origin:
        found.append(f"This is a {origin.relation} {'for' if origin.relation == 'stand-in' else 'of'} {origin.id}.")
    if receipt.timing and receipt.timing.reason:
        found.append(f"Whole processes alternated, as {receipt.timing.reason}.")
    if receipt.study:
        found += words.notes(receipt, receipt.study)
    elif unclear := [arm for arm in receipt.arms if arm.verdict == "inconclusive"]:
        reach = max(gain.reach for arm in unclear if (gain := stats.speedup(arm)))
        which = ", ".join(arm.name for arm in unclear)
        found.append(f"Too noisy to call: {which}. To settle it, add {stats.settling(reach, receipt)}")
    return found + list(filter(None, [against_fastest_peer(receipt)]))


def render(receipt: Receipt) -> Group:
    headings = columns(receipt)
    table = grid(headings, [], right={*headings} - {"arm", "result", "parity"})
    for arm in receipt.arms:
        style = "" if arm.status == "ok" else "dim" if arm.status == "unsupported" else "red"
        table.add_row(*map(line, cells(arm)), style=style)
    devices = hardware(receipt)
    return Group(
        *map(line, family_of(receipt).advice(receipt) if receipt.complete else ()),
        line(f"{receipt.family}, {receipt.evidence}" + (f" on {devices}" if devices else ""), "bold"),
        table,
        Text(),
        *map(line, notes(receipt)),
        *(line(f"Warning: {warning}", "yellow") for warning in warnings(receipt)),
        *(line(f"Limit: {limit}", "dim") for limit in receipt.limits),
    )


def _parity(arm: Arm) -> str:
    parity = arm.parity
    if parity.passed is None:
        return "unchecked" if arm.unchecked else ""
    if not parity.passed:
        return "failed"
    if parity.precision:
        return f"{parity.precision} ok"
    return "reference" if arm.role == "baseline" else f"{', '.join(parity.errors)} ok"


def _notes(arm: Arm) -> list[str]:
    found = [f"{arm.name}: {arm.reason}"] if arm.reason else []
    if arm.clock and arm.features:
        found.append(f"{arm.name} differs from the baseline in: {', '.join(arm.features)}")
    elif arm.name.startswith("tuned") and arm.features:
        found.append(f"{arm.name} turned on: {', '.join(arm.features)}")
    if arm.clock and arm.role != "baseline" and (loss := arm.parity.errors.get("loss")) is not None and not arm.reason:
        which = "the drawn" if arm.parity.loss_steps else f"{len(arm.parity.losses):,}"  # a bar may skip steps
        found.append(f"{arm.name}: {which} losses match the baseline's, off by {loss:.2g} at most")
    if (wer := arm.parity.errors.get("wer")) is not None and arm.role != "baseline" and not arm.reason:
        found.append(f"{arm.name}: word error rate {wer:.1%} against the baseline")
    if arm.clock and (memory := _memory(CommandDetails.of(arm))):
        found.append(f"{arm.name}: peak memory {memory}")
    if arm.stream:
        found.append(f"{arm.name}: {_stream(arm.stream)}")
    if projection := arm.projection:
        gain = f", {projection.speedup:.2f}x" if projection.speedup else ""
        parts = f"{duration_text(projection.seconds)}, of which {duration_text(projection.setup_seconds)} is set-up"
        found.append(f"{arm.name}, projected for {projection.tokens:,} tokens: {parts}{gain}")
    return found


def _memory(details: CommandDetails) -> str:
    peaks = {"on the host": details.host_memory_bytes, "on the GPU": details.gpu_memory_bytes}
    peaks["by its own count"] = details.stated_memory_bytes
    return ", ".join(f"{peak / 2**30:.2f} GiB {where}" for where, peak in peaks.items() if peak)


def _stream(stream: Stream) -> str:
    parts = [f"first packet after {stream.first_packet_seconds * 1000:,.1f} ms"]
    if stream.gap_median_seconds is not None and stream.gap_p99_seconds is not None:
        parts.append(f"gaps {stream.gap_median_seconds * 1000:,.1f} ms median")
        parts.append(f"{stream.gap_p99_seconds * 1000:,.1f} ms p99")
    if stream.real_time_factor is not None:
        parts.append(f"real-time factor {stream.real_time_factor:.2f}")
    return f"{', '.join(parts)} ({stream.packets:,} packets)"
