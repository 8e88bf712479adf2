import gc
import os
import pickle
import tempfile
from dataclasses import dataclass

import forking
import pytest
from hydra._internal.config_repository import ConfigRepository
from hypothesis import HealthCheck, settings
from simulation import Workers

from gpu_receipts.experiments.cli import main
from gpu_receipts.experiments.harness import needs, processes, training
from gpu_receipts.experiments.machine import conditions, environment

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["LOCAL_KERNELS"] = "kernels-community/quantization-bitsandbytes=none"  # or its import may ask the Hub
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and idle OpenMP threads spin
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # for ranks that are given several threads on shared cores

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so it is set before any test imports one

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def _parsed_once(load):
    """Half of what a command costs in a test is Hydra parsing the same few packaged files again."""
    parsed = {}

    def cached(repository, config_path):
        key = config_path, *(source.full_path() for source in repository.sources)
        if key in parsed:
            return pickle.loads(parsed[key])
        found = load(repository, config_path)
        if found and found.path.startswith("pkg://") and not any(path.startswith("file://") for path in key):
            parsed[key] = pickle.dumps(found)
        return found

    return cached


ConfigRepository.load_config = _parsed_once(ConfigRepository.load_config)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU")


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no core stands idle at the end."""
    longest = "test_runs.py", "test_other_cards.py", "test_engines.py", "test_kernels.py", "test_without_the_card.py"
    items.sort(key=lambda item: item.path.name not in longest)


def pytest_collection_finish():
    gc.freeze()  # what the imports left lives to the end, so no later collection need look at it


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def alone(tmp_path, tmp_path_factory, monkeypatch):
    """A folder to work in, and a temporary folder of its own, so that no other experiment's claim is in sight."""
    scratch = str(tmp_path_factory.mktemp("scratch"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", scratch)
    monkeypatch.setattr(tempfile, "tempdir", scratch)
    monkeypatch.setattr(needs, "free_memory", lambda: 2**40)  # whether a large preset fits here is no test's concern
    monkeypatch.setattr(needs, "free_disk", lambda: 2**40)


@pytest.fixture
def forked(monkeypatch):
    """Real workers that are spared their imports."""
    if os.name != "nt":
        monkeypatch.setattr(processes, "subprocess", forking.from_a_server())


@pytest.fixture
def workers(monkeypatch, alone):
    simulated = Workers()

    monkeypatch.setattr(training, "Workers", lambda run, order, path, ranks: simulated.launch(order))
    monkeypatch.setattr(conditions, "_cpu_seconds", dict)  # the tests beside this one are no spoilers
    monkeypatch.setattr(environment, "_revision", lambda: ("0" * 40, False))
    return simulated


@dataclass
class Done:
    status: int
    out: str
    err: str

    def row(self, *words):
        """The one line of output that has all these words, with its gaps closed."""
        (found,) = (line.split() for line in self.out.splitlines() if {*words} <= {*line.split()})
        return " ".join(found)

    @property
    def refusal(self):
        assert self.status == 2, self.out + self.err
        (line,) = (line for line in self.err.splitlines() if line.startswith("gpu-receipts: "))
        return line


@pytest.fixture
def call(capsys, alone):
    """`gpu-receipts`, in this process."""

    def call(*arguments):
        status = main(list(map(str, arguments)))
        return Done(status, *capsys.readouterr())

    return call
