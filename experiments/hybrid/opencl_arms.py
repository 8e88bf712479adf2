"""The arms that use the OpenCL device, and what their rows in the receipt say."""

from collections.abc import Callable
from dataclasses import asdict, astuple
from typing import Any, Protocol

import torch

from ...optim.errors import Unsupported
from ...optim.native.step import TrainStep
from ...optim.native.tuned import cpu_kernels
from ...optim.opencl.balance import DOES_NOT_FIT, Balance, Work, hybrid_trainer, measure_usage
from ...optim.opencl.devices import RADEON_610M, Device, choose_device
from ...optim.opencl.peers import best_cpu_micro_batch
from ...optim.opencl.plan import Split
from ...optim.opencl.shared import Share, SharedTrainer
from ...optim.opencl.tiles import Problem, Tuning, default_tuning
from ...optim.opencl.trainer import OpenCLTrainer
from ...optim.opencl.tuning.tuner import Finding, tune_trainer
from ...optim.trainer import Trainer
from ...receipts import schema
from ..worker.job import Job, Subject
from ..worker.meters import Meter
from .cores import pin, settings_of


class Counting(Protocol):
    peak_bytes: int

    @property
    def used_bytes(self) -> int: ...


class OpenCLMeter(Meter):
    """OpenCL cannot report memory in use, so this counts the trainer's own buffers."""

    def __init__(self, device: Device, allocator: Counting) -> None:
        self._allocator, self.memory_bytes = allocator, device.limits.memory_bytes
        kind: Any = device.kind
        self.device = schema.Device(type=kind, name=device.name, api="opencl", memory_bytes=self.memory_bytes)
        self.drivers = {"opencl": f"{device.platform} {device.driver}"}

    def reset_peak(self) -> None:
        self._allocator.peak_bytes = self._allocator.used_bytes

    def peak_bytes(self) -> int:
        return self._allocator.peak_bytes


def open_device(job: Job) -> Device:
    settings = settings_of(job)
    pin(settings.cores_each, "opencl")  # a CPU driver starts its threads when it is first asked for its devices
    device = choose_device(settings.device)
    if settings.cores_each and device.kind != "cpu":
        raise Unsupported(f"opencl.cores_each is for a CPU device, found {device}; add opencl.device=cpu")
    if settings.limits:
        device = device.within(**asdict(RADEON_610M))
    if job.config.memory_limit_gib:
        device = device.within(memory_bytes=max(1, int(job.config.memory_limit_gib * 2**30)))
    return device


def build_opencl(job: Job) -> Subject:
    settings, workload, device = settings_of(job), job.config.workload, open_device(job)
    tuning = default_tuning(device, None if settings.tiles == "auto" else settings.tiles)
    findings: dict[Problem, Finding] = {}
    rung, model = job.arm.rung or "fused", (job.spec, job.weights)

    def alone() -> OpenCLTrainer:
        return OpenCLTrainer(*model, job.adamw, device, rung=rung, tuning=tuning, micro_batch=job.arm.micro_batch)

    if settings.tune_seconds and rung not in ("naive", "resident"):
        job.progress("tuning")
        tuning, findings = _tune(job, alone) or (tuning, findings)
    facts = _device_facts(device, tuning, findings)
    if job.arm.runs_on == "opencl":
        trainer = alone()
        meter = OpenCLMeter(device, trainer.runtime.allocator)
        return Subject(trainer, "fp32", meter, [f"rung={rung}"], details=lambda: facts | _profile(job, trainer))

    pin(settings.cores_each, "torch")
    job.progress("balancing the CPU and the device")
    options: dict[str, Any] = {"tuning": tuning, "micro_batch": job.arm.micro_batch}
    both: Trainer
    if job.arm.share:
        split = Share(*job.arm.share).split(workload.batch_size, workload.seq_len)
        share = Share(split.sequences / workload.batch_size, split.rows / workload.tokens_per_step)
        left = workload.batch_size - split.sequences
        kernels = options["cpu_kernels"] = cpu_kernels(job.spec, (workload.batch_size, workload.seq_len))
        on_cpu = job.arm.micro_batch or best_cpu_micro_batch(*model, job.batch(0), sequences=left, kernels=kernels)
        both, balance = SharedTrainer(*model, share, job.adamw, device, cpu_micro_batch=on_cpu, **options), None
    else:
        both, balance = hybrid_trainer(*model, job.batch(0), job.adamw, device, **options)
        share = balance.chosen
    features = [balance.verdict if balance else f"share=[{share.layers:g},{share.output:g}]"]
    if isinstance(both, SharedTrainer):
        features.append(f"kernels on the CPU=[{','.join(both.cpu_kernels)}]")
    elif isinstance(both, TrainStep):
        features += both.options.features()
    used = OpenCLMeter(device, both.runtime.allocator) if isinstance(both, OpenCLTrainer) else Meter()
    return Subject(both, "fp32", used, features, details=lambda: facts | _sharing(job, both, share, balance))


def _tune(job: Job, build: Callable[[], OpenCLTrainer]) -> tuple[Tuning, dict[Problem, Finding]] | None:
    """None if the model does not fit. The arm then meets the same error, and reports it or turns to the CPU."""
    sequences, length = job.config.workload.batch_size, job.config.workload.seq_len
    try:
        trainer = build()
        trainer.plan(length, Split(sequences, sequences * length))
    except DOES_NOT_FIT:
        return None
    findings = tune_trainer(trainer, sequences, length, settings_of(job).tune_seconds)
    return trainer.tuning, findings


def _device_facts(device: Device, tuning: Tuning, findings: dict[Problem, Finding]) -> dict[str, Any]:
    facts = {"opencl_device": str(device), "compute_units": device.compute_units, "tiles": tuning.name}
    tuned = {
        str(problem): {
            "tile": list(astuple(found.tile)),
            "tried": found.tried,
            "rejected": len(found.rejected),
            "gain": found.default_seconds / found.seconds,
        }
        for problem, found in findings.items()
    }
    return facts | ({"tuned": tuned} if tuned else {})


def _profile(job: Job, trainer: OpenCLTrainer) -> dict[str, Any]:
    """One more step, by the device's own clock."""
    with trainer.runtime.profile() as log:
        trainer.step(job.batch(0), 0.0)
    seconds: dict[str, float] = {}
    for name, taken in log:
        seconds[name] = seconds.get(name, 0.0) + taken
    return {"commands_per_step": len(log), "device_seconds_per_step": seconds}


def _sharing(job: Job, trainer: Trainer, share: Share, balance: Balance | None) -> dict[str, Any]:
    work = Work.of(job.spec, job.config.workload.batch_size, job.config.workload.seq_len)
    usage, fraction = measure_usage(trainer, job.batch(0)), work.fraction(share)
    facts: dict[str, Any] = {
        "share_of_flops": {"opencl": fraction, "cpu": 1 - fraction},
        "opencl_share": asdict(share),
        "seconds_per_step": asdict(usage),
        "mapped_buffers": isinstance(trainer, SharedTrainer) and trainer.device.shares_memory,
        "threads": torch.get_num_threads(),
    }
    if isinstance(trainer, SharedTrainer):
        facts["cpu_micro_batch"] = trainer.cpu_micro_batch
    elif isinstance(trainer, TrainStep):
        facts["cpu_micro_batch"] = trainer.options.micro_batch
    if balance:
        trials = [asdict(tried) | {"seconds": seconds} for tried, seconds in balance.seconds.items()]
        facts |= {"verdict": balance.verdict, "trials": trials} | (
            {"refused": balance.refused} if balance.refused else {}
        )
    return facts
