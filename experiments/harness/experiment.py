"""The order of an experiment: rounds of arms, the baseline once more, and a receipt on disk after each."""

import contextlib
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ...receipts import stats, store
from ...receipts.derive import derive
from ...receipts.privacy import scrub, scrub_values
from ...receipts.schema import Arm, Origin, Receipt, SweepJob
from ...receipts.table import RATES, rate_text
from ..config.errors import InputError
from ..config.settings import Config
from ..machine import environment
from ..machine.conditions import Watch
from .bench import Bench, Run, Turn
from .processes import Supervisor
from .progress import Progress

FEWEST_SAMPLES = 3
STAND_IN_LIMITS = {
    "stand-in": "This workload stands in for a private one: only a ratio can be held against the published claim.",
    "rehearsal": "This is a small rehearsal on a CPU. It says nothing about the published hardware or workload.",
}


class Interrupted(KeyboardInterrupt):
    def __init__(self, receipt: Receipt, path: Path) -> None:
        self.receipt, self.path = receipt, path


def turns(config: Config[Any]) -> list[Turn]:
    """The baseline opens and closes the experiment, so that its drift spans every other arm."""
    order = sorted(config.arms, key=lambda name: config.arm[name].role != "baseline")
    rounds = config.protocol.rounds
    plan = [Turn(order[(at + r) % len(order)], r) for r in range(rounds) for at in range(len(order))]
    if config.arm[order[0]].role == "baseline":
        plan.append(Turn(order[0], rounds, closing=True))
    return plan


def run_experiment(
    config: Config[Any],
    bench: Bench,
    progress: Progress,
    publish: Callable[[Path], None],
    *,
    origin: Origin | None = None,
    sweep: SweepJob | None = None,
    confirm: Callable[[Receipt], None] = lambda receipt: None,
) -> tuple[Receipt, Path]:
    """Measure every arm, and return the receipt with its path. Raises InputError, or Interrupted on Ctrl-C.

    `confirm` sees the receipt before the first arm runs, and may raise InputError. `publish` gets the finished
    file. A job of a sweep waits for its devices; any other experiment starts at once, and records that it shared them.
    """
    watch = Watch(bench.device)
    with contextlib.ExitStack() as stack:
        if bench.writes:
            _claim(watch, stack, progress, wait=sweep is not None)
        receipt, path = _conduct(config, bench, _blank(config, origin, sweep), watch, progress, confirm)
        try:
            if bench.writes:
                publish(path)
        except KeyboardInterrupt:
            raise Interrupted(receipt, path) from None
    return receipt, path


def _claim(watch: Watch, stack: contextlib.ExitStack, progress: Progress, wait: bool) -> None:
    try:
        claim = stack.enter_context(watch.claim)
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}; set TMPDIR to another folder") from None
    if wait and claim.queued():
        with progress.task("waiting for another experiment to leave the device") as report:
            claim.wait(lambda: report("still waiting"))
    claim.start()


def _blank(config: Config[Any], origin: Origin | None, sweep: SweepJob | None) -> Receipt:
    now = datetime.now(UTC)
    return Receipt(
        id=f"{config.family}-{now:%Y%m%d-%H%M%S}-{secrets.token_hex(4)}",
        created=now.isoformat(timespec="seconds"),
        family=config.family,
        evidence="measured",
        complete=False,
        config=config.stored(),
        environment=environment.describe(),
        origin=origin,
        sweep=sweep,
        limits=[STAND_IN_LIMITS[origin.relation]] if origin and origin.relation in STAND_IN_LIMITS else [],
        arms=[],
    )


def _conduct(
    config: Config[Any],
    bench: Bench,
    receipt: Receipt,
    watch: Watch,
    progress: Progress,
    confirm: Callable[[Receipt], None],
) -> tuple[Receipt, Path]:
    out = Path(config.out).expanduser()
    path = out / f"{receipt.id}.json"

    def save() -> Receipt:
        sealed = _scrubbed(derive(receipt.model_copy(update={"warnings": receipt.warnings + watch.warnings})))
        if bench.writes:
            try:
                make_folder(out)
                store.write(sealed, path)
            except OSError as error:
                raise InputError(f"out: cannot write to {out}: {error.strerror}") from None
        return sealed

    if config.protocol.passes * config.protocol.rounds < FEWEST_SAMPLES:
        receipt.warnings.append(f"Under {FEWEST_SAMPLES} passes cannot show noise, so the intervals may be too narrow.")
    save()
    try:
        with Supervisor() as supervisor:
            run = Run(receipt, supervisor, progress, out)
            try:
                bench.prepare(run)
                confirm(receipt)
            except InputError:
                path.unlink(missing_ok=True)  # nothing was measured
                raise
            _take_turns(config, bench, run, watch, save)
            bench.finish(run)
    except KeyboardInterrupt:
        raise Interrupted(save(), path) from None
    receipt.complete = True
    return save(), path


def make_folder(out: Path) -> None:
    """The default folder keeps itself out of the user's repository."""
    if not out.is_dir():
        out.mkdir(parents=True, exist_ok=True)
        if out == Path(Config.model_fields["out"].default):
            (out / ".gitignore").write_text("*\n", encoding="utf-8")


def _take_turns(config: Config[Any], bench: Bench, run: Run, watch: Watch, save: Callable[[], Receipt]) -> None:
    arms: dict[str, Arm] = {}
    plan = turns(config)
    for number, turn in enumerate(plan, 1):
        if not turn.first and arms[turn.name].status != "ok":
            continue
        again = " again, for drift" if turn.closing else f", round {turn.round + 1}" if turn.round else ""
        label = f"[{number}/{len(plan)}] {turn.name}{again}"
        with run.progress.task(label) as report, watch.during(turn.name):
            result = bench.measure(run, turn, report)
        timed = result.status == "ok" and result.samples
        rate = f"{rate_text(stats.rate(result.samples))} {RATES[run.receipt.unit]}" if timed else None
        run.progress.say(f"{label}: {rate or result.status}")
        for sample in result.samples:
            sample.round = turn.round
        arms[turn.name] = result if turn.first else _merged(arms[turn.name], result, turn)
        run.receipt.arms = [arms[name] for name in config.arms if name in arms]
        save()


def _merged(arm: Arm, later: Arm, turn: Turn) -> Arm:
    """Set-up time, parity and details stay those of the first turn."""
    if later.status != "ok":
        when = "its closing run" if turn.closing else f"round {turn.round + 1}"
        return arm.model_copy(update={"status": later.status, "reason": f"in {when}: {later.reason}"})
    if turn.closing:
        return arm.model_copy(update={"closing_samples": later.samples})
    peaks = [peak for peak in (arm.peak_memory_bytes, later.peak_memory_bytes) if peak is not None]
    joules = arm.energy_joules + later.energy_joules if arm.energy_joules and later.energy_joules else None
    update = {"samples": arm.samples + later.samples, "peak_memory_bytes": max(peaks, default=None)}
    return arm.model_copy(update=update | {"energy_joules": joules})


def _scrubbed(receipt: Receipt) -> Receipt:
    """Free text is where a library's message can carry a path or a name."""
    for arm in receipt.arms:
        arm.reason, arm.details = arm.reason and scrub(arm.reason), scrub_values(arm.details)
    receipt.warnings = scrub_values(receipt.warnings)
    return receipt


def succeeded(receipt: Receipt) -> bool:
    """Arms that are unsupported or out of memory do not fail a run."""
    return receipt.complete and not any(arm.status in ("failed", "parity_failed") for arm in receipt.arms)
