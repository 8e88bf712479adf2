"""A receipt in the terminal."""

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from . import stats
from .derive import ranked
from .schema import Arm, Receipt


def printable(text: object) -> str:
    """Text with its control characters spelled out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def warnings(receipt: Receipt) -> list[str]:
    """The recorded warnings, and those that follow from the figures."""
    found = list(receipt.warnings)
    if not receipt.complete:
        found.append("This receipt is incomplete: the run stopped before its end.")
    if receipt.drift is not None and abs(receipt.drift) > stats.DRIFT_WARNING:
        found.append(f"The baseline's rate drifted by {receipt.drift:+.1%} during the run; the intervals include that.")
    spilled = [arm.name for arm in receipt.arms if arm.spilled]
    return found + [f"{name} used more memory than the device has, so it is not ranked." for name in spilled]


def against_fastest_peer(receipt: Receipt) -> str | None:
    arms = list(filter(ranked, receipt.arms))
    peers, ours = ([arm for arm in arms if arm.role == role] for role in ("peer", "candidate"))
    if not peers or not ours:
        return None
    best, peer = (max(group, key=lambda arm: stats.rate(arm.samples)) for group in (ours, peers))
    low, high = stats.interval(best, peer, receipt.baseline)
    ratio = stats.rate(best.samples) / stats.rate(peer.samples)
    outcome = f"{ratio:.2f}x ({low:.2f} to {high:.2f}), {stats.verdict(low, high)}"
    return f"{best.name} against the fastest peer, {peer.name}: {outcome}"


def render(receipt: Receipt) -> Group:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in ("arm", "tokens/s", "speed-up", "interval", "result", "parity", "memory", "set-up"):
        left = heading in ("arm", "result", "parity")
        table.add_column(heading, justify="left" if left else "right", overflow="fold")
    for arm in receipt.arms:
        style = "" if arm.status == "ok" else "dim" if arm.status == "unsupported" else "red"
        table.add_row(*(Text(printable(cell)) for cell in _row(arm)), style=style)
    devices = ", ".join(dict.fromkeys(arm.device for arm in receipt.arms if arm.device))
    title = f"{receipt.family}, {receipt.evidence}" + (f" on {devices}" if devices else "")
    notes = [note for arm in receipt.arms for note in _notes(arm)]
    notes += filter(None, [against_fastest_peer(receipt)])
    return Group(
        Text(printable(title), style="bold"),
        table,
        Text(),
        *(Text(printable(note)) for note in notes),
        *(Text(printable(f"Warning: {warning}"), style="yellow") for warning in warnings(receipt)),
        *(Text(printable(f"Limit: {limit}"), style="dim") for limit in receipt.limits),
    )


def _row(arm: Arm) -> list[str]:
    interval = arm.speedup_interval if arm.verdict != "baseline" else None
    return [
        arm.name,
        f"{arm.tokens_per_s:,.{0 if arm.tokens_per_s >= 100 else 2}f}" if arm.tokens_per_s else "",
        f"{arm.speedup:.2f}x" if arm.speedup else "",
        f"{interval[0]:.2f}-{interval[1]:.2f}" if interval else "",
        arm.verdict or arm.status,
        {True: f"{arm.parity.precision} ok", False: "failed", None: ""}[arm.parity.passed],
        f"{arm.peak_memory_bytes / 2**30:.2f} GiB" if arm.peak_memory_bytes else "",
        f"{arm.setup_seconds:.1f} s" if arm.setup_seconds is not None else "",
    ]


def _notes(arm: Arm) -> list[str]:
    notes = [f"{arm.name}: {arm.reason}"] if arm.reason else []
    if arm.name.startswith("tuned") and arm.features:
        notes.append(f"{arm.name} turned on: {', '.join(arm.features)}")
    if projection := arm.projection:
        gain = f", {projection.speedup:.2f}x" if projection.speedup else ""
        parts = f"{projection.setup_seconds:,.0f} s of set-up + {projection.training_seconds:,.0f} s"
        notes.append(f"{arm.name}, projected for {projection.tokens:,} tokens: {parts}{gain}")
    return notes
