"""Outlives the harness, so that even SIGKILL leaves no worker and no scratch folder. Standard library only.

The harness writes `+pid` when it starts a worker and `-pid` when that has ended. The pipe closes when it dies.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys


def kill_tree(pid: int) -> None:
    """Kill a process that leads its own session, with all that it started."""
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True, check=False)
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def main(scratch: str) -> None:
    running: set[int] = set()
    for line in sys.stdin:
        (running.add if line[0] == "+" else running.discard)(int(line[1:]))
    for pid in running:
        kill_tree(pid)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
