"""How often a run on a busy machine names a false winner, and how often it finds an arm that does a tenth more work.

python benchmarks/timing_under_load.py --runs 20 --out runs/under-load

Each run has three arms: `eager`, its `twin`, and `heavier`, which computes 11 sequences where the others compute 10.
The load runs from the moment that the last arm has warmed up until the run ends.
Overrides such as protocol.budget_s=30 go to every run. Leave the machine otherwise idle.
"""

import argparse
import multiprocessing
import os
import random
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from gpu_receipts.experiments.run import compose, measure
from gpu_receipts.experiments.worker.job import Job, Subject

ARMS = (
    *("device=cpu", "workload.batch_size=10", "arms=[eager,twin,heavier]", "+arm.twin.extends=eager"),
    *("+arm.heavier.factory=timing_under_load:heavier", "+every_arm.model=compact"),
)
BUSY_SECONDS, IDLE_SECONDS = 1.0, 2.0  # the means of each burst and each pause


def heavier(job: Job) -> Subject:
    """One more sequence goes forward and backward. It has no targets, so the training is unchanged."""
    import torch

    from gpu_receipts.experiments.native import runner
    from gpu_receipts.optim.batch import IGNORE, Batch

    def padded(batch: Batch) -> Batch:
        ignored = torch.full_like(batch.targets[:1], IGNORE)
        return replace(batch, ids=torch.cat([batch.ids, batch.ids[:1]]), targets=torch.cat([batch.targets, ignored]))

    subject = runner.build(job)
    step = subject.trainer.step
    subject.trainer.step = lambda batch, lr: step(padded(batch), lr)
    subject.confirm = Path(os.environ["LOAD_SWITCH"]).touch
    return subject


def bursts(seed: int, switch: Path) -> None:
    chance = random.Random(seed)
    while True:
        time.sleep(chance.expovariate(1 / IDLE_SECONDS))
        end = time.monotonic() + chance.expovariate(1 / BUSY_SECONDS) * switch.exists()
        while time.monotonic() < end:
            pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="as for gpu-receipts run")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--loads", type=int, default=1, help="processes that each keep a core busy in bursts")
    parser.add_argument("--out", default="runs/under-load")
    arguments = parser.parse_intermixed_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    switch = Path(arguments.out).resolve() / "load-is-on"
    os.environ["LOAD_SWITCH"] = str(switch)
    for seed in range(arguments.loads):
        multiprocessing.Process(target=bursts, args=[seed, switch], daemon=True).start()
    verdicts = {"twin": Counter(), "heavier": Counter()}
    for number in range(arguments.runs):
        receipt = measure(compose([*ARMS, f"out={arguments.out}", *arguments.overrides]))
        switch.unlink()
        for arm in receipt.arms[1:]:
            verdicts[arm.name][arm.verdict or arm.status] += 1
        print(f"After {number + 1} runs:", {name: dict(counts) for name, counts in verdicts.items()}, flush=True)


if __name__ == "__main__":
    main()
