"""A worker's job without the worker, which saves each test the seconds that a process spends on imports."""

from gpu_receipts.experiments.families import compose
from gpu_receipts.experiments.harness.training import TrainingBench
from gpu_receipts.experiments.worker.job import Job
from gpu_receipts.experiments.worker.reference import run_reference


def prepared_job(folder, *overrides):
    """The first arm's job, and the reference's evidence."""
    config = compose(["device=cpu", "data.max_tokens=20000", *overrides])
    TrainingBench(config).write_inputs(folder)
    job = Job(config, config.arms[0], config.arm[config.arms[0]], folder)
    return job, run_reference(job).reference
