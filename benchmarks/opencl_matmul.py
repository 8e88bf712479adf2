"""Time the OpenCL matrix product beside CLBlast's, on a large square and on a model's own shapes.

    python benchmarks/opencl_matmul.py [--device gpu] [--size 4096] [--tune-seconds 60]

Both are checked first, and then timed in turns on the same buffers. CLBlast gets a scratch buffer of its own, so that
it allocates nothing while it is timed. It needs the CLBlast library (Debian: libclblast1).
"""

import argparse
import ctypes
import ctypes.util
import statistics
from collections.abc import Callable
from ctypes import byref, c_float, c_size_t, c_void_p
from dataclasses import replace

from gpu_receipts.optim import Llama, ModelSpec
from gpu_receipts.optim.opencl.devices import choose_device
from gpu_receipts.optim.opencl.driver.runtime import Runtime
from gpu_receipts.optim.opencl.plan import Split, Workspace
from gpu_receipts.optim.opencl.tiled_ops import FusedOps
from gpu_receipts.optim.opencl.tiles import Product, default_tuning
from gpu_receipts.optim.opencl.trainer import OpenCLTrainer
from gpu_receipts.optim.opencl.tuning.trials import TOLERANCE, ProductTrial
from gpu_receipts.optim.opencl.tuning.tuner import tune

CANARY = ModelSpec(vocab=32000, hidden=128, feed_forward=512, layers=2, heads=4, kv_heads=4, head_dim=32)
ROW_MAJOR, AS_STORED, TRANSPOSED = 101, 111, 112


def clblast_product(library: ctypes.CDLL, trial: ProductTrial) -> Callable[[], None]:
    problem, runtime = trial.problem, trial.runtime
    queue, size = c_void_p(runtime.queue.int_ptr), c_size_t()
    flags = ROW_MAJOR, *(TRANSPOSED if stored else AS_STORED for stored in (problem.a_t, problem.b_t))
    head = *flags, c_size_t(problem.m), c_size_t(problem.n), c_size_t(problem.k)
    a, b, c = (
        (c_void_p(x.storage.buffer.int_ptr), c_size_t(0), c_size_t(x.stride)) for x in (trial.a, trial.b, trial.c)
    )

    def check(status: int) -> None:
        if status:
            raise RuntimeError(f"CLBlast gave status {status} for {problem}")

    check(library.CLBlastSGemmTempBufferSize(*head, *a[1:], *b[1:], *c[1:], byref(queue), byref(size)))
    scratch = runtime.empty("CLBlast's scratch", 1, size.value // 4 + 1)

    def run() -> None:
        spare = c_void_p(scratch.storage.buffer.int_ptr)
        check(library.CLBlastSgemmWithTempBuffer(*head, c_float(1), *a, *b, c_float(0), *c, byref(queue), None, spare))

    runtime.run([FusedOps(default_tuning(runtime.device), Workspace(runtime)).clear(trial.c)])
    run()
    if not (error := trial.error()) < TOLERANCE:
        raise ArithmeticError(f"CLBlast's {problem} is off by {error:.2g}")
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--size", type=int, help="of the square; default 4096, or 1024 on a CPU")
    parser.add_argument("--tune-seconds", type=float, default=0, help="tune our tiles first")
    parser.add_argument("--samples", type=int, default=7)
    parser.add_argument("--clblast", default=ctypes.util.find_library("clblast"), help="the library's file")
    arguments = parser.parse_args()
    if not arguments.clblast:
        parser.error("found no CLBlast library; install it, or name its file with --clblast")
    library, device = ctypes.CDLL(arguments.clblast), choose_device(arguments.device)
    size = arguments.size or (1024 if device.kind == "cpu" else 4096)
    step = OpenCLTrainer(CANARY, Llama(CANARY).named(), device=device).plan(2048, Split(1, 2048)).ops.problems
    shapes = [problem for problem in step if isinstance(problem, Product)]
    problems = [Product(size, size, size), *sorted(dict.fromkeys(shapes), key=lambda problem: -problem.flops)]
    runtime, tuning = Runtime(device), default_tuning(device)
    findings = tune(runtime, tuning, problems, arguments.tune_seconds)
    tuning = replace(tuning, tuned={problem: found.tile for problem, found in findings.items()})

    print(f"{device}, {device.compute_units} compute units; GFLOP/s, median of {arguments.samples}\n")
    print("| product | ours | CLBlast | ratio |\n| --- | --- | --- | --- |")

    def row(label: str, flops: int, ours: float, theirs: float) -> None:
        print(
            f"| {label} | {flops / ours / 1e9:,.0f} | {flops / theirs / 1e9:,.0f} | {theirs / ours:.2f} |", flush=True
        )

    seconds = {}
    for problem in problems:
        trial = ProductTrial(runtime, problem)
        rivals = trial.checked(tuning), clblast_product(library, trial)
        turns = [[trial.seconds(work, 1, 0.01)[0] for work in rivals] for _ in range(arguments.samples)]
        seconds[problem] = [statistics.median(samples) for samples in zip(*turns, strict=True)]
        row(str(problem).removeprefix("matmul "), problem.flops, *seconds[problem])
    totals = (sum(seconds[problem][side] for problem in shapes) for side in range(2))
    row(f"all {len(shapes)} of a canary step", sum(problem.flops for problem in shapes), *totals)


if __name__ == "__main__":
    main()
