"""What a device and install can do. Each `require_` raises `Unsupported` rather than let an arm run as another."""

import os
import shutil
from collections.abc import Callable

import torch

from ..errors import NeedsCuda, Unsupported
from .graph import release_memory
from .kernels import onednn
from .memory import CONTEXT_BYTES
from .options import Precision, StepOptions
from .toolchain import INSTALL, require_toolchain

AMD_BF16 = "gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"  # those with matrix instructions for it


def require(options: StepOptions, device: torch.device) -> None:
    require_precision(options.precision, device)
    if options.graph:
        require_cuda("a CUDA graph", device)
    if "overlap" in options.kernels:
        require_cuda("a second stream", device)
    if options.offload:
        require_cuda("offload", device)
    if options.compile:
        require_compiler(device)
    if "onednn" in options.kernels and not (device.type == "cpu" and onednn.available()):
        raise Unsupported("the onednn kernel needs an x86 CPU with AVX2, and a torch that has oneDNN")
    kernels = {*options.kernels} - {"accumulate", "overlap", "cpu", "onednn"}
    if kernels or options.optimizer == "flat" or options.loss in ("fused", "epilogue"):
        require_triton(device)
    if options.precision == "fp8":
        require_triton(device)
    if options.update == "adamw-8bit":
        require_eight_bit(device)


def dtype_of(precision: Precision) -> torch.dtype:
    """That of the activations."""
    return {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16}.get(precision, torch.float32)


def room_on(device: torch.device) -> float:
    """The bytes that this process may still take of a GPU. Other processes are not counted: they come and go.

    Nor are the gaps between its tensors, which neither a CUDA graph nor another stream can use.
    """
    release_memory()
    total = torch.cuda.get_device_properties(device).total_memory
    allowed = min(torch.cuda.get_per_process_memory_fraction(device) * total, total - CONTEXT_BYTES)
    return allowed - torch.cuda.memory_reserved(device)


def holds(check: Callable[..., None], *arguments: object) -> bool:
    try:
        check(*arguments)
    except Unsupported:
        return False
    return True


def require_cuda(what: str, device: torch.device) -> None:
    if device.type != "cuda":
        raise NeedsCuda(f"{what} needs a CUDA GPU, and the device is the {device.type.upper()}")


def require_precision(precision: Precision, device: torch.device) -> None:
    if precision in ("fp32", "fp16") or (precision == "bf16" and device.type == "cpu"):
        return
    require_cuda(precision, device)
    if torch.version.hip:  # its "capability" is the architecture's number: gfx1036 reads as 10.3
        design = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
        if precision == "bf16" and design.startswith(AMD_BF16):
            return
        raise Unsupported(f"{precision} is not offered on AMD's {design}")
    needed, found = (8, 9) if precision == "fp8" else (8, 0), torch.cuda.get_device_capability(device)
    if found < needed:
        raise Unsupported(f"{precision} needs compute capability {needed[0]}.{needed[1]}, found {found[0]}.{found[1]}")
    if precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        raise Unsupported("NVIDIA_TF32_OVERRIDE=0 turns TF32 off; unset it")


def require_triton(device: torch.device) -> None:
    if os.environ.get("TRITON_INTERPRET") != "1":
        require_cuda("a Triton kernel", device)
        if torch.version.hip:
            require_precision("bf16", device)  # Triton serves the same AMD GPUs
        elif torch.cuda.get_device_capability(device) < (8, 0):
            raise Unsupported("Triton needs compute capability 8.0 or later")
        require_toolchain()
    try:
        import triton.language  # noqa: F401
    except Exception as error:  # a broken install can raise anything
        raise Unsupported(f"Triton does not import ({error}); {INSTALL}") from error


def require_eight_bit(device: torch.device) -> None:
    try:
        import bitsandbytes  # noqa: F401
    except Exception as error:  # a broken install can raise anything
        raise Unsupported(f"bitsandbytes does not import ({error}); run: pip install bitsandbytes") from error
    operator, kind = "bitsandbytes::optimizer_update_8bit_blockwise", device.type.upper()
    if not torch._C._dispatch_has_kernel_for_dispatch_key(operator, kind):
        raise Unsupported(f"this bitsandbytes has no 8-bit update for {kind}; run: pip install -U bitsandbytes")


def require_compiler(device: torch.device) -> None:
    if device.type == "cuda":
        require_triton(device)
    elif not shutil.which(compiler := os.environ.get("CXX", "cl" if os.name == "nt" else "c++")):
        raise Unsupported(f"torch.compile on a CPU needs a C++ compiler, and {compiler} was not found")


def require_compiled(graphs: bool = False) -> None:
    """Call after a compiled function has run: environment variables can make torch.compile quietly do nothing."""
    from torch._dynamo import config
    from torch._dynamo.utils import counters

    if not counters["stats"]["unique_graphs"] or config.suppress_errors:
        raise Unsupported("torch.compile is disabled, or set to hide its errors; unset the TORCHDYNAMO_* variables")
    if graphs and counters["inductor"]["cudagraph_skips"]:
        raise Unsupported("torch.compile declined to use CUDA graphs for this model")


def default_precision(device: torch.device) -> Precision:
    """bf16 where there are instructions for it. Without them a CPU emulates it, more slowly than fp32.

    A GPU without them gets fp16, but for NVIDIA's before Volta, most of which are far slower in it.
    """
    if device.type == "cuda":
        if holds(require_precision, "bf16", device):
            return "bf16"
        return "fp16" if torch.version.hip or torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported() else "fp32"
