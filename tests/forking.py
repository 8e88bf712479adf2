"""Real workers without their imports: each is forked from a process that has made them once.

A fresh worker spends five seconds importing, and the tests start about a hundred. Run as a script, this file is the
`gpu-receipts` command with workers forked from itself.
"""

import gc
import importlib
import multiprocessing
import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

from gpu_receipts.experiments.cli import main
from gpu_receipts.experiments.harness import processes

gc.set_threshold(100_000)  # importing torch and Transformers would set off hundreds of idle collections

PRELOADED = [
    "gpu_receipts.experiments.worker.measure",
    "gpu_receipts.experiments.worker.reference",
    "gpu_receipts.experiments.pipeline.runner",
    "transformers.models.llama.modeling_llama",
]


def _become(module, arguments, variables, log, pipes):
    os.setsid()
    gc.freeze()  # a collection would copy every page that the imports left
    os.environ.clear()
    os.environ.update(variables)
    with open(log, "wb") as file:  # noqa: PTH123
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    for number, pipe in enumerate(pipes):
        os.dup2(pipe.fileno(), number)
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__")


class Forked:
    """As much of `Popen` as a Supervisor uses."""

    def __init__(self, context, argv, options):
        self.stdin = self.stdout = None
        pipes, log = [], options["stdout"]
        if options["stdin"] == subprocess.PIPE:
            (requests, to_worker), (from_worker, replies) = context.Pipe(False), context.Pipe(False)
            self.stdin = os.fdopen(os.dup(to_worker.fileno()), "wb")
            self.stdout = os.fdopen(os.dup(from_worker.fileno()), "rb")
            pipes, log = [requests, replies], options["stderr"]
        self._process = context.Process(target=_become, args=(argv[3], argv[4:], options["env"], log.name, pipes))
        self._process.start()
        self.pid, self.wait = self._process.pid, self._process.join

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)


def forking(context):
    """What stands in for `subprocess` in `harness.processes`."""

    def start(argv, **options):
        if argv[1:3] != ["-P", "-m"]:
            return subprocess.Popen(argv, **options)
        return Forked(context, argv, options)

    return SimpleNamespace(**vars(subprocess) | {"Popen": start})


def from_a_server():
    """For a test's own process, which has too much state to fork. All tests share the one server."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*PRELOADED, "wandb", "peft", "bitsandbytes"])
    return forking(context)


if __name__ == "__main__":
    for name in PRELOADED:
        importlib.import_module(name)
    processes.subprocess = forking(multiprocessing.get_context("fork"))
    sys.exit(main())
