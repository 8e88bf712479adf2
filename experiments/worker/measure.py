"""One arm in one worker: build it, check its parity, and only then time it."""

import math
import pkgutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ...receipts import stats
from ...receipts.evidence import Evidence
from ...receipts.gate.format_1 import judge
from ...receipts.schema import Arm
from ..config.errors import InputError, first_line
from ..machine.peaks import peak_flops
from .checks import Training, before_timing, of_all_ranks
from .job import Job, Subject
from .messages import Result
from .timing import Timer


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
        evidence, peak = before_timing(training, timer, meter)
        reference = Evidence.model_validate_json((job.folder / "reference.json").read_bytes())
        arm.parity = judge(of_all_ranks(subject.gather(evidence)), reference, subject.precision)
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
