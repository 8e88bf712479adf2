"""Which jobs of a sweep are finished. Their receipts are the only record of that."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from ...receipts.schema import Receipt, SweepJob
from ...receipts.store import MAX_BYTES, ReceiptError
from ...receipts.verify import load
from ..config.settings import Config
from ..machine import environment
from .plan import Job, outs

LOGS = "sweeps"  # under `out`, with a folder for each sweep


def sweep_id(jobs: Sequence[Job], fresh: bool) -> str:
    """`sweep-DATE-TIME-HASH`: that of the last attempt at the same configs, files and software, or else a new one."""
    configs = [job.config.model_dump(mode="json", exclude={"out", "tracker"}) for job in jobs]
    identity = json.dumps([configs, [_stamps(job.config) for job in jobs], environment.packages()], sort_keys=True)
    ending = f"-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    attempts = {mark.id for mark, _ in _marked(outs(jobs), ending) if mark.id.endswith(ending)}
    # A cluster may hold every job in its queue, with no receipt yet.
    attempts |= {folder.name for out in outs(jobs) for folder in (out / LOGS).glob(f"sweep-*{ending}")}
    if attempts and not fresh:
        return max(attempts)
    now = datetime.now(UTC)
    while (name := f"sweep-{now:%Y%m%d-%H%M%S}{ending}") in attempts:
        now += timedelta(seconds=1)
    return name


def finished(name: str, folders: Iterable[Path]) -> dict[int, Receipt]:
    """The complete receipt of each job that has one, in the order of the jobs."""
    found = {mark.job: receipt for mark, receipt in _marked(folders, name) if mark.id == name and receipt.complete}
    return dict(sorted(found.items()))


def _marked(folders: Iterable[Path], text: str) -> Iterator[tuple[SweepJob, Receipt]]:
    """Searching the bytes first spares verifying every receipt that the folders have gathered."""
    for path in sorted(path for folder in folders for path in folder.glob("*.json")):
        with contextlib.suppress(OSError, ReceiptError):
            mentioned = path.stat().st_size <= MAX_BYTES and text.encode() in path.read_bytes()
            if mentioned and (receipt := load(path)).sweep:
                yield receipt.sweep, receipt


def _stamps(config: Config[Any]) -> list[tuple[int, int]]:
    """The size and age of the config's files: a job on data that has changed since is another job."""
    paths = [Path(name).expanduser() for name in config.files() if name]
    files = [file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    return [(status.st_size, status.st_mtime_ns) for status in (file.stat() for file in files if file.is_file())]
