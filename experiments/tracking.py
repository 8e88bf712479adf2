"""Send a finished receipt to a tracker. That happens in a process of its own, which can fail or hang at no cost."""

import os
import shlex
import sys
from pathlib import Path

from .config import Tracker
from .processes import Command, Supervisor
from .progress import Progress


def track(tracker: Tracker, receipt: Path, progress: Progress) -> None:
    """Says where the run went, or why it went nowhere."""
    if tracker.name == "none":
        return
    with Supervisor() as supervisor, progress.task(f"logging to {tracker.name}"):
        logged, outcome = _attempt(supervisor, tracker, receipt)
        if not logged and tracker.name == "wandb" and tracker.mode == "auto":
            progress.say(f"W&B could not be reached, so the run is logged offline: {outcome}")
            logged, outcome = _attempt(supervisor, tracker.model_copy(update={"mode": "offline"}), receipt)
    progress.say(outcome if logged else f"Warning: the receipt is saved, but {tracker.name} failed: {outcome}")


def advice(what: str, *words: object) -> str:
    return f"{what}: {shlex.join(map(str, words))}"


def _attempt(supervisor: Supervisor, tracker: Tracker, receipt: Path) -> tuple[bool, str]:
    note, log = supervisor.scratch / f"{tracker.mode}.note", supervisor.scratch / "log"
    argv = [sys.executable, "-P", "-m", f"{__package__}.trackers", tracker.model_dump_json(), str(receipt), str(note)]
    variables = {
        "WANDB_ERROR_REPORTING": os.environ.get("WANDB_ERROR_REPORTING", "false"),
        "CUDA_VISIBLE_DEVICES": "",  # accelerate would otherwise open the GPU
    }
    ending = supervisor.run([Command(argv, log, variables)], tracker.timeout_s)
    if note.exists():
        return ending is None, note.read_text(encoding="utf-8")
    timed_out = ending is not None and ending.index is None
    return False, f"it timed out at tracker.timeout_s={tracker.timeout_s:g}" if timed_out else f"it {ending}"
