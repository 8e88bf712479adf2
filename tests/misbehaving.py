"""Arms for `factory` that go wrong on purpose."""

import getpass
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch

from gpu_receipts.experiments.native import runner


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
