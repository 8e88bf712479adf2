import subprocess
import sys
from pathlib import Path

import pytest
from support import user_environment

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "native_profile.py"


@pytest.mark.parametrize(("override", "cause"), [("workload.seq_len=32", "needs a CUDA GPU"), ("arms=[tund]", "tund")])
def test_the_profiler_names_what_stops_it(override, cause):
    environment = user_environment(CUDA_VISIBLE_DEVICES="")
    done = subprocess.run([sys.executable, SCRIPT, override], env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert cause in done.stderr and "Traceback" not in done.stderr
