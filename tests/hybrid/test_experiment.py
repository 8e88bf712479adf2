"""`experiment=hybrid` from its config to its receipt."""

import os
from pathlib import Path
from types import SimpleNamespace

import forking
import pytest
import torch
from opencl.rig import device, random_weights
from safetensors.torch import save_file
from support import QUICK, only_receipt

from gpu_receipts.experiments.cli import main
from gpu_receipts.experiments.config.errors import InputError
from gpu_receipts.experiments.families import compose
from gpu_receipts.experiments.harness import processes
from gpu_receipts.experiments.hybrid import HybridBench, cores
from gpu_receipts.experiments.hybrid.runner import build
from gpu_receipts.experiments.machine import cores as topology
from gpu_receipts.experiments.worker.job import Job
from gpu_receipts.optim import Unsupported
from gpu_receipts.optim.opencl.devices import RADEON_610M
from gpu_receipts.optim.opencl.tuning import tuner
from gpu_receipts.receipts import store
from gpu_receipts.receipts.derive import derive
from gpu_receipts.receipts.schema import Arm

SMALL = "experiment=hybrid", *QUICK, "model.shape.num_hidden_layers=1", "opencl.device=cpu"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    device("cpu")
    out = tmp_path_factory.mktemp("hybrid")
    arms = "++arm.hybrid.share=[0.5,0.6]", "arms=[opencl,hybrid]"
    with pytest.MonkeyPatch.context() as patch:
        if os.name != "nt":
            patch.setattr(processes, "subprocess", forking.from_a_server())
        assert main(["run", *SMALL, *arms, f"out={out}"]) == 0
    receipt, path = only_receipt(out)
    return SimpleNamespace(receipt=receipt, path=path, arms={arm.name: arm for arm in receipt.arms})


@pytest.fixture
def built(tmp_path):
    """Builds an arm as its worker would, without the seconds that a new process takes."""
    device("cpu")

    def build_arm(name, *overrides):
        config = compose([*SMALL, *overrides])
        HybridBench(config).write_inputs(tmp_path)
        job = Job(config, name, config.arm.get(name), tmp_path)
        save_file({key: x.clone() for key, x in random_weights(job.spec).items()}, tmp_path / "weights.safetensors")
        return build(job)

    return build_arm


def test_every_arm_passes_the_fp32_gate_and_the_receipt_verifies(run):
    results = [(arm.status, arm.parity.passed, arm.parity.precision) for arm in run.receipt.arms]
    assert results == [("ok", True, "fp32")] * 2
    assert main(["verify", str(run.path)]) == 0


def test_a_cpu_device_is_recorded_as_one(run):
    assert [found.type for found in run.receipt.environment.devices if found.api == "opencl"] == ["cpu"]


def test_a_radeon_610ms_limits_are_imposed_and_stated(built):
    subject = built("opencl", setting := "opencl.limits=radeon-610m")
    assert subject.trainer.device.limits == RADEON_610M and subject.meter.device.memory_bytes == 512 * 2**20
    assert any("held to a Radeon 610M's limits" in text for text in HybridBench(compose([*SMALL, setting])).limits())


def test_the_receipt_gives_each_sides_share_busy_time_and_transfers(run):
    details = run.arms["hybrid"].details
    shares = details["share_of_flops"]
    assert details["opencl_share"] == {"layers": 0.5, "output": 77 / 128} and details["mapped_buffers"]
    assert 0.5 < shares["opencl"] < 0.6 and shares["opencl"] + shares["cpu"] == pytest.approx(1)
    assert details["seconds_per_step"].keys() == {"step", "cpu_busy", "device_busy", "transfers"}
    assert all(seconds > 0 for seconds in details["seconds_per_step"].values())


def test_the_verdict_agrees_with_the_share_that_ran(built):
    details = built("hybrid").details()
    tried = [(trial["layers"], trial["output"]) for trial in details["trials"]]
    assert tried[:2] == [(0, 0), (1, 1)] and len(tried) > 2 and tuple(details["opencl_share"].values()) in tried
    assert ("sharing does not help here" in details["verdict"]) == (0 in details["share_of_flops"].values())


def test_a_cpu_device_has_a_cpu_peer_and_no_cuda_peer(built):
    peer = built("torch-cpu")
    assert (peer.precision, peer.details()) == ("fp32", {"threads": torch.get_num_threads()})
    with pytest.raises(Unsupported, match="is not a CUDA GPU"):
        built("torch-cuda")


def test_the_kernels_that_the_cpu_peer_lacks_are_named_wherever_they_run(built, run):
    assert "kernels=[accumulate]" in built("torch-cpu").features
    assert "kernels=[accumulate,cpu" in " ".join(built("tuned-cpu", "arms=[naive,tuned-cpu]").features)
    assert run.arms["hybrid"].features[1].startswith("kernels on the CPU=[cpu")


def test_a_hybrid_that_does_not_fit_the_device_warns_that_the_cpu_trains_alone(built, run):
    overrides = "device=auto", "memory_limit_gib=0.001", "opencl.tune_seconds=1", "workload.batch_size=1"
    details = built("hybrid", *overrides).details()
    assert details["share_of_flops"] == {"opencl": 0, "cpu": 1}
    arm = Arm(name="hybrid", role="candidate", status="ok", details=details)
    receipt = run.receipt.model_copy(update={"arms": [arm], "warnings": []})
    HybridBench(compose(SMALL)).finish(SimpleNamespace(receipt=receipt))
    assert "the CPU trains alone" in receipt.warnings[0] and "has 1.0 MiB" in receipt.warnings[0]


def test_a_mistyped_device_is_bad_input_and_the_devices_are_listed(tmp_path, capsys):
    present = device("cpu")
    assert main(["run", *SMALL[:-1], "opencl.device=radeno", f"out={tmp_path}"]) == 2
    said = " ".join(capsys.readouterr().err.split())
    assert "matching 'radeno'" in said and present.name in said and not list(tmp_path.glob("*.json"))


@pytest.mark.parametrize("status", ["ok", "oom"])
def test_gains_over_resident_are_added_and_no_derived_figure_changes(status):
    receipt = store.read(Path(__file__).parents[2] / "receipts/measured/hybrid-gpu.json")
    next(arm for arm in receipt.arms if arm.name == "resident").status = status
    before = [arm.speedup_interval for arm in derive(receipt).arms]
    receipt = derive(receipt)
    arms = {arm.name: arm for arm in receipt.arms}
    HybridBench(compose(SMALL)).finish(SimpleNamespace(receipt=receipt))
    gains = {
        name: arm.details["over_resident"]["speedup"] for name, arm in arms.items() if "over_resident" in arm.details
    }
    expected = {name: arms[name].rate / arms["resident"].rate for name in ("opencl", "hybrid") if status == "ok"}
    assert gains == pytest.approx(expected, rel=0.01)  # a gain is taken turn by turn
    assert [arm.speedup_interval for arm in derive(receipt).arms] == before
    assert all(f"{name} {gain:.2f}x" in receipt.limits[-1] for name, gain in gains.items())


def test_a_tuned_arm_records_its_tiles_and_its_profile(built, monkeypatch, tmp_path):
    candidates = tuner.Tuning.candidates
    monkeypatch.setattr(tuner.Tuning, "candidates", lambda *arguments: candidates(*arguments)[:1])  # no compiling
    monkeypatch.setattr(tuner, "cache_path", lambda *_: tmp_path / "tiles")
    details = built("opencl", "opencl.tune_seconds=600").details()
    assert details["tuned"]["attention 4x32 4/2x32"]["tried"] == 1 and "matmul NT 128x1024x128" in details["tuned"]
    assert {"matmul", "attend", "cross_entropy", "adamw"} < details["device_seconds_per_step"].keys()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("++arm.hybrid.rung=naive", "rung needs runs_on=opencl"),
        ("++arm.opencl.share=[0.5,0.5]", "share needs runs_on=both"),
        ("++arm.hybrid.share=[0.5,2]", "arm.hybrid.share"),
        ("++arm.opencl.tuned=true", "tuned needs runs_on=cpu"),
        ("++arm.opencl.search_seconds=5", "search_seconds needs runs_on=tinygrad"),
        ("opencl.tiles=fast", "opencl.tiles"),
        ("opencl.tune_seconds=9999", "under protocol.timeout_s"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(InputError, match=message):
        compose(["experiment=hybrid", override])


def test_the_two_sides_are_pinned_to_separate_physical_cores(monkeypatch, tmp_path):
    allowed = {0, 1, 2, 3, 4, 6, 7, 8}
    for core in range(8):  # pairs of hyperthreads, and nothing is known of the last core
        (folder := tmp_path / f"cpu{core}/topology").mkdir(parents=True)
        (folder / "thread_siblings").write_text(f"{3 << core // 2 * 2:x}\n")
    monkeypatch.setattr(topology, "CPUS", tmp_path)
    monkeypatch.setattr(cores, "_ALLOWED", [])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    monkeypatch.setattr(
        os, "sched_setaffinity", lambda _, chosen: allowed.clear() or allowed.update(chosen), raising=False
    )
    assert topology.physical_cores() == [[0, 1], [2, 3], [4], [6, 7], [8]]
    cores.pin(2, "opencl")
    assert allowed == {0, 2}
    cores.pin(2, "torch")
    assert allowed == {6, 8}
    with pytest.raises(Unsupported, match="needs 6 physical cores, found 5"):
        cores.pin(3, "torch")
