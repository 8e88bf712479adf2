import subprocess
import sys
from pathlib import Path

import pytest
from support import user_environment

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]


def test_every_kernel_compiles_for_rtx_40_cards_within_their_shared_memory():
    """RTX 50 cards have as much shared memory. The script checks them too, in another minute."""
    script = [sys.executable, ROOT / "benchmarks" / "compile_kernels.py", "89"]
    quickly = user_environment(DISABLE_PTXAS_OPT="1", TRITON_DISABLE_LINE_INFO="1")
    done = subprocess.run(script, env=quickly, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split() for line in done.stdout.splitlines()]
    modules = {path.stem for path in (ROOT / "optim/native/kernels").rglob("*.py") if "@triton.jit" in path.read_text()}
    modules.remove("tiled_product")  # it holds only what other kernels call
    assert {row[1].partition(".")[0] for row in rows if row[0] == "sm_89"} == modules
    assert max(int(row[2].replace(",", "")) for row in rows) <= 99 * 1024
