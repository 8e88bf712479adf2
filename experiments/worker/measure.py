"""One arm in one worker: build it, gather its evidence, time it pass by pass, and check it again."""

import math
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ...receipts.evidence import Parity
from ...receipts.schema import Arm
from ..config.errors import InputError, first_line
from ..config.training import CODE_KEYS
from ..machine.peaks import peak_flops
from .checks import Training, after_timing, before_timing, of_all_ranks
from .job import Job, Subject
from .messages import Result, Room
from .meters import room
from .timing import Timer


class Measurement:
    def __init__(self, job: Job, runner: str) -> None:
        build = _builder(job, runner)
        job.progress("building")
        start = time.perf_counter()
        self.job, self.subject = job, (subject := build(job))
        self.training = Training(job, subject.trainer)
        self.timer = Timer(
            self._wait,
            slowest=lambda seconds: max(subject.gather(seconds)),
            joules=subject.meter.joules,
            setup_seconds=time.perf_counter() - start,
        )
        self.arm = Arm(name=job.name, role=job.arm.role, status="ok", device=subject.meter.device.name)
        self.arm.features, self.arm.parity = subject.features, Parity(precision=subject.precision)
        self._peak: int | None = None
        self._passes = 0

    def start(self, check: bool) -> Result:
        """With `check`, the row holds the evidence of the first steps, which the harness judges."""
        subject, meter = self.subject, self.subject.meter
        if check:
            evidence, self._peak = before_timing(self.training, self.timer, meter)
            self.arm.parity = Parity(**dict(of_all_ranks(subject.gather(evidence))), precision=subject.precision)
        self.job.progress("warming up")
        meter.reset_peak()
        self.timer.warm_up(self.training, max(self.job.config.protocol.warmup_steps - self.training.steps, 1))
        subject.confirm()
        self.arm.setup_seconds = self.timer.setup_seconds
        ranks = subject.gather(room(meter))
        shared = {kind: _of_ranks([one[kind] for one in ranks if kind in one]) for kind in ranks[0]}
        return Result(arm=self.arm, room=shared, devices=[meter.device], drivers=meter.drivers)

    def time(self) -> Result:
        self._passes += 1
        self.job.progress(f"pass {self._passes}")
        least = self.job.config.protocol.pass_seconds(on_cpu=self.subject.meter.device.type == "cpu")
        sample = self.timer.one_pass(self.training, least)
        if not math.isfinite(float(self.training.loss)):
            raise FloatingPointError(f"the loss is not finite after {self.training.steps} steps")
        return Result(sample=sample)

    def finish(self) -> Result:
        """A row with what is known only now."""
        subject, meter = self.subject, self.subject.meter
        arm = Arm(name=self.arm.name, role=self.arm.role, status="ok")
        arm.peak_memory_bytes = max(subject.gather(max(self._peak or 0, meter.peak_bytes() or 0))) or None
        arm.device_memory_bytes, arm.energy_joules = meter.memory_bytes, self.timer.energy_joules
        arm.peak_flops, arm.utilization_reason = peak_flops(meter.device.name, subject.precision, meter.device.count)
        self.job.progress("checking that it still trains")
        arm.parity = Parity(after=[after_timing(self.training, subject.gather)])
        meter.reset_peak()  # the checks' copies are no part of what the details measure
        arm.details = subject.details()
        return Result(arm=arm, steps=self.training.steps)

    def _wait(self) -> None:
        """Work counts until its loss has been read, even where a trainer's own `synchronize` returns too soon."""
        float(self.training.loss)
        self.subject.trainer.synchronize()


def serve(job: Job, runner: str, requests: Iterator[str]) -> Iterator[Result]:
    measurement = Measurement(job, runner)
    yield measurement.start(check=next(requests) == "check")
    for request in requests:
        yield measurement.time() if request == "pass" else measurement.finish()


def _of_ranks(rooms: list[Room]) -> Room:
    """The fullest of the places. What ranks hold in the same one is added up."""
    sums = [one.model_copy(update={"held": sum(r.held for r in rooms if r.place == one.place)}) for one in rooms]
    return max(sums, key=lambda one: one.held / max(one.free, 1))


def _builder(job: Job, runner: str) -> Callable[[Job], Subject]:
    if any(getattr(job.arm, key, None) for key in CODE_KEYS):
        sys.path.append(str(Path.cwd()))
    if job.arm.factory is None:
        return pkgutil.resolve_name(runner)
    try:
        return pkgutil.resolve_name(job.arm.factory)
    except (ImportError, AttributeError) as error:
        raise InputError(f"arm.{job.name}.factory: {first_line(error)}") from error
