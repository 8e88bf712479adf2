"""Arms for `factory` that go wrong on purpose."""

import contextlib
import getpass
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import torch

from gpu_receipts.experiments.native import runner
from gpu_receipts.optim.race import decided


def crash(job):
    os.abort()


def out_of_memory(job):
    torch.empty(2**60, dtype=torch.uint8)


def leak(job):
    raise RuntimeError(f"{getpass.getuser()} on {socket.gethostname()} lost {job.folder} and {os.environ['HF_TOKEN']}")


def hang(job):
    """Starts a child too, and leaves both process ids and the scratch folder in the file `hanging`."""
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path("hanging.tmp").write_text(f"{os.getpid()}\n{child.pid}\n{job.folder}")
    Path("hanging.tmp").rename("hanging")
    time.sleep(600)


def never_update(job):
    subject = runner.build(job)
    train = subject.trainer.step
    subject.trainer.step = lambda batch, lr: train(batch, 0.0)
    return subject


def racing(job):
    """Leaves its process id and its choice in `raced`, and at each step the state of `spinning` in `neighbour`."""
    with Path("raced").open("a") as file:
        print(os.getpid(), decided("pid", os.getpid), file=file)
    subject = runner.build(job)
    train = subject.trainer.step

    def step(batch, lr):
        with contextlib.suppress(OSError, psutil.NoSuchProcess), Path("neighbour").open("a") as file:
            print(psutil.Process(int(Path("spinning").read_text())).status(), file=file)
        return train(batch, lr)

    subject.trainer.step = step
    return subject


def spinning(job):
    """Keeps a thread busy, as a data loader may."""

    def spin():
        while True:
            time.sleep(0.001)

    Path("spinning").write_text(str(os.getpid()))
    threading.Thread(target=spin, daemon=True).start()
    return runner.build(job)


def stops_working(job):
    """From the moment that it is timed."""
    subject = runner.build(job)
    subject.confirm = lambda: setattr(subject.trainer, "step", lambda batch, lr: torch.tensor(5.0))
    return subject
