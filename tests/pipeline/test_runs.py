"""Whole experiments on real ranks: the receipt, ranks that go wrong, a sweep, and torchrun."""

import contextlib
import json
import socket
import statistics
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import forking
import psutil
import pytest
from support import only_receipt, user_environment
from tracking.test_trackers import records

from gpu_receipts.experiments.cli import main
from gpu_receipts.experiments.families import compose
from gpu_receipts.experiments.harness import processes
from gpu_receipts.experiments.machine.cores import cores
from gpu_receipts.experiments.pipeline import runner
from gpu_receipts.experiments.pipeline.bench import PipelineBench
from gpu_receipts.experiments.pipeline.placement import SEAT_VARIABLE, Seat
from gpu_receipts.experiments.worker.initial import write_weights
from gpu_receipts.experiments.worker.job import Job
from gpu_receipts.optim.native import tuner
from gpu_receipts.optim.pipeline.planning.tune import winner
from gpu_receipts.receipts.families.pipeline_details import PipelineDetails
from gpu_receipts.receipts.schema import Arm
from gpu_receipts.receipts.verify import load

pytestmark = pytest.mark.skipif(len(cores()) < 2, reason="two ranks need a core each")

SMALL = (
    *(
        "experiment=pipeline",
        "device=cpu",
        "protocol=quick",
        "protocol.min_pass_s=0",
        "protocol.budget_s=0",
        "data.max_tokens=20000",
    ),
    *("model.shape.hidden_size=32", "model.shape.intermediate_size=48", "model.shape.num_hidden_layers=4"),
    *("workload.batch_size=8", "workload.seq_len=16", "pipeline.micro_batches=4", "pipeline.cores_per_rank=1"),
)
SHALLOW = "model.shape.num_hidden_layers=2"  # most of a small run's time goes to one collective for each tensor
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "model_type": "gemma3",
    "mm_tokens_per_image": 4,
    "text_config": TOWER | {"vocab_size": 300, "num_key_value_heads": 2, "head_dim": 16},
    "vision_config": TOWER | {"image_size": 16, "patch_size": 4, "vision_use_head": False},
}
FAULTS = {
    "raises": ["rank 1: ZeroDivisionError"],
    "exits": ["rank 1 exited with status 7"],
    "stalls": ["rank 1 stalled in pipeline.faults._sleep", "rank 0 waited"],
    "freezes": ["rank 1 stopped responding", "rank 0 waited"],
    "share_exits": ["rank 1 exited with status 7"],
    "share_stalls": ["rank 1 stalled in pipeline.faults._sleep", "rank 0 waited"],
    "replica_stalls": ["rank 1 stalled in pipeline.faults._sleep", "rank 0 waited"],
    "no_transfer": ["first transfer did not finish", "NCCL_P2P_DISABLE=1"],
}


def factories(*names):
    return [f"+arm.{name}.factory=pipeline.faults:{name}" for name in names]


def arms_of(folder):
    receipt = load(only_receipt(folder)[1])
    return receipt, {arm.name: arm for arm in receipt.arms}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """`gpu-receipts run` in a new folder, where no other experiment's claim is in sight. Gives status and folder."""

    def run(*overrides):
        folder = tmp_path_factory.mktemp("run")
        with pytest.MonkeyPatch.context() as patch, contextlib.chdir(folder):
            patch.setattr(processes, "subprocess", forking.from_a_server())
            for name in ("WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
                patch.setenv(name, str(folder / name))
            patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("scratch")))
            return main(["run", *SMALL, *overrides]), folder

    return run


@pytest.fixture(scope="module")
def ablation(run):
    arms = "arms=[sequential,gpipe,1f1b,kernels,tuned,single,ddp,one_second_steps]"
    sizes = "++arm.single.micro_batch=8", "++arm.ddp.micro_batch=2", "+arm.one_second_steps.role=peer"
    status, folder = run(arms, *sizes, *factories("one_second_steps"), "pipeline.memory_sweep=[1,2,8]")
    receipt, arms = arms_of(folder / "runs")
    assert {name: (arm.status, arm.reason) for name, arm in arms.items()} == dict.fromkeys(arms, ("ok", None))
    assert status == 0
    return receipt, arms, folder / "runs"


def test_four_micro_batches_of_2_by_16_in_a_second_are_128_tokens_a_second(ablation):
    arms = ablation[1]
    assert (arms["one_second_steps"].tokens_per_s, arms["one_second_steps"].details["micro_batches"]) == (128, 4)
    assert {sample.tokens for arm in arms.values() for sample in arm.samples} == {128}
    assert all(arm.parity.passed and arm.parity.precision == "fp32" for arm in arms.values())


def test_gains_are_given_over_both_baselines_and_split_by_cause(ablation):
    arms = ablation[1]
    gains = {
        (g["factor"], g["arm"], g["over"]): g["ratio"] for n in ("1f1b", "tuned") for g in arms[n].details["gains"]
    }
    assert gains["schedule", "1f1b", "sequential"] == arms["1f1b"].speedup
    split = ("kernels", "kernels", "sequential"), ("schedule", "tuned", "kernels"), ("total", "tuned", "sequential")
    for factor, ours, over in [*split, ("schedule", "1f1b", "gpipe")]:
        turns = zip(arms[ours].samples, arms[over].samples, strict=True)
        assert gains[factor, ours, over] == pytest.approx(statistics.median(a.rate / b.rate for a, b in turns))
    assert all(PipelineDetails.of(arm).model_fields_set == arm.details.keys() for arm in arms.values())


def test_tuned_runs_the_plan_that_won_its_search(ablation):
    facts = ablation[1]["tuned"].details
    won = facts["search"][winner([trial["step_seconds"] for trial in facts["search"]])]
    assert (facts["schedule"], facts["partition"]) == (won["schedule"], won["partition"])
    assert facts["search"] in ablation[1]["tuned"].choices.values()
    assert "cpu_ops=true" in ablation[1]["tuned"].features


def test_each_staged_arm_has_a_timeline_a_trace_and_a_bubble(ablation):
    receipt, arms, folder = ablation
    assert (folder / f"{receipt.id}-timeline.png").read_bytes().startswith(b"\x89PNG")
    for name, ideal in (("sequential", 1 / 2), ("gpipe", 1 / 5), ("1f1b", 1 / 5)):
        facts, events = arms[name].details, json.loads((folder / f"{receipt.id}-{name}.trace").read_text())
        assert facts["bubble"]["ideal"] == ideal and 0 < facts["bubble"]["measured"] < 1
        for stage in facts["stages"]:
            mine = [e for e in events["traceEvents"] if e["ph"] == "X" and e["tid"] == stage["rank"] + 1]
            for kind in ("forward", "backward"):
                assert [e["args"]["micro_batch"] for e in mine if e["name"] == kind] == [0, 1, 2, 3]
            busy = sum(event["dur"] for event in mine if event["name"] != "transfer") / 1e6
            assert busy == pytest.approx(stage["busy_seconds"], abs=1e-4)


def test_the_memory_sweep_is_flat_for_1f1b_and_grows_for_gpipe(ablation):
    gpipe, steady = (ablation[1][name].details["memory_sweep"] for name in ("gpipe", "1f1b"))
    assert "needs at least 2 micro-batches" in steady[0]["unsupported"]
    one = gpipe[0]["peak_activation_bytes"][0]
    assert [row["peak_activation_bytes"][0] / one for row in gpipe] == pytest.approx([1, 2, 8], rel=0.02)
    assert [row["peak_activation_bytes"][0] / one for row in steady[1:]] == pytest.approx([2, 2], rel=0.02)


def test_projections_are_marked_and_checked_against_the_arms_that_ran(ablation):
    arms = ablation[1]
    projection = arms["single"].details["projection"]
    assert (projection["evidence"], projection["inputs"]["link"]) == ("projected", "measured")
    assert {row["devices"] for row in projection["rows"] if "partition" in row} == {2, 4}  # 8 stages need 8 layers
    checked = {row["measured_arm"]: row for row in projection["rows"] if "error" in row}
    assert checked.keys() == {"sequential", "gpipe", "1f1b", "ddp"}
    for name, row in checked.items():
        assert row["error"] == pytest.approx(128 / row["step_seconds"] / arms[name].tokens_per_s - 1)


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
def test_in_bf16_zero2_starts_from_the_fp32_weights_and_ddp_sends_bf16(run):
    sizes = "++arm.zero2.micro_batch=4", "++arm.ddp.micro_batch=2"
    status, folder = run("arms=[ddp,zero2]", SHALLOW, "pipeline.precision=bf16", *sizes)
    arms = arms_of(folder / "runs")[1]
    assert (status, [arm.reason for arm in arms.values()]) == (0, [None, None])
    assert "comm_hook=bf16" in arms["ddp"].features and "find_unused_parameters=true" not in arms["ddp"].features


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_every_form_of_data_parallelism_has_parity(run, adapter, tmp_path):
    """The adapter is also on a vision tower, which text never reaches. `ablation` has `ddp` without one."""
    for package in ("deepspeed", "peft"):
        if not find_spec(package):
            pytest.skip(f"needs {package}")
    sizes, model = {"tuned-ddp": 4, "fsdp2": 2, "zero2": 2}, [SHALLOW]
    if adapter == "lora":
        (tmp_path / "config.json").write_text(json.dumps(MULTIMODAL))
        sizes["ddp"], model = 4, [f"model.source={tmp_path}", "model.shape=null", "adapter.targets=[q_proj,up_proj]"]
    stated = f"arms=[{','.join(sizes)}]", *(f"++arm.{name}.micro_batch={size}" for name, size in sizes.items())
    status, folder = run(
        "experiment=data-parallel", f"adapter={adapter}", *model, *stated, "++arm.tuned-ddp.compile=false"
    )
    _, arms = arms_of(folder / "runs")
    assert {name: (arm.status, arm.reason) for name, arm in arms.items()} == dict.fromkeys(sizes, ("ok", None))
    assert status == 0 and ("model=compact" in arms["tuned-ddp"].features) == (adapter == "none")
    assert adapter == "none" or "find_unused_parameters=true" in arms["ddp"].features
    assert {event[1] for event in arms["tuned-ddp"].details["timeline"]["events"]} == {
        "backward",
        "optimizer",
        "transfer",
    }


@pytest.mark.parametrize(
    ("workload", "feature", "projected"),
    [
        ([], "model=compact", True),
        (["adapter=lora"], "model=compact", False),
        (["model.source=.", "model.shape=null"], "loss=chunked", False),
    ],
)
def test_one_tuned_device_takes_any_workload_and_a_whole_batch_in_one_pass(
    workload, feature, projected, tmp_path, monkeypatch
):
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(MULTIMODAL))
    config = compose([*SMALL, "experiment=data-parallel", SHALLOW, *workload, "++arm.single-tuned.micro_batch=8"])
    bench, job = PipelineBench(config), Job(config, "single-tuned", config.arm["single-tuned"], tmp_path)
    bench._require(job.name, None)
    bench.write_inputs(tmp_path)
    write_weights(job)
    seat = Seat(rank=0, ranks=2, machines=1, host="", gpu=None, cores=[], shared=False)
    monkeypatch.setenv(SEAT_VARIABLE, seat.model_dump_json())
    races = []
    monkeypatch.setattr(tuner, "FLOPS_WORTH_COMPILING", 0)
    monkeypatch.setattr(tuner.Tuner, "_raced", lambda self, outline, built: races.append(outline) or built(False))
    subject = runner.build(job)
    assert races  # compiled blocks get their chance, as in the native family
    assert subject.trainer.step(job.batch(0), 1e-3).isfinite() and job.name in config.arms
    assert feature in subject.features and subject.trainer.options.micro_batch is None
    if not projected:
        bench._project(None, row := Arm(name=job.name, role="peer", status="ok"), None)
        assert row.details.keys() == {"no_projection"}


@pytest.fixture(scope="module")
def broken(run):
    kinds = {"share_exits": "tuned-ddp", "share_stalls": "tuned-ddp", "replica_stalls": "ddp"}
    others = (f"+arm.{name}={{extends:{kind},micro_batch:2}}" for name, kind in kinds.items())
    status, folder = run(f"arms=[{','.join(FAULTS)},untied,1f1b]", SHALLOW, *others, *factories(*FAULTS, "untied"))
    return status, *arms_of(folder / "runs"), [int(path.stem) for path in folder.glob("*.pid")]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_rank_that_goes_wrong_is_named(broken, fault):
    arm = broken[2][fault]
    assert arm.status == "failed" and "timed out" not in arm.reason
    assert all(words in arm.reason for words in FAULTS[fault]), arm.reason


def test_embeddings_that_drift_apart_fail_parity(broken):
    arm = broken[2]["untied"]
    assert arm.status == "parity_failed" and "embed_tokens" in " ".join(arm.parity.failures)


def test_failed_ranks_give_status_1_leave_no_process_and_spare_the_next_arm(broken):
    status, receipt, arms, ranks = broken
    assert (status, receipt.complete, arms["1f1b"].status) == (1, True, "ok")
    assert len(ranks) == 2 * (len(FAULTS) + 1) and not any(map(psutil.pid_exists, ranks))
    assert receipt.config["pipeline"]["link_timeout_s"] < 30


def test_ranks_that_share_a_device_pass_parity_and_claim_no_speed(run):
    four = "pipeline.ranks=4", f"pipeline.cores_per_rank={len(cores())}", "pipeline.share_device=true"
    status, folder = run("arms=[1f1b,zero-bubble]", *four)
    receipt, arms = arms_of(folder / "runs")
    shared = arms["1f1b"]
    assert (status, shared.parity.passed, shared.details["partition"]) == (0, True, [1, 1, 1, 1])
    assert (shared.samples, shared.tokens_per_s, shared.speedup) == ([], None, None)
    assert "timeline" not in shared.details and any("nothing about speed" in limit for limit in receipt.limits)
    assert arms["zero-bubble"].status == "unsupported"
    assert arms["zero-bubble"].reason == "zero-bubble on 4 ranks needs at least 8 layers, and the model has 4"


def test_a_sweep_of_three_jobs_leaves_three_receipts_and_three_finished_runs(run):
    tracker = "tracker=wandb", "tracker.mode=offline"
    status, folder = run("-m", "arms=[1f1b]", SHALLOW, "pipeline.micro_batches=2,4,8", *tracker)
    receipts = list(map(load, (folder / "runs").rglob("*.json")))
    assert (status, sorted(made.arms[0].details["micro_batches"] for made in receipts)) == (0, [2, 4, 8])
    logged = map(records, folder.glob("wandb/offline-run-*/*.wandb"))
    finished = sorted((one["run"][0].display_name, [end.exit_code for end in one["exit"]]) for one in logged)
    assert finished == sorted((made.id, [0]) for made in receipts)


def test_two_torchrun_agents_write_one_receipt_and_agree_on_a_failure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    job = [forking.__file__, "run", *SMALL, "arms=[exits,1f1b]", *factories("exits")]
    variables = user_environment(TMPDIR=str(tmp_path))
    with processes.Supervisor() as supervisor, contextlib.ExitStack() as stack:
        agents = []
        for node in range(2):
            argv = [*torchrun, f"--master-port={port}", f"--node-rank={node}", *job, f"out=node-{node}"]
            log = stack.enter_context(Path(f"{node}.log").open("wb"))
            agents.append(stack.enter_context(supervisor.start(argv, variables, log)))
        statuses = [agent.process.wait(300) for agent in agents]
    assert not list(Path("node-1").glob("*.json")), Path("1.log").read_text()
    receipt, arms = arms_of(Path("node-0"))
    assert (statuses, receipt.complete) == ([1, 1], True)
    assert arms["exits"].reason.startswith("rank 1 exited with status 7")
    assert (arms["1f1b"].parity.passed, arms["1f1b"].details["ranks"], len(arms["1f1b"].samples)) == (True, 2, 3)
    assert [stage["layers"] for stage in arms["1f1b"].details["stages"]] == [[[0, 2]], [[2, 4]]]
