"""What can be shown of an AMD GPU without one: the kernels compile for it and fit it, and have no races."""

import shutil
import subprocess
import sys
from pathlib import Path

import opencl_gfx1036 as gfx1036
import pytest
from opencl.rig import device
from support import user_environment

from gpu_receipts.optim.opencl.driver.runtime import source_text
from gpu_receipts.optim.opencl.tiles import AttentionTile, MatmulTile

HOARDER = """
__kernel void hoard(__global float *x) {
    float held[999];
    for (int i = 0; i < 999; i++) held[i] = x[i];
    x[0] = held[(int)x[1]];
}"""


@pytest.fixture(scope="module")
def toolchain():
    found = gfx1036.find_clang(), gfx1036.find_device_libraries()
    if not all(found):
        pytest.skip("needs clang 15 or later and ROCm's device libraries (Debian: clang-19 rocm-device-libs)")
    return found


@pytest.fixture(scope="module")
def compiled(toolchain):
    """The stand-in and the model with nothing aligned. The script itself adds larger heads."""
    device()
    steps = [step for step in gfx1036.STEPS if step[0].head_dim <= 32]
    return gfx1036.compile_programs((x.program for step in steps for x in gfx1036.launches(*step)), *toolchain)


def test_every_gpu_kernel_fits_gfx1036_without_spills(compiled):
    assert [needs for kernels in compiled.values() for needs in kernels if not needs.fits] == []
    sources = {path.stem for path in (Path(__file__).parents[2] / "optim/opencl/kernels").glob("*.cl")}
    assert {program.source for program in compiled} == sources - {"common", "matmul_packed", "attention_lanes"}
    for program, kernels in compiled.items():
        assert all(f"void {needs.kernel}(" in source_text(program.source) for needs in kernels) and kernels


def test_tiles_state_the_local_memory_that_the_compiler_finds(compiled):
    for program, kernels in compiled.items():
        options, found = dict(program.options), max(needs.local_bytes for needs in kernels)
        if program.source == "matmul_tiled":
            tile = MatmulTile(*(options[name] for name in ("TILE_M", "TILE_N", "TILE_K", "ITEM_M", "ITEM_N")))
            assert tile.local_bytes(False) == found
        elif program.source == "attention_tiled":
            tile = AttentionTile(*(options[name] for name in ("ROWS", "COLS", "ITEM_ROWS")))
            assert tile.local_bytes(False, options["HEAD_DIM"]) == found


def test_a_kernel_that_overflows_its_registers_is_noticed(toolchain):
    (needs,) = gfx1036.compile_source(HOARDER, [], *toolchain)
    assert needs.scratch_bytes >= 4 * 999 and not needs.fits


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs oclgrind")
def test_oclgrind_finds_no_race_and_no_access_out_of_bounds():
    """It exits 0 whatever it finds, so its output is read. Planted faults show that it is watching."""
    command = [
        "oclgrind",
        "--data-races",
        "--uniform-writes",
        "--local-mem-size",
        "262144",
        sys.executable,
        "-m",
        "opencl.simulated",
    ]
    done = subprocess.run([*command, "quick"], env=user_environment(), capture_output=True, text=True, timeout=900)
    planted, _, ours = done.stderr.partition("end of the planted faults")
    assert done.returncode == 0, done.stderr
    assert "data race" in planted and "Invalid write" in planted
    assert "Kernel:" not in ours and "OCLGRIND" not in ours, ours[:2000]
    errors = [float(line) for line in done.stdout.split()]
    assert len(errors) == 3 and all(error < 1e-4 for error in errors)
