"""The best options for a device, a model and a batch shape."""

from collections.abc import Callable

import torch

from ..race import decided
from ..spec import ModelSpec
from . import support
from .loss import chunk_limit, chunk_rows
from .networks import takes_attention, takes_epilogue, takes_softmax
from .options import Kernel, LossKind, Precision, Residual, StepOptions


def tuned_options(
    spec: ModelSpec | None,
    device: torch.device | str,
    shape: tuple[int, int],
    precision: Precision | None = None,
    packed: bool = False,
) -> StepOptions:
    """`spec` is None for a model that the compact one does not cover. `shape` is that of a micro-batch."""
    device = torch.device(device)
    cuda = device.type == "cuda"
    precision = precision or support.default_precision(device)
    support.require_precision(precision, device)
    if spec is None:
        return StepOptions(precision, optimizer="fused")
    if not cuda or not support.holds(support.require_triton, device):
        return StepOptions(precision, "compact", "fused", "chunked", kernels=("accumulate",), graph=cuda)

    from .kernels.attention import attention_wins
    from .kernels.epilogue import epilogue_wins
    from .kernels.softmax import softmax_wins

    def wins(kernel: str, race: Callable[[], bool]) -> bool:
        return decided(f"{kernel} kernel wins {shape[0]}x{shape[1]} {spec.outline}", race)

    kernels: list[Kernel] = ["accumulate", "overlap", "norm", "swiglu"]
    low = precision in ("bf16", "fp8")
    if low and takes_attention(spec) and (packed or wins("attention", lambda: attention_wins(shape, spec, device))):
        kernels.append("attention")
    elif not spec.qk_norm:
        kernels.append("rope")
    loss: LossKind = "fused"
    if precision == "bf16":
        tokens = shape[0] * shape[1]
        if takes_epilogue(spec) and wins("epilogue", lambda: epilogue_wins(tokens, spec, device, lean=True)):
            kernels.append("epilogue")
        kernels.append("lean")
        rows = chunk_rows(tokens, spec.vocab, chunk_limit(device, in_triton=True))
        if takes_softmax(spec) and wins("softmax", lambda: softmax_wins(rows, spec, device)):
            loss = "epilogue"
    residual: Residual = "mixed" if low else "fp32"
    return StepOptions(precision, "compact", "flat", loss, residual, kernels=tuple(kernels), graph=True)
