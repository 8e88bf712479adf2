"""Compile every Triton kernel for other GPUs, without one, and print the shared memory that each needs.

    python benchmarks/compile_kernels.py 89 120

Exits with 1 if a kernel needs more than an RTX 40 or 50 card gives a block. Compiling is not running.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from gpu_receipts.optim import AdamWSettings, ModelSpec
from gpu_receipts.optim.layers import Matrix
from gpu_receipts.optim.native.kernels import (
    activation,
    adamw,
    adapter,
    attention,
    cross_entropy,
    epilogue,
    nf4,
    norm,
    rope,
    softmax,
)
from gpu_receipts.optim.native.kernels.fp8 import activation as activation_fp8
from gpu_receipts.optim.native.kernels.fp8 import quantize

SHARED_MEMORY = 99 * 1024


def launch_everything() -> None:
    """Through the real launchers, at the 135m model's widths, so that each kernel is specialized as in training."""
    spec = ModelSpec(49152, 576, 1536, 30, 9, 3, 64)
    rows, scalar = 32, torch.zeros(())

    def bf16(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)

    x, gate_up, flat = bf16(rows, spec.hidden), bf16(rows, 2 * spec.feed_forward), torch.empty(4096)
    angles, weight = torch.empty(rows, spec.head_dim // 2), torch.empty(spec.hidden)
    outputs = norm.add_norm(x.float(), x, weight, 1e-5, torch.bfloat16)
    qkv, bounds = bf16(1, rows, sum(spec.qkv_widths)), attention.document_bounds(torch.arange(rows)[None])
    outputs += (*rope.split_rotate(qkv, angles, angles, spec), attention.attention(qkv, angles, angles, bounds, spec))
    for head_dim in (128, 256):
        wide, angles = ModelSpec(9, 8, 8, 1, 4, 1, head_dim, qk_norm=True), torch.empty(rows, head_dim // 2)
        norms = torch.empty(head_dim), torch.empty(head_dim)
        outputs += (attention.attention(bf16(1, rows, 6 * head_dim), angles, angles, bounds, wide, norms),)
    torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
    activation_fp8.backward(bf16(rows, spec.feed_forward), gate_up, activation_fp8.forward(gate_up)[1])
    for lean in (False, True):
        activation.backward(activation.forward(gate_up, lean), gate_up, lean)
        epilogue.forward(x, bf16(2 * spec.feed_forward, spec.hidden), lean=lean)
        epilogue.backward(x, bf16(spec.hidden, spec.feed_forward), gate_up, lean=lean)
    low, b, a = bf16(rows, rank := epilogue.MOST_RANK), bf16(2 * spec.feed_forward, rank), bf16(rank, spec.feed_forward)
    epilogue.forward(x, bf16(2 * spec.feed_forward, spec.hidden), lean=True, low_rank=(low, b))
    epilogue.backward(x, bf16(spec.hidden, spec.feed_forward), gate_up, lean=True, low_rank=(low, a))
    pair = SimpleNamespace(a=Matrix(spec.hidden, rank), b=Matrix(rank, len(b)), mask=b > 0)
    adapter.KernelAdapterProducts().add_adapter_gradients(pair, x, low, gate_up, low)
    packed, scales = torch.empty(4096, dtype=torch.uint8), SimpleNamespace(code=flat, absmax=flat, blocksize=256)
    state = SimpleNamespace(code=flat, absmax=packed, blocksize=64, nested=True, state2=scales, offset=scalar)
    nf4.widen(packed, state, x)
    targets = torch.zeros(rows, dtype=torch.int64)
    cross_entropy.to_gradient(bf16(rows, spec.vocab), targets, scalar)
    softmax.logit_gradients(x, bf16(spec.vocab, spec.hidden), targets, scalar)
    for moment in (flat, flat.bfloat16()):
        scalars = scalar, scalar, flat.double(), scalar.double()
        adamw.adamw([flat, flat, moment, moment], flat.bfloat16(), 2048, scalars, AdamWSettings())
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        quantize.quantize(x, dtype)


def shared_memory(capability: int) -> dict[str, int]:
    """Stands in for the driver, and turns each launch into Triton's compile-only warm-up."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    needs: dict[str, int] = {}
    run = triton.JITFunction.run

    def compile_only(kernel: triton.JITFunction, *arguments: object, warmup: bool, **options: object) -> None:
        name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
        needs[name] = max(needs.get(name, 0), run(kernel, *arguments, warmup=True, **options).metadata.shared)

    triton.JITFunction.run = compile_only
    try:
        launch_everything()
    finally:
        triton.JITFunction.run = run
    return needs


def main(capabilities: list[int]) -> int:
    most = 0
    for capability in capabilities:
        for name, size in shared_memory(capability).items():
            print(f"sm_{capability} {name:28} {size:7,} bytes")
            most = max(most, size)
    return int(most > SHARED_MEMORY)


if __name__ == "__main__":
    sys.exit(main([int(word) for word in sys.argv[1:]] or [89, 120]))
