"""The receipts that a report is given, verified."""

import atexit
import contextlib
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ..schema import Receipt
from ..store import ReceiptError
from ..verify import examine, published

FILES_FOR_A_PROCESS = 50
NO_RECEIPTS = (".schema.json", ".table.json")  # the second is what `tracker=wandb` leaves
Result = TypeVar("Result")


@dataclass
class Collection:
    receipts: list[Receipt] = field(default_factory=list)
    """Without their tensor sketches, which a report has no use for once they have been checked."""
    left_out: list[tuple[str, str]] = field(default_factory=list)
    """Each file, and why."""
    status: int = 0
    """1 if one of them did not verify, and 2 if one could not be read."""


@contextlib.contextmanager
def seldom_collecting() -> Iterator[None]:
    """The garbage collector would walk all that has been read so far again and again, and receipts hold no cycles."""
    thresholds = gc.get_threshold()
    gc.set_threshold(2_000_000)
    atexit.register(gc.freeze)  # nor need it look at anything when the process ends
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def collect(sources: Sequence[str]) -> Collection:
    """From files, published ids, and the `*.json` anywhere under folders. A receipt given twice counts once."""
    collection, files = Collection(), list[str]()
    for source in sources:
        if source in published() or not Path(source).is_dir():
            files.append(source)
        elif found := list(map(str, sorted(_json_under(source)))):
            files += found
        else:
            collection.left_out.append((source, "holds no *.json"))
            collection.status = 2
    results = in_processes(_read, FILES_FOR_A_PROCESS, files)
    distinct = {}
    for file, result in zip(files, results, strict=True):
        if isinstance(result, Receipt):
            distinct[result.digest] = result
        else:
            collection.status = max(collection.status, result[0])
            collection.left_out.append((file, result[1]))
    collection.receipts = list(distinct.values())
    return collection


def in_processes(work: Callable[..., Result], share: int, *arguments: Sequence[Any]) -> list[Result]:
    """As `map`, with a process for each `share` of calls, where that makes several."""
    if (processes := min(len(arguments[0]) // share, os.cpu_count() or 1, 16)) < 2:
        return list(map(work, *arguments))
    with ProcessPoolExecutor(processes, initializer=_end_with_parent) as pool:
        return list(pool.map(work, *arguments, chunksize=share // 4 or 1))


def _end_with_parent() -> None:
    """A pool's workers would wait for ever on a parent that was killed."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=wait, daemon=True).start()


def _json_under(folder: str) -> Iterator[Path]:
    """Hidden names are passed over: a virtual environment, a notebook's checkpoints, the `._` copies of macOS."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in files:
            wanted = name.lower().endswith(".json") and not name.startswith(".") and not name.endswith(NO_RECEIPTS)
            if wanted and (path := Path(parent, name)).is_file():
                yield path


def _read(source: str) -> Receipt | tuple[int, str]:
    try:
        receipt, problems = examine(source)
    except ReceiptError as error:
        return 2, str(error)
    if problems:
        return 1, f"does not verify: {problems[0][:300]}"
    for evidence in filter(None, [receipt.reference, *receipt.controls.values(), *(a.parity for a in receipt.arms)]):
        evidence.gradients = evidence.update = evidence.optimizer = {}
        evidence.step = None
    for arm in receipt.arms:
        arm.parity.after = []
    return receipt
