"""The machine and software that a run used, without anything that identifies its owner."""

import contextlib
import json
import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

import psutil

from ...receipts.privacy import SECRET_NAME, scrub
from ...receipts.schema import Device, Environment
from .cores import cores

PACKAGES = (
    *("gpu-receipts", "torch", "triton", "transformers", "tokenizers", "accelerate", "numpy", "hydra-core"),
    *("pyopencl", "pocl-binary-distribution", "deepspeed", "liger-kernel", "torchao", "tinygrad"),
    *("peft", "bitsandbytes", "unsloth", "unsloth-zoo", "xformers", "flash-attn", "flash-attn-4"),
)
# Variables that change speed or arithmetic, less those among them that name a machine or a place.
VARIABLES = re.compile(
    r"(CUDA|CUBLAS|CUDNN|NCCL|GLOO|PYTORCH|TORCH|TORCHDYNAMO|TORCHINDUCTOR|TRITON|ACCELERATE|OMP|KMP|MKL|OPENBLAS|ONEDNN"
    r"|MALLOC|POCL|PYOPENCL|RUSTICL|HSA|HIP|ROCR)_\w+|NVIDIA_TF32_OVERRIDE"
)
PRIVATE = re.compile(r"HOST|ADDR|COMM_ID|PATH|DIR|HOME|FILE|ROOT")


def packages() -> dict[str, str]:
    found = {}
    for name in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def cpu() -> Device:
    """`count` is the number of logical cores that this process may use."""
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1].strip()
    return Device(type="cpu", name=name, count=len(cores()), memory_bytes=psutil.virtual_memory().total)


def describe() -> Environment:
    """All but the accelerators, which the workers that open them add."""
    commit, dirty = _revision()
    return Environment(
        os=f"{platform.system()} {platform.release().partition('-')[0]} {platform.machine()}",
        python=platform.python_version(),
        devices=[cpu()],
        packages=packages(),
        variables={
            name: scrub(re.sub(r"(GPU|MIG)-[0-9a-f-]+", "<uuid>", value))
            for name, value in sorted(os.environ.items())
            if VARIABLES.fullmatch(name) and not PRIVATE.search(name) and not SECRET_NAME.search(name)
        },
        commit=commit,
        dirty=dirty,
    )


def _revision() -> tuple[str | None, bool | None]:
    """This package's commit, from its checkout or from what pip noted of a git install; never the user's project's."""
    root = Path(__file__).resolve().parents[2]
    with contextlib.suppress(OSError, subprocess.SubprocessError, metadata.PackageNotFoundError, KeyError):
        if not (root / ".git").exists():
            origin = json.loads(metadata.distribution("gpu-receipts").read_text("direct_url.json") or "{}")
            return origin["vcs_info"]["commit_id"], False
        commit, changes = (
            subprocess.run(["git", "-C", root, *words], capture_output=True, text=True, check=True, timeout=20).stdout
            for words in (
                ["rev-parse", "HEAD"],
                ["--no-optional-locks", "status", "--porcelain", "--untracked-files=no"],
            )
        )
        return commit.strip(), bool(changes)
    return None, None
