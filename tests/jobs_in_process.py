"""A worker's job without the worker, which saves each test the seconds that a process spends on imports."""

from gpu_receipts.experiments.families import bench_for, compose
from gpu_receipts.experiments.harness.training import TrainingBench
from gpu_receipts.experiments.worker.job import Job
from gpu_receipts.experiments.worker.measure import Measurement
from gpu_receipts.experiments.worker.reference import run_control, run_reference
from gpu_receipts.receipts.evidence import Parity
from gpu_receipts.receipts.gate import format_2


def prepared_job(folder, *overrides):
    """The first arm's job, and the reference's result."""
    config = compose(["device=cpu", "data.max_tokens=20000", *overrides])
    TrainingBench(config).write_inputs(folder)
    job = Job(config, config.arms[0], config.arm[config.arms[0]], folder)
    return job, run_reference(job)


def judged(found, job, result, precision):
    """The gate's verdict on this evidence. A control is run when it is first needed."""
    if precision not in result.controls:
        result.controls[precision] = run_control(job, precision)
    parity = Parity(**dict(found) | {"precision": precision})
    return format_2.judge(parity, result.reference, result.controls[precision], precision)


def measured(job, result):
    """The arm's row, with one pass and the checks on either side of it."""
    measurement = Measurement(job, bench_for(job.config).runner)
    arm = measurement.start(check=True).arm
    arm.samples = [measurement.time().sample]
    arm.parity.after = measurement.finish().arm.parity.after
    arm.parity = judged(arm.parity, job, result, arm.parity.precision)
    return arm
