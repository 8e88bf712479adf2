"""A worker's entry point: `python -m gpu_receipts.experiments.worker ORDER RANK`. It always leaves a result."""

import faulthandler
import os
import pickle
import re
import sys
import traceback
from pathlib import Path

from ...optim.errors import Unsupported
from ..config.errors import InputError, first_line
from .messages import Order, Result, beside

OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED|MEM_OBJECT_ALLOCATION_FAILURE", re.IGNORECASE
)


def failure(error: BaseException) -> Result:
    """The row for an exception. Compilers wrap the cause in errors of their own, so the whole chain is read."""
    link: BaseException | None = error
    seen = set()  # `raise error.__cause__` makes a loop
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        if isinstance(link, InputError):
            return Result(status="bad_input", reason=str(link))
        if isinstance(link, Unsupported):
            return Result(status="unsupported", reason=str(link))
        if isinstance(link, MemoryError) or OUT_OF_MEMORY.search(str(link)):
            return Result(status="oom", reason=". ".join(first_line(link).split(". ")[:2]))
        link = link.__cause__ or link.__context__
    return Result(status="failed", reason=f"{type(error).__name__}: {first_line(error)}")


def work(path: Path, rank: int) -> Result:
    def progress(phase: str) -> None:
        beside(path, rank, "phase").write_text(phase, encoding="utf-8")

    progress("importing torch")
    from .job import Job
    from .measure import measure
    from .reference import run_reference

    order: Order = pickle.loads(path.read_bytes())
    job = Job(order.config, order.name, order.config.arm.get(order.name), order.folder, rank, progress)
    return run_reference(job) if order.task == "reference" else measure(job, order.runner, order.task != "time")


def main(path: Path, rank: int) -> None:
    faulthandler.enable()
    try:
        result = work(path, rank)
    except Exception as error:
        traceback.print_exc()
        result = failure(error)
    partial = beside(path, rank, "result").with_suffix(".partial")
    partial.write_text(result.model_dump_json(), encoding="utf-8")
    partial.replace(beside(path, rank, "result"))
    sys.stdout.flush()
    sys.stderr.flush()
    # Drivers and process groups can hang or crash while they shut down, and the result is already on disk.
    os._exit(0 if result.status == "ok" else 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
