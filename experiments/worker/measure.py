"""One arm in one worker: build it, check its parity, and only then time it."""

import math
import pkgutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from ...optim.trainer import Trainer
from ...receipts import stats
from ...receipts.parity import GATED_STEPS, judge
from ...receipts.schema import Arm, Evidence, Sketches
from ..config.errors import InputError, first_line
from ..machine.peaks import peak_flops
from .evidence import number, probe_optimizer, probe_sequences, sketches
from .job import Job, Subject
from .messages import Result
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


def gather_evidence(training: Training, timer: Timer, meter: Meter) -> tuple[Evidence, int | None]:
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


def measure(job: Job, runner: str, check: bool) -> Result:
    protocol, build = job.config.protocol, _builder(job, runner)
    job.progress("building")
    start = time.perf_counter()
    subject = build(job)
    timer = Timer(
        subject.trainer.synchronize,
        slowest=lambda seconds: max(subject.gather(seconds)),
        joules=subject.meter.joules,
        setup_seconds=time.perf_counter() - start,
    )
    training, meter, peak = Training(job, subject.trainer), subject.meter, None
    arm = Arm(name=job.name, role=job.arm.role, status="ok", device=meter.device.name, features=subject.features)
    result = Result(arm=arm, devices=[meter.device], drivers=meter.drivers)
    if check:
        evidence, peak = gather_evidence(training, timer, meter)
        reference = Evidence.model_validate_json((job.folder / "reference.json").read_bytes())
        arm.parity = judge(_of_all_ranks(subject.gather(evidence)), reference, subject.precision)
        if not arm.parity.passed:
            arm.status, arm.reason = "parity_failed", "; ".join(arm.parity.failures[:2])
            return result
    job.progress("warming up")
    meter.reset_peak()
    timer.warm_up(training, max(protocol.warmup_steps - training.steps, 0))
    subject.confirm()
    job.progress(f"pass 1 of {protocol.passes}")
    for sample in timer.passes(training, protocol.passes, protocol.min_pass_s):
        arm.samples.append(sample)
        job.progress(f"pass {min(len(arm.samples) + 1, protocol.passes)} of {protocol.passes}")
        if not math.isfinite(float(training.loss)):
            raise FloatingPointError(f"the loss is not finite after {training.steps} steps")
    arm.tokens_per_s, arm.setup_seconds = stats.rate(arm.samples), timer.setup_seconds
    arm.peak_memory_bytes = max(subject.gather(max(peak or 0, meter.peak_bytes() or 0))) or None
    arm.device_memory_bytes, arm.energy_joules = meter.memory_bytes, timer.energy_joules
    arm.peak_flops, arm.utilization_reason = peak_flops(meter.device.name, subject.precision, meter.device.count)
    result.steps = training.steps
    arm.details = subject.details()
    return result


def _builder(job: Job, runner: str) -> Callable[[Job], Subject]:
    if job.arm.factory is None:
        return pkgutil.resolve_name(runner)
    sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(job.arm.factory)
    except (ImportError, AttributeError) as error:
        raise InputError(f"arm.{job.name}.factory: {first_line(error)}") from error


def _of_all_ranks(ranks: list[Evidence]) -> Evidence:
    """Every rank's tensors. One that several ranks hold is kept once for each copy that differs, as `name@rank`."""
    whole = Evidence(losses=ranks[-1].losses, sequences=next((r.sequences for r in ranks[::-1] if r.sequences), []))
    for kind in ("gradients", "update", "optimizer"):
        merged: Sketches = getattr(whole, kind)
        for rank, evidence in enumerate(ranks):
            for name, sketch in getattr(evidence, kind).items():
                merged[name if merged.get(name, sketch) == sketch else f"{name}@{rank}"] = sketch
    return whole
