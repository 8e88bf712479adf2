"""The best options for a device, a model and a batch shape."""

import torch

from ..spec import ModelSpec
from . import support
from .networks import takes_epilogue
from .options import Kernel, Precision, StepOptions


def tuned_options(
    spec: ModelSpec | None, device: torch.device, shape: tuple[int, int], precision: Precision | None = None
) -> StepOptions:
    """`spec` is None for a model that the compact one does not cover. `shape` is that of a micro-batch."""
    cuda = device.type == "cuda"
    if precision is None:
        has_bf16 = support.holds(support.require_precision, "bf16", device) if cuda else support.cpu_has_bf16()
        precision = "bf16" if has_bf16 else "fp32"
    support.require_precision(precision, device)
    if spec is None:
        return StepOptions(precision, optimizer="fused")
    if not cuda or not support.holds(support.require_triton, device):
        return StepOptions(precision, "compact", "fused", "chunked", kernels=("accumulate",), graph=cuda)

    from .kernels.epilogue import epilogue_wins

    kernels: list[Kernel] = ["accumulate", "overlap", "norm", "swiglu"]
    if not spec.qk_norm:
        kernels.append("rope")
    if precision == "bf16" and takes_epilogue(spec) and epilogue_wins(shape[0] * shape[1], spec, device):
        kernels.append("epilogue")
    return StepOptions(precision, "compact", "flat", "fused", kernels=tuple(kernels), graph=True)
