"""Compile the kernels for the Radeon 610M (gfx1036) without the card, and report what each needs of it.

    python benchmarks/opencl_gfx1036.py [--clang clang-19] [--device-libs FOLDER]

Needs clang 15 or later and ROCm's device libraries (Debian: clang-19 rocm-device-libs), and any OpenCL device to lay
out the steps on. Exits 1 if a kernel spills, uses scratch memory or needs more than the GPU has.
"""

import argparse
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from gpu_receipts.optim import Llama, ModelSpec
from gpu_receipts.optim.opencl.devices import RADEON_610M, choose_device
from gpu_receipts.optim.opencl.driver.launch import Launch, Program
from gpu_receipts.optim.opencl.driver.runtime import source_text
from gpu_receipts.optim.opencl.plan import Split
from gpu_receipts.optim.opencl.tiles import default_tuning
from gpu_receipts.optim.opencl.trainer import OpenCLTrainer

CANARY = ModelSpec(vocab=32000, hidden=128, feed_forward=512, layers=2, heads=4, kv_heads=4, head_dim=32)
STEPS = (
    (CANARY, 2048, "naive"),
    (CANARY, 2048, "fused"),
    (ModelSpec(vocab=1024, hidden=576, feed_forward=1536, layers=1, heads=9, kv_heads=3, head_dim=64), 512, "fused"),
    (ModelSpec(vocab=1024, hidden=512, feed_forward=1024, layers=1, heads=4, kv_heads=2, head_dim=128), 512, "fused"),
    (ModelSpec(vocab=101, hidden=42, feed_forward=50, layers=1, heads=3, kv_heads=1, head_dim=10), 75, "fused"),
)
"""The stand-in, the other usual head sizes, and a model with nothing aligned."""
DEVICE_LIBRARIES = ("/usr/lib/x86_64-linux-gnu/amdgcn/bitcode", "/opt/rocm/amdgcn/bitcode")
MOST_REGISTERS = 256


@dataclass(frozen=True)
class Needs:
    kernel: str
    registers: int
    spills: int
    scratch_bytes: int
    local_bytes: int
    waves: int
    """How many waves of 32 fit on one SIMD at a time, of 16."""

    @property
    def fits(self) -> bool:
        within = self.registers <= MOST_REGISTERS and self.local_bytes <= RADEON_610M.local_bytes
        return within and not self.spills and not self.scratch_bytes


def find_clang() -> str | None:
    return next(filter(None, map(shutil.which, [*(f"clang-{v}" for v in range(30, 14, -1)), "clang"])), None)


def find_device_libraries() -> Path | None:
    return next((path for path in map(Path, DEVICE_LIBRARIES) if (path / "ocml.bc").exists()), None)


def launches(spec: ModelSpec, length: int, rung: str) -> list[Launch]:
    """Of a step as the 610M would run it. Nothing is run."""
    device = choose_device().within(**asdict(RADEON_610M))
    trainer = OpenCLTrainer(spec, Llama(spec).named(), None, device, rung=rung)
    trainer.retune(default_tuning(device, "gfx1036"))
    plan = trainer.plan(length, Split(1, length))
    ops, slab = plan.ops, trainer.gradient_slabs[0]
    operations = *plan.forward, *plan.output, *plan.backward, ops.clip_factor([slab], 1.0, slab), ops.clear(slab)
    return [launch for operation in operations for launch in operation]


def compile_source(source: str, flags: Iterable[str], clang: str, libraries: Path) -> list[Needs]:
    # Debian's device libraries describe version 4 of the code object.
    target = "-target", "amdgcn-amd-amdhsa", "-mcpu=gfx1036", "-mcode-object-version=4"
    command = [clang, *target, f"--rocm-device-lib-path={libraries}", "-O3", "-S", "-o-", *flags, "-x", "cl", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{clang} failed:\n{done.stderr}")
    waves = dict(re.findall(r"\.amdhsa_kernel (\w+).*?; Occupancy: (\d+)", done.stdout, re.DOTALL))
    found = []
    for entry in done.stdout.partition("amdhsa.kernels:")[2].partition("amdhsa.target:")[0].split("\n  - ")[1:]:
        facts = dict(re.findall(r"^    \.(\w+): +(\S+)$", entry, re.MULTILINE))
        spills = int(facts["vgpr_spill_count"]) + int(facts["sgpr_spill_count"])
        memory = int(facts["private_segment_fixed_size"]), int(facts["group_segment_fixed_size"])
        found.append(Needs(facts["name"], int(facts["vgpr_count"]), spills, *memory, int(waves[facts["name"]])))
    return found


def compile_programs(programs: Iterable[Program], clang: str, libraries: Path) -> dict[Program, list[Needs]]:
    return {p: compile_source(source_text(p.source), p.flags, clang, libraries) for p in dict.fromkeys(programs)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clang", default=find_clang())
    parser.add_argument("--device-libs", type=Path, default=find_device_libraries())
    arguments = parser.parse_args()
    if not arguments.clang or not arguments.device_libs:
        parser.error("found no clang or no ROCm device libraries; install them, or pass --clang and --device-libs")
    programs = [launch.program for step in STEPS for launch in launches(*step)]
    compiled = compile_programs(programs, arguments.clang, arguments.device_libs)
    print("| source | builds | kernels | most registers | spills | scratch | most local memory | fewest waves |")
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    for source in sorted({program.source for program in compiled}):
        builds = [kernels for program, kernels in compiled.items() if program.source == source]
        _, *columns, waves = zip(*(vars(needs).values() for kernels in builds for needs in kernels), strict=True)
        cells = f"`{source}.cl`", len(builds), len(builds[0]), *(f"{max(column):,}" for column in columns), min(waves)
        print(f"| {' | '.join(map(str, cells))} |")
    unfit = [(program, needs) for program, kernels in compiled.items() for needs in kernels if not needs.fits]
    for program, needs in unfit:
        print(f"does not fit: {needs} with {' '.join(program.flags)}", file=sys.stderr)
    return bool(unfit)


if __name__ == "__main__":
    sys.exit(main())
