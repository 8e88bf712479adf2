import sys

import pytest
import torch

from gpu_receipts.experiments import native, pipeline, time_to_loss
from gpu_receipts.experiments.cli import doctor
from gpu_receipts.experiments.cli.doctor import every_arm
from gpu_receipts.experiments.cli.listing import options
from gpu_receipts.experiments.harness import asking, gpus
from gpu_receipts.experiments.machine import drivers
from gpu_receipts.experiments.machine.drivers import Findings, Found
from gpu_receipts.receipts import table

pytestmark = pytest.mark.usefixtures("alone")

RADEON = Found(name="gfx1036", kind="gpu", limits="0.5 GiB")
NO_CUDA = Findings(problem="torch has no GPU support; install a CUDA build")


@pytest.fixture
def examine(call, monkeypatch):
    """Returns the output, and each arm's fate by its experiment and name."""

    def examine(**findings):
        tables = []
        monkeypatch.setattr(doctor, "WATCH_SECONDS", 0)

        def probe(function, *config):
            return findings.get(config[0].family if config else function.__name__, Findings(arms={"any": None}))

        monkeypatch.setattr(gpus, "survey", lambda: findings["cuda"])
        for module in (doctor, native, pipeline, time_to_loss):
            monkeypatch.setattr(module, "probe", probe)
        monkeypatch.setattr(doctor, "grid", lambda headings, rows: tables.append(rows) or table.grid(headings, rows))
        done = call("doctor")
        assert done.status == 0
        return done.out, {(family, arm): fate for family, arms, fate in tables[-1] for arm in arms.split(", ")}

    return examine


def test_an_amd_laptop_gets_its_device_and_a_fix_for_each_arm_that_cannot_run(examine):
    arms = Findings(arms={"eager": None, "graph": "a CUDA graph needs a CUDA GPU"}, need_cuda=["graph"])
    out, fates = examine(cuda=NO_CUDA, opencl=Findings(devices=[RADEON]), native=arms)
    assert "gfx1036" in out
    assert fates["hybrid", "opencl"] == fates["native", "eager"] == "can run"
    assert fates["hybrid", "torch-cuda"] == fates["native", "graph"]
    assert fates["native", "graph"].endswith("install a CUDA build")


def test_a_gpu_that_fails_its_trial_is_named_and_its_arms_cannot_run(examine):
    arms = Findings(arms={"graph": "a CUDA graph needs a CUDA GPU"}, need_cuda=["graph"])
    cuda = Findings(devices=[RADEON.model_copy(update={"defect": "torch runs no kernel on it"})])
    out, fates = examine(cuda=cuda, opencl=Findings(devices=[RADEON]), native=arms, triton=Findings(problem="no cc"))
    assert "CUDA: gfx1036: torch runs no kernel on it." in out and "Triton: no cc" in out
    assert fates["native", "graph"] == fates["hybrid", "torch-cuda"] and "none passed" in fates["native", "graph"]
    assert fates["hybrid", "opencl"] == "can run"


def test_a_broken_driver_takes_only_its_own_arms_with_it(examine):
    _, fates = examine(cuda=NO_CUDA, opencl=Findings(problem="install a driver"), pipeline=Findings(problem="it hung"))
    assert (fates["hybrid", "naive"], fates["hybrid", "torch-cpu"]) == ("cannot run: install a driver", "can run")
    assert fates["pipeline", "all"] == "cannot run: it hung"


def test_the_real_opencl_devices_are_found_with_their_limits():
    found = asking.probe(drivers.opencl)
    assert found.problem is None
    assert all("work-groups to" in device.limits for device in found.devices)
    assert "cpu" in [device.kind for device in found.devices]


def test_a_driver_that_hangs_is_reported(monkeypatch):
    monkeypatch.setattr(asking, "PROBE_SECONDS", 0)
    assert "hung" in asking.probe(drivers.cuda).problem


def test_every_native_arm_is_judged():
    found = native.check_arms(every_arm("native")).arms
    assert list(found) == every_arm("native").arms
    assert (found["eager"], found["tuned"]) == (None, None)
    assert (found["graph"] is None) == torch.cuda.is_available() == bool(drivers.cuda().devices)


def test_a_missing_package_gets_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {1000, 1001})
    found = pipeline.check_arms(every_arm("pipeline")).arms
    assert (found["single"], found["1f1b"]) == (None, None)
    assert "pip install" in found["deepspeed"]


def test_list_shows_the_experiments_the_arms_and_the_credited_claims(call):
    done = call("list")
    assert {line.split()[0] for line in done.out.splitlines() if line.strip()} >= {*options("experiment")}
    assert done.row("native", "baseline") == "native baseline eager"
    assert "13.12 to 107.31" in done.row("amd-opencl-hybrid")
    assert "(projected)" in done.row("omni-native-training")
    assert "The Hidden Canopy" in done.out


def test_verify_says_what_it_cannot_check_in_a_claim(call):
    done = call("verify", "amd-opencl-hybrid", "omni-native-training", "pipeline-1f1b")
    assert (done.status, done.out.count("its figures are reported")) == (0, 3)
    assert "Cannot check the projected 170x in wall time: the rates give 23.2x" in done.out
    assert "The rates give +27.8%; the claim is +27.9%." in done.out
