"""The steps that an arm is put through before and after it is timed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...optim.trainer import Trainer
from ...receipts.evidence import After, Evidence, Sketches
from ...receipts.gate.format_1 import GATED_STEPS
from .evidence import number, probe_optimizer, probe_sequences, sketches
from .job import Job
from .meters import Meter
from .timing import Timer


class Training:
    """Feeds a trainer the workload's batches and learning rates in order. Calling it takes one step."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        self.job, self.trainer = job, trainer
        self.steps = 0
        self.loss: Tensor | float = 0.0

    def __call__(self) -> int:
        batch = self.job.batch(self.steps)
        self.loss = self.trainer.step(batch, self.job.config.workload.lr_at(self.steps))
        self.steps += 1
        return batch.tokens


def before_timing(training: Training, timer: Timer, meter: Meter) -> tuple[Evidence, int | None]:
    """The evidence, and the peak memory of its training steps. Those steps count as set-up, and sketching does not."""
    job, trainer = training.job, training.trainer
    job.progress("first gradients, with any compiling")
    with timer.setup():
        gradients = trainer.gradients(job.batch(0))
    evidence = Evidence(gradients=sketches(gradients))
    del gradients
    job.progress("checking the optimizer")
    evidence.optimizer = probe_optimizer(trainer, job.weights, job.config.workload.max_grad_norm)
    meter.reset_peak()  # before this pass, in which a compiler may record its graphs: their replays allocate nothing
    job.progress("checking that every sequence counts")
    with timer.setup():
        evidence.sequences = probe_sequences(trainer, job.batch(0), job.head, job.weights.shapes[job.head][0])
    steps, peak = job.config.protocol.parity_steps, None
    for step in range(steps):
        job.progress(f"parity step {step + 1} of {steps}")
        timer.warm_up(training, 1)
        evidence.losses.append(number(float(training.loss)))
        if step + 1 == min(steps, GATED_STEPS):
            peak = meter.peak_bytes()
            evidence.update = sketches(trainer.weights(), job.weights)
    return evidence, peak


def after_timing(training: Training, gather: Callable[[Any], list[Any]]) -> After:
    return After()


def of_all_ranks(ranks: list[Evidence]) -> Evidence:
    """Every rank's tensors. One that several ranks hold is kept once for each copy that differs, as `name@rank`."""
    whole = Evidence(losses=ranks[-1].losses, sequences=next((r.sequences for r in ranks[::-1] if r.sequences), []))
    for kind in ("gradients", "update", "optimizer"):
        merged: Sketches = getattr(whole, kind)
        for rank, evidence in enumerate(ranks):
            for name, sketch in getattr(evidence, kind).items():
                merged[name if merged.get(name, sketch) == sketch else f"{name}@{rank}"] = sketch
    return whole
