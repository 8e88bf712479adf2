"""Builds an arm of the OpenCL family inside its worker. The CPU peer works without OpenCL."""

import torch

from ...optim.errors import Unsupported
from ...optim.native.options import StepOptions
from ...optim.native.step import TrainStep
from ...optim.native.tuned import cpu_kernels
from ...optim.opencl.peers import best_cpu_micro_batch, cpu_options, cuda_options
from ..worker.job import Job, Subject
from ..worker.meters import meter_for, torch_device
from .cores import pin, settings_of


def build(job: Job) -> Subject:
    if job.arm.runs_on == "cpu":
        pin(settings_of(job).cores_each, "torch")
        workload = job.config.workload
        kernels = cpu_kernels(job.spec, (workload.batch_size, workload.seq_len)) if job.arm.tuned else ()
        size = job.arm.micro_batch or best_cpu_micro_batch(job.spec, job.weights, job.batch(0), kernels=kernels)
        return _in_torch(job, cpu_options(size, kernels), torch.device("cpu"))
    from .opencl_arms import build_opencl, open_device

    if job.arm.runs_on == "tinygrad":
        from .tinygrad_arm import build_tinygrad

        return build_tinygrad(job)
    if job.arm.runs_on != "cuda":
        return build_opencl(job)
    device = open_device(job)
    for index in range(torch.cuda.device_count()):
        if device.kind == "gpu" and torch.cuda.get_device_name(index) == device.name:
            same = torch_device(f"cuda:{index}", job.config.memory_limit_gib)
            return _in_torch(job, cuda_options(job.arm.micro_batch), same)
    raise Unsupported(f"the OpenCL device, {device.name}, is not a CUDA GPU that torch {torch.__version__} sees")


def _in_torch(job: Job, options: StepOptions, device: torch.device) -> Subject:
    step = TrainStep.from_weights(job.spec, job.weights, options, job.adamw, device)
    facts = {"threads": torch.get_num_threads()} if device.type == "cpu" else {}
    return Subject(step, "fp32", meter_for(device), options.features(), details=lambda: dict(facts))
