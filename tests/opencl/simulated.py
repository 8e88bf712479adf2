"""Two kernels with planted faults, then steps with each kind of kernel. Takes `quick` or `full`, under oclgrind.

oclgrind adds up the local memory of all the kernels in a file, so it needs `--local-mem-size 262144`.
"""

import sys
from dataclasses import replace

import numpy as np
import pyopencl as cl
from opencl.rig import ALIGNED, AWKWARD, random_batch, random_weights, reference_gradients
from support import worst_error

from gpu_receipts.optim.opencl.devices import choose_device
from gpu_receipts.optim.opencl.driver.runtime import Runtime
from gpu_receipts.optim.opencl.tiles import default_tuning
from gpu_receipts.optim.opencl.trainer import OpenCLTrainer

BROKEN = """
__kernel void race(__global int *x) { x[0] = get_global_id(0); }
__kernel void overrun(__global int *x) { x[get_global_id(0) + 1] = 0; }
"""
SMALL_ALIGNED = replace(ALIGNED, vocab=20, hidden=16, feed_forward=12, layers=1, heads=2, kv_heads=1, head_dim=8)
SMALL_AWKWARD = replace(AWKWARD, vocab=11, hidden=7, feed_forward=5, layers=1, heads=2, head_dim=6)


def main():
    device = choose_device("oclgrind")
    runtime = Runtime(device)
    for kernel in cl.Program(runtime.context, BROKEN).build().all_kernels():
        kernel(runtime.queue, (2,), None, runtime.upload("x", np.zeros(2, np.int32)).storage.buffer).wait()
    print("end of the planted faults", file=sys.stderr, flush=True)
    for spec, rung, tiles, limits, length in RUNS[sys.argv[1]]:
        tuning, weights = default_tuning(device.within(local_bytes=48 * 2**10, **limits), tiles), random_weights(spec)
        trainer = OpenCLTrainer(spec, weights, device=device, rung=rung, tuning=tuning)
        batch = random_batch(spec, 1, length, documents=True)
        print(worst_error(trainer.gradients(batch), reference_gradients(spec, weights, batch)[1]), flush=True)
        trainer.update(1e-3)
        trainer.synchronize()


RUNS = {
    "quick": [
        (SMALL_AWKWARD, "naive", "gpu", {"work_group": 32}, 5),
        (SMALL_AWKWARD, "fused", "cpu", {"work_group": 32}, 9),
        (SMALL_AWKWARD, "fused", "gfx1036", {"work_group": 64}, 19),
    ],
    "full": [
        (spec, "fused", tiles, {}, 70)
        for tiles in ("cpu", "gpu", "nvidia", "gfx1036")
        for spec in (SMALL_AWKWARD, SMALL_ALIGNED)
    ],
}

if __name__ == "__main__":
    main()
