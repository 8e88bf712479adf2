"""Builds cores.c for this processor, with the C compiler that Triton needs too. That takes a fraction of a second."""

import ctypes
import math
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from torch import Tensor

from ...errors import Unsupported
from ...trainer import AdamWSettings

FLAGS = "-O3", "-march=native", "-fno-math-errno", "-shared", "-fPIC"


@cache
def kernel() -> Callable[..., None]:
    source, compiler = Path(__file__).with_suffix(".c"), os.environ.get("CC") or "cc"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Windows keeps a loaded library
        try:
            library = str(Path(folder, "cores.so"))
            subprocess.run([compiler, *FLAGS, source, "-o", library, "-lm"], check=True, capture_output=True)
            function = ctypes.CDLL(library).adamw
        except (OSError, subprocess.CalledProcessError):
            raise Unsupported(f"{compiler} does not build it; install a C compiler, or set CC") from None
    function.argtypes, function.restype = [*[ctypes.c_void_p] * 5, ctypes.c_int64, ctypes.c_int, ctypes.c_void_p], None
    return function


def missing() -> str | None:
    """Why there is no kernel here, if so."""
    try:
        kernel()
    except Unsupported as error:
        return str(error)
    return None


def adamw(
    parts: Sequence[Tensor], rounded: Tensor | None, number: int, lr: float, shrink: float, settings: AdamWSettings
) -> None:
    """Make update `number` of a dense weight, gradient and two moments, on this thread and without Python's lock.

    The gradient is bf16 or fp32, and counts as if divided by `shrink`. `rounded` gets the weight in bf16.
    """
    (beta1, beta2), (weight, gradient, _, _) = settings.betas, parts
    step, root_correction = lr / (1 - beta1**number), 1 / math.sqrt(1 - beta2**number)
    rule = 1 / shrink, 1 - lr * settings.weight_decay, 1 - beta1, 1 - beta2, step, root_correction, settings.eps
    addresses = [None if x is None else x.data_ptr() for x in (*parts, rounded)]
    kernel()(*addresses, len(weight), gradient.itemsize, (ctypes.c_float * len(rule))(*rule))
