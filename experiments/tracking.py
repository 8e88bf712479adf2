"""Send a finished receipt to a tracker. That happens in a process of its own, which can fail or hang at no cost."""

import os
import sys
from pathlib import Path

from .config import Tracker
from .processes import Command, Ending, Supervisor
from .progress import Progress

ONLINE = ".online"  # the suffix of a file that the process leaves beside its note before it goes to a server
# accelerate would otherwise open the GPU, and join whatever process group a launcher's variables name.
ALONE = {"CUDA_VISIBLE_DEVICES": "", "LOCAL_RANK": "-1", "WORLD_SIZE": "1", "PMI_SIZE": "1"}


def track(tracker: Tracker, receipt: Path, progress: Progress) -> None:
    """Says where the run went, or why it went nowhere."""
    if tracker.name == "none":
        return
    with Supervisor() as supervisor, progress.task(f"logging to {tracker.name}"):
        note = supervisor.scratch / "first"
        ending = _attempt(supervisor, tracker, receipt, note)
        if ending and note.with_suffix(ONLINE).exists():
            progress.say(f"W&B did not take the run, so it is logged offline: {_outcome(tracker, note, ending)}")
            note = supervisor.scratch / "second"
            ending = _attempt(supervisor, tracker.model_copy(update={"mode": "offline"}), receipt, note)
        outcome = _outcome(tracker, note, ending)
    progress.say(f"Warning: the receipt is saved, but {tracker.name} failed: {outcome}" if ending else outcome)


def _attempt(supervisor: Supervisor, tracker: Tracker, receipt: Path, note: Path) -> Ending | None:
    argv = [sys.executable, "-P", "-m", f"{__package__}.trackers", tracker.model_dump_json(), str(receipt), str(note)]
    variables = ALONE | {"WANDB_ERROR_REPORTING": os.environ.get("WANDB_ERROR_REPORTING", "false")}
    return supervisor.run([Command(argv, note.with_suffix(".log"), variables)], tracker.timeout_s)


def _outcome(tracker: Tracker, note: Path, ending: Ending | None) -> str:
    if note.exists():
        return note.read_text(encoding="utf-8")
    timed_out = ending is not None and ending.index is None
    return f"it timed out at tracker.timeout_s={tracker.timeout_s:g}" if timed_out else f"it {ending}"
