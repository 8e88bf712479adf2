"""One experiment from its config to its receipt, which is on disk and valid at every stage."""

import contextlib
import errno
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from ...receipts import store
from ...receipts.derive import derive
from ...receipts.privacy import shareable
from ...receipts.schema import Origin, Receipt, SweepJob, Timing
from ..config.errors import FULL, DiskFull, InputError
from ..config.settings import Config
from ..machine import environment
from ..machine.conditions import Watch
from .bench import Bench, Run
from .processes import Supervisor
from .progress import Progress
from .rows import Rows
from .schedule import measure_arms

NO_ROOM = re.compile(r"no space left|not enough space|disk quota exceeded", re.IGNORECASE)
STAND_IN_LIMITS = {
    "stand-in": "This workload stands in for a private one: only a ratio can be held against the published claim.",
    "rehearsal": "This is a small rehearsal on a CPU. It says nothing about the published hardware or workload.",
}


class Interrupted(KeyboardInterrupt):
    def __init__(self, receipt: Receipt, path: Path) -> None:
        self.receipt, self.path = receipt, path


def run_experiment(
    config: Config[Any],
    bench: Bench,
    progress: Progress,
    publish: Callable[[Path], None],
    *,
    origin: Origin | None = None,
    sweep: SweepJob | None = None,
    confirm: Callable[[Receipt], None] = lambda receipt: None,
    fresh: bool = False,
) -> tuple[Receipt, Path]:
    """Measure every arm, and return the receipt with its path. Raises InputError, or Interrupted on Ctrl-C.

    `confirm` sees the receipt before the first arm runs, and may raise InputError. `publish` gets the finished
    file. A job of a sweep waits for its devices; any other experiment starts at once, and records that it shared them.
    """
    watch = Watch(bench.device)
    with contextlib.ExitStack() as stack:
        if bench.writes:
            _claim(watch, stack, progress, wait=sweep is not None)
        receipt, path = _conduct(config, bench, _blank(config, origin, sweep), watch, progress, confirm, fresh)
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
        kind, where = DiskFull if error.errno in FULL else InputError, error.filename or tempfile.gettempdir()
        raise kind(f"cannot write to {where}: {error.strerror}; set TMPDIR to another folder") from None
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
        timing=Timing(order="turns", resolution=config.protocol.resolution),
        arms=[],
    )


def _conduct(
    config: Config[Any],
    bench: Bench,
    receipt: Receipt,
    watch: Watch,
    progress: Progress,
    confirm: Callable[[Receipt], None],
    fresh: bool,
) -> tuple[Receipt, Path]:
    out = Path(config.out).expanduser()
    path = out / f"{receipt.id}.json"
    files = [name for name in config.files() if name and Path(name).expanduser().exists()]

    def save() -> Receipt:
        warnings = list(dict.fromkeys(receipt.warnings + watch.warnings))  # a resumed run keeps the earlier ones
        sealed = derive(shareable(receipt.model_copy(update={"warnings": warnings}), files))
        if bench.writes:
            try:
                make_folder(out)
                store.write(sealed, path)
            except OSError as error:
                kept = f" What was measured until then is in {path}" * path.exists()
                kind = DiskFull if error.errno in FULL else InputError
                raise kind(f"out: cannot write to {out}: {error.strerror}.{kept}") from None
        return sealed

    def save_and_check() -> None:
        save()
        if _out_of_room(receipt, supervisor.scratch):
            raise OSError(errno.ENOSPC, "")

    save()
    try:
        # A bench with a schedule of its own may keep a worker alive from `prepare` on, so it is watched as a whole.
        whole = watch.during("the run") if bench.schedule else contextlib.nullcontext()
        with whole, Supervisor() as supervisor, contextlib.closing(bench):
            run = Run(receipt, supervisor, progress, out, fresh)
            try:
                bench.prepare(run)
                confirm(receipt)
            except InputError:
                path.unlink(missing_ok=True)  # nothing was measured
                raise
            (bench.schedule or partial(measure_arms, watch=watch))(Rows(config, bench, run, save_and_check))
            receipt.complete = True
            receipt.arms = derive(receipt).arms
            bench.finish(run)
    except KeyboardInterrupt:
        raise Interrupted(save(), path) from None
    except OSError as error:
        if error.errno not in FULL:
            raise
        save()
        raise DiskFull(
            f"the disk is full. Scratch files go to {tempfile.gettempdir()}: make room, or set TMPDIR to another "
            f"folder. What was measured until then is in {path}"
        ) from None
    return save(), path


def make_folder(out: Path) -> None:
    """The default folder keeps itself out of the user's repository."""
    if not out.is_dir():
        out.mkdir(parents=True, exist_ok=True)
        if out == Path(Config.model_fields["out"].default):
            (out / ".gitignore").write_text("*\n", encoding="utf-8")


def _out_of_room(receipt: Receipt, scratch: Path) -> bool:
    """A worker that finds the disk full says so in its library's words, or cannot write its result at all."""
    failures = [arm.reason or "" for arm in receipt.arms if arm.status == "failed"]
    said = any(NO_ROOM.search(text) for text in failures + receipt.warnings)
    return said or bool(failures and shutil.disk_usage(scratch).free < 2**20)


def succeeded(receipt: Receipt) -> bool:
    """Arms that are unsupported or out of memory, or that fall short of a target loss, do not fail a run."""
    return receipt.complete and not any(arm.status in ("failed", "parity_failed", "diverged") for arm in receipt.arms)
