import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pynvml
import pytest
from simulation import SMALL, receipts

from gpu_receipts.experiments.machine import conditions, nvidia
from gpu_receipts.experiments.machine.claims import Claim
from gpu_receipts.experiments.machine.conditions import Watch

pytestmark = pytest.mark.usefixtures("alone")

RUN = ("run", *SMALL, "arms=[eager,bf16]")


@pytest.fixture
def driver(monkeypatch):
    """NVML with two GPUs, each with the processes and the throttle bits that a test gives it."""
    gpus = [SimpleNamespace(name=f"Card {at}", uuid=f"GPU-{at}{at}", pids=[], bits=0) for at in range(2)]
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": gpus.__getitem__,
        "nvmlDeviceGetUUID": lambda gpu: gpu.uuid,
        "nvmlDeviceGetName": lambda gpu: gpu.name,
        "nvmlDeviceGetComputeRunningProcesses": lambda gpu: [SimpleNamespace(pid=pid) for pid in gpu.pids],
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda gpu: gpu.bits,
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(conditions, "LINGER_SECONDS", 0)
    return gpus


@pytest.mark.usefixtures("workers")
def test_a_receipt_records_what_spoiled_it_on_its_own_gpu_only(call, driver, monkeypatch):
    monkeypatch.setattr(psutil, "sensors_battery", lambda: SimpleNamespace(power_plugged=False))
    driver[0].pids, driver[0].bits = [1], 0x80
    driver[1].pids, driver[1].bits = [1], 0x40 | 0x04  # heat, and the power limit, which is normal
    done = call(*RUN, "device=cuda:1")
    causes = ["Card 1 was throttled by heat", "Other processes held Card 1", "The machine ran on battery power"]
    assert receipts()[0].warnings == [f"{cause} (during eager, bf16)." for cause in causes]
    assert all(cause in done.out for cause in causes)


@pytest.mark.usefixtures("workers")
@pytest.mark.parametrize("sensor", [lambda: None, Path("no/power_supply").read_text], ids=["no battery", "no sensor"])
def test_a_quiet_windows_desktop_gives_no_warning(call, driver, monkeypatch, sensor):
    monkeypatch.setattr(psutil, "sensors_battery", sensor)
    monkeypatch.setattr(nvidia, "spills", lambda: True)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetGraphicsRunningProcesses", lambda gpu: [SimpleNamespace(pid=1)])
    driver[0].pids = [1]  # a window
    call(*RUN, "device=cuda")
    assert receipts()[0].warnings == []


def test_a_cpu_that_overheats_is_blamed_on_the_arms_that_ran(call, workers, monkeypatch, tmp_path):
    (counter := tmp_path / "cpu0/thermal_throttle/core_throttle_count").parent.mkdir(parents=True)
    counter.write_text("3\n")
    monkeypatch.setattr(conditions, "CPUS", tmp_path)
    workers.rates["bf16"] = lambda config: counter.write_text("4\n") and 1000.0
    call(*RUN)
    assert "The CPU was throttled by heat (during eager, bf16)." in receipts()[0].warnings


@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize(("listed", "names"), [("1,0", [1, 0]), ("GPU-1", [1]), ("", []), ("-1", [])])
def test_only_visible_gpus_are_watched(monkeypatch, listed, names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert [gpu.name for gpu in nvidia.visible()] == [f"Card {at}" for at in names]


def test_other_processes_count_with_their_ended_children_and_only_since_the_start(monkeypatch):
    def usage(*rows):
        return {type("Process", (), {"pid": pid})(): (seconds, parent) for pid, seconds, parent in rows}

    monkeypatch.setattr(conditions, "cores", lambda pid=0: [9] if pid == 50 else [0, 1])
    # 20 is a build. Its child 21 had used 100 s before, and has since ended with 3 more. 50 is on another core.
    before = usage((20, 1.0, 1), (21, 100.0, 20), (30, 500.0, 1), (50, 0.0, 1))
    monkeypatch.setattr(conditions, "_cpu_seconds", lambda: usage((20, 104.0, 1), (40, 2.0, 1), (50, 60.0, 1)))
    assert conditions._used_by_others(before) == 5.0


def test_a_run_that_outlives_its_shell_takes_no_past_work_of_the_terminal_for_new(monkeypatch):
    terminal = psutil.Process().parent()
    times = SimpleNamespace(user=1.0, system=0.0, children_user=900.0, children_system=0.0)
    monkeypatch.setattr(psutil, "process_iter", lambda: [terminal])
    monkeypatch.setattr(terminal, "cpu_times", lambda: times)
    before = conditions._cpu_seconds()
    monkeypatch.setattr(psutil.Process, "parents", lambda process: [])
    times.user += 2
    assert conditions._used_by_others(before) == 2


@pytest.mark.usefixtures("workers")
def test_a_single_run_starts_at_once_and_records_that_it_shared_the_device(call):
    with Watch("cpu").claim as other:
        other.start()
        call(*RUN)
    assert "Another gpu-receipts experiment ran on the same device (during eager, bf16)." in receipts()[0].warnings


def test_a_sweeps_job_waits_for_the_device(call, workers, monkeypatch):
    waiting, launched_meanwhile, wait = threading.Event(), [], Claim.wait
    monkeypatch.setattr(Claim, "wait", lambda claim, tick: wait(claim, waiting.set))
    other = Watch("cpu").claim.__enter__()
    other.start()

    def leave():
        waiting.wait(300)
        launched_meanwhile.extend(workers.launched)
        other.__exit__()

    threading.Thread(target=leave, daemon=True).start()
    assert call("run", "-m", *RUN[1:]).status == 0
    assert (waiting.is_set(), launched_meanwhile) == (True, [])
    assert not any("same device" in warning for warning in receipts()[0].warnings)


@pytest.mark.usefixtures("driver")
def test_claims_queue_in_order_and_only_for_a_device_that_they_share():
    with Watch("cuda:0").claim as first, Watch("cuda:0").claim as second, Watch("cuda:1").claim as apart:
        assert (first.queued(), second.queued(), apart.queued()) == (False, True, False)
        first.start()
        assert (first.contested(), second.contested(), apart.contested()) == (False, True, False)


def test_a_killed_experiments_claim_lapses():
    code = (
        "from gpu_receipts.experiments.machine.claims import Claim; Claim({'a'}).__enter__().start(); print(); input()"
    )
    with subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with Claim({"a"}) as mine:
            assert mine.queued()
            holder.kill()
            holder.wait()
            assert not mine.queued()


@pytest.mark.parametrize(("rounds", "warned"), [(1, True), (3, False)])
def test_too_few_passes_to_show_noise_are_a_warning(call, workers, rounds, warned):
    call(*RUN, "protocol.passes=1", "protocol.budget_s=0", f"protocol.rounds={rounds}")
    assert any("Under 3 passes" in warning for warning in receipts()[0].warnings) == warned
