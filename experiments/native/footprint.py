"""How much memory a native arm will take, before anything is built."""

from contextlib import suppress
from dataclasses import replace

from ...optim.native.memory import SAVINGS, Memory, like_tuned
from ...optim.native.options import StepOptions
from ..harness.needs import Footprint
from ..workload.sizes import Sizes
from .settings import FIXED_PRECISIONS, NativeArm, NativeConfig


def runs_on_a_cpu(arm: NativeArm) -> bool:
    needs_gpu = arm.graph or arm.offload or arm.optimizer == "flat" or arm.precision in ("tf32", "fp8")
    return not needs_gpu and arm.peer in (None, "compile")


def footprint(
    config: NativeConfig, name: str, sizes: Sizes, on_gpu: bool, free: float = float("inf")
) -> Footprint | None:
    """None for an arm that the user's own code builds. `free` is what the GPU has, which `tuned` makes do with."""
    arm, shape = config.arm[name], (config.workload.batch_size, config.workload.seq_len)
    if arm.factory:
        return None
    nf4 = config.adapter is not None and config.adapter.kind == "qlora"
    memory = Memory(sizes, shape, on_gpu, bool(config.memory_limit_gib), nf4)
    options = _options(arm, sizes, on_gpu)
    if arm.tuned and on_gpu:
        room = min(free, (config.memory_limit_gib or free) * 2**30)
        options = replace(options, **memory.savings(options, room, arm.switches()))

    def peak(options: StepOptions) -> float:
        if arm.peer == "offload":  # the largest gradient waits on the device, in bf16 and in fp32
            return 2 * sizes.parameters + 6 * sizes.vocab * sizes.hidden + memory.activations(options)
        way = arm.peer if arm.peer in ("liger", "unsloth") else None
        whole = memory.peak(replace(options, checkpoint=False, kept_layers=0), way)
        kept = min((arm.kept_layers or 0) / sizes.layers, 1) * bool(arm.peer)
        return (1 - kept) * memory.peak(options, way) + kept * whole

    least = replace(options, micro_batch=1) if arm.micro_batch == "search" else options
    return Footprint(
        peak(options), peak(least), 16 * sizes.trained if arm.peer == "offload" else memory.on_host(options)
    )


def _options(arm: NativeArm, sizes: Sizes, on_gpu: bool) -> StepOptions:
    """Those of a step that takes as much memory as this arm."""
    stated = arm.switches()
    if not arm.tuned and not arm.peer:
        return StepOptions(**stated)
    precision = arm.precision or FIXED_PRECISIONS.get(arm.peer or "", "bf16" if on_gpu else "fp32")
    if arm.peer:
        options = StepOptions("bf16" if precision == "fp8" else precision, optimizer="fused", compile=True)
    else:
        options = like_tuned(precision, sizes.compact and arm.model != "transformers", on_gpu)
    kept = {name: value for name, value in stated.items() if name in (*SAVINGS, "update")}
    if arm.peer:  # only the compact model's options can say so
        kept.pop("kept_layers", None)
    with suppress(ValueError):  # `tuned` then says what is wrong
        options = replace(options, **kept)
    return options
