"""torch's fastest fp32 steps without a compiler: what OpenCL is held against, and what a hybrid falls back to."""

from ..native.options import StepOptions


def cpu_options(micro_batch: int | None = None) -> StepOptions:
    return StepOptions(
        model="compact", optimizer="fused", loss="chunked", kernels=("accumulate",), micro_batch=micro_batch
    )


def cuda_options(micro_batch: int | None = None) -> StepOptions:
    return StepOptions(model="compact", optimizer="fused", micro_batch=micro_batch)
