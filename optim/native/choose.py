"""Choose between equivalent GPU implementations by timing them at the shape in hand."""

import warnings
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..attention import attend
from ..spec import ModelSpec

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def device_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The GPU's time for one call, without the host's time to launch it."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()
    seconds = []
    for _ in range(3):
        torch.cuda._sleep(repeats * 3_000_000)  # about 1.5 ms a call, for the host to queue them all
        start.record()
        for _ in range(repeats):
            work()
        end.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1000 / repeats)
    return min(seconds)


def fastest_attention(spec: ModelSpec, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> str | None:
    """The key in BACKENDS with the fastest forward and backward pass. None leaves the choice to torch."""
    if device.type != "cuda":
        return None
    q, k, v = (
        torch.randn(*shape, heads, spec.head_dim, dtype=dtype, device=device, requires_grad=True)
        for heads in (spec.heads, spec.kv_heads, spec.kv_heads)
    )
    seconds = backend_seconds(lambda: torch.autograd.grad(attend(q, k, v, None), (q, k, v), q))
    return min(seconds, key=seconds.__getitem__, default=None)


def backend_seconds(work: Callable[[], object]) -> dict[str, float]:
    """The time of `work` under each attention back end that can run it."""
    seconds = {}
    for name, backend in BACKENDS.items():
        try:
            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                seconds[name] = device_seconds(work)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # this back end has no kernel for these inputs
            continue
    return seconds
