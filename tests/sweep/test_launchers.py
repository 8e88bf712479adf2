"""Sweeps through submitit, with real job processes. Their arms are a program that starts in milliseconds."""

import os
import signal
import sys
from pathlib import Path

import pytest
import submitit
from simulation import SMALL, receipts

from gpu_receipts.experiments.cli.measuring import conduct
from gpu_receipts.experiments.families import compose
from gpu_receipts.experiments.sweep.launch import Task
from gpu_receipts.receipts.schema import SweepJob

pytestmark = pytest.mark.usefixtures("alone")

PROGRAM = """
[ "$1" = die ] && kill -INT "$SUBMITIT_LOCAL_JOB_ID" && kill -9 "$PPID"
for step in 1 2 3 4 5 6; do echo '{"tokens": '"$1"', "seconds": 1e-6, "loss": 2.0}'; done
"""
# Enough of Slurm for submitit. A job starts at once, and what it asked for is kept in `asked`.
SLURM = {
    "sbatch": """
export SLURM_JOB_ID=$$ SLURM_NTASKS=1 SLURM_JOB_NUM_NODES=1 SLURM_NODEID=0 SLURM_PROCID=0 SLURM_LOCALID=0
grep '^#SBATCH' "$1" >> asked
cp "$1" "job-$$.sh"
(sh "job-$$.sh"; echo "$$|COMPLETED|here" >> ended) > "slurm-$$.log" 2>&1 &
echo "Submitted batch job $$"
""",
    "srun": f'while [ "$1" != "{sys.executable}" ]; do shift; done\nexec "$@"',
    "sacct": "echo 'JobID|State|NodeList'; touch ended; cat ended",
}


def sweep(launcher, sizes):
    Path("program.sh").write_text(PROGRAM)
    candidates = ",".join(f"[sh,program.sh,{size}]" for size in sizes)
    arms = "arm.baseline.argv=[sh,program.sh,100]", f"+arm.candidate.argv={candidates}"
    return "run", "-m", f"hydra/launcher=submitit_{launcher}", "experiment=command", "protocol=quick", *arms


def test_the_local_executor_goes_on_after_a_job_is_killed(call, monkeypatch):
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 1)  # how long it waits for a dead job's answer
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    try:
        done = call(*sweep("local", ["die", 300]))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert done.status == 1
    assert "Job 0 crashed: it was killed" in done.out
    assert "Winner: candidate with arm.candidate.argv=[sh,program.sh,300]." in done.out
    assert [(made.sweep.job, made.complete) for made in receipts()] == [(0, False), (1, True)]
    assert len(list(Path("runs").rglob("*.json"))) == 2
    (log,) = Path("runs").rglob("launcher.log")  # the controller's traceback stays off the terminal
    assert "KeyboardInterrupt" in log.read_text()


def test_slurm_gets_a_job_for_each_combination_and_none_when_all_are_finished(call, monkeypatch):
    Path("bin").mkdir()
    for name, script in SLURM.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")
    words = *sweep("slurm", [200, 400]), "hydra.launcher.gpus_per_node=1", "hydra.launcher.partition=fast"
    for _ in range(2):
        done = call(*words)
        assert (done.status, "Winner: candidate with arm.candidate.argv=[sh,program.sh,400]." in done.out) == (0, True)
        assert Path("asked").read_text().count("--partition=fast") == 2
    # Both were submitted at once and landed on these cores, so one waited for the other.
    assert not [warning for made in receipts() for warning in made.warnings if "same device" in warning]


@pytest.mark.usefixtures("workers")
def test_a_job_that_was_queued_twice_is_measured_once():
    config = compose([*SMALL, "arms=[eager]"]).model_dump(mode="json")
    task = Task(conduct, config, SweepJob(id="sweep-1", job=0, values={}), queued=True)
    assert (task(None), task(None), len(receipts())) == (None, None, 1)
