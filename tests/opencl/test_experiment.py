"""`experiment=hybrid` from its config to its receipt."""

import os
from types import SimpleNamespace

import pytest
from opencl.rig import device
from support import QUICK, cli, only_receipt

from gpu_receipts.experiments.hybrid import cores
from gpu_receipts.optim import Unsupported

SMALL = "model.shape.num_hidden_layers=1"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    device("cpu")
    out = tmp_path_factory.mktemp("hybrid")
    arms = "+arm.halves={runs_on: both, share: [0.5, 0.6]}", "arms=[opencl,hybrid,halves,torch-cpu,torch-cuda]"
    done = cli(
        "run",
        "experiment=hybrid",
        *QUICK,
        SMALL,
        *arms,
        "opencl.device=cpu",
        "opencl.limits=radeon-610m",
        f"out={out}",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    receipt, path = only_receipt(out)
    return SimpleNamespace(receipt=receipt, path=path, arms={arm.name: arm for arm in receipt.arms}, shown=done.stdout)


def test_every_arm_passes_the_fp32_gate_and_the_receipt_verifies(run):
    for name in ("opencl", "hybrid", "halves", "torch-cpu"):
        assert (run.arms[name].status, run.arms[name].parity.passed, run.arms[name].parity.precision) == (
            "ok",
            True,
            "fp32",
        )
    assert cli("verify", run.path).returncode == 0


def test_a_cpu_device_is_recorded_as_one_and_has_no_cuda_peer(run):
    (found,) = [found for found in run.receipt.environment.devices if found.api == "opencl"]
    assert (found.type, found.memory_bytes) == ("cpu", 512 * 2**20)
    assert run.arms["torch-cuda"].status == "unsupported" and "not a CUDA GPU" in run.arms["torch-cuda"].reason
    assert any("held to a Radeon 610M's limits" in limit for limit in run.receipt.limits)


def test_the_receipt_gives_each_sides_share_busy_time_and_transfers(run):
    details = run.arms["halves"].details
    assert details["opencl_share"] == {"layers": 0.5, "output": 77 / 128} and details["mapped_buffers"]
    assert 0.5 < details["share_of_flops"]["opencl"] < 0.6 and sum(details["share_of_flops"].values()) == pytest.approx(
        1
    )
    assert details["seconds_per_step"].keys() == {"step", "cpu_busy", "device_busy", "transfers"}
    assert all(seconds > 0 for seconds in details["seconds_per_step"].values())


def test_the_verdict_agrees_with_the_share_that_ran(run):
    details = run.arms["hybrid"].details
    tried = [(trial["layers"], trial["output"]) for trial in details["trials"]]
    assert tried[:2] == [(1, 1), (0, 0)] and len(tried) > 2 and tuple(details["opencl_share"].values()) in tried
    assert ("sharing does not help here" in details["verdict"]) == (0 in details["share_of_flops"].values())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("++arm.hybrid.rung=naive", "rung needs runs_on=opencl"),
        ("++arm.opencl.share=[0.5,0.5]", "share needs runs_on=both"),
        ("++arm.hybrid.share=[0.5,2]", "arm.hybrid.share"),
        ("opencl.tiles=fast", "opencl.tiles"),
        ("opencl.tune_seconds=9999", "under protocol.timeout_s"),
    ],
)
def test_a_bad_setting_is_named(override, message, tmp_path):
    done = cli("run", "experiment=hybrid", override, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


def test_the_two_sides_are_pinned_to_separate_cores(monkeypatch):
    allowed = {0, 2, 4, 6, 8}
    monkeypatch.setattr(cores, "_ALLOWED", [])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    monkeypatch.setattr(
        os, "sched_setaffinity", lambda _, chosen: allowed.clear() or allowed.update(chosen), raising=False
    )
    cores.pin(2, "opencl")
    assert allowed == {0, 2}
    cores.pin(2, "torch")
    assert allowed == {6, 8}
    with pytest.raises(Unsupported, match="needs 6 cores, found 5"):
        cores.pin(3, "torch")
