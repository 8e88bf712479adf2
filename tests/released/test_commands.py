"""The commands, flags and configs of the first release."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from gpu_receipts.experiments.cli import main
from gpu_receipts.experiments.run import compose, measure, run
from gpu_receipts.receipts.verify import load

HERE = Path(__file__).parent
EXPERIMENTS = yaml.safe_load((HERE / "fixtures/experiments.yaml").read_text())
CLAIMS = ["amd-opencl-hybrid", "omni-native-training", "pipeline-1f1b"]
PROGRAM = f'["{{python}}","{HERE / "program.py"}",training,"{{steps}}",0]'
COMMANDS = ["experiment=command", "protocol=quick", f"arm.baseline.argv={PROGRAM}", f"arm.candidate.argv={PROGRAM}"]
# The overrides that the docs show, with every value that they list.
OVERRIDES = [
    "model.source=HuggingFaceTB/SmolLM2-135M model.pretrained=true data.path=book.txt data.tokenizer=bytes",
    "data=builtin data.path=a.bin data.format=bin data.dtype=uint16 data.end_id=2 data.max_tokens=4096",
    "data.path=a data.format=jsonl data.text_field=body workload.documents=isolated workload.schedule=constant",
    "workload.lr=0.001 workload.betas=[0.8,0.9] workload.max_grad_norm=2.0 workload.seed=1 token_budget=28e6",
    "protocol=default protocol.rounds=3 protocol.passes=3 protocol.parity_steps=300 device=cuda:1 memory_limit_gib=6",
    "tracker=wandb tracker.project=p tracker.entity=e tracker.mode=offline tracker.dir=d tracker.timeout_s=5",
    "tracker=tensorboard tracker.dir=d tracker.timeout_s=5 out=now",
    "+arm.mine.extends=compact +arm.mine.checkpoint=true +arm.mine.role=peer ++arm.tuned.micro_batch=4 "
    "+arm.own.factory=my_arm:build arms=[eager,tuned,mine,own]",
    "experiment=hybrid opencl.device=gpu opencl.tiles=gfx1036 opencl.tune_seconds=60 opencl.limits=radeon-610m "
    "opencl.cores_each=1 ++arm.hybrid.share=[0.5,0.25] ++arm.opencl.micro_batch=2",
    "experiment=pipeline pipeline.ranks=4 pipeline.micro_batches=10 pipeline.precision=bf16 pipeline.cores_per_rank=1 "
    "pipeline.memory_sweep=[4,8] pipeline.projection.devices=[] ++arm.tuned.graph=false ++arm.tuned.checkpoint=true",
    "experiment=example-speech inputs.clip=a.wav arm.fp32.options.language=de steps_per_pass=5 parity.max_wer=0.1",
    "experiment=example-training every_arm.relaunch=true every_arm.clock=harness +arm.plain.env.A=b",
]


def value_at(node, key):
    for part in key.split("."):
        node = node[part] if isinstance(node, dict) else getattr(node, part)
    return node


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_keeps_its_keys_and_arms(name, capsys):
    keys, overrides = EXPERIMENTS[name], COMMANDS if name == "command" else [f"experiment={name}"]
    arms = list(dict.fromkeys(key.split(".")[1] for key in keys if key.startswith("arm.")))
    config = compose([*overrides, *([f"arms=[{','.join(arms)}]"] if arms else [])])
    assert config.family in name.replace("example", "command") and {*config.arm} >= {*config.arms} >= {*arms}
    if name in ("hybrid", "pipeline"):
        keys = keys + [key for key in EXPERIMENTS["native"] if not key.startswith("arm.")]
    if keys:
        assert main(["run", *overrides, "--cfg", "job"]) == 0
        printed = yaml.safe_load(capsys.readouterr().out)
        for key in keys:
            value_at(printed, key)  # raises KeyError for one that is gone


@pytest.mark.parametrize(
    ("name", "hidden", "layers", "vocabulary"),
    [
        ("tiny", 128, 2, 1024),
        ("tiny-deep", 256, 8, 1024),
        ("canary", 128, 2, 32_000),
        ("smollm2-135m", 576, 30, 49_152),
        ("llama-1b", 2048, 16, 128_256),
    ],
)
def test_a_preset_keeps_its_shape(name, hidden, layers, vocabulary):
    shape = compose([f"model={name}"]).model.shape
    assert (shape.hidden_size, shape.num_hidden_layers, shape.vocab_size) == (hidden, layers, vocabulary)


@pytest.mark.parametrize("line", OVERRIDES, ids=lambda line: line[:30])
def test_a_documented_override_reaches_the_config(line):
    config = compose(line.split())
    for key, text in (word.lstrip("+").split("=") for word in line.split()):
        if key in ("experiment", "data", "protocol", "tracker") or key.endswith(".extends"):
            continue
        expected = float(text) if key == "token_budget" else yaml.safe_load(text)
        assert value_at(config, key.replace("every_arm", "arm.plain")) == expected


def test_arm_settings_may_be_given_to_all_or_as_a_mapping():
    config = compose(["experiment=pipeline", "++arm={1f1b:{partition:[5,3]}}", "+every_arm.micro_batch=search"])
    assert (config.arm["1f1b"].partition, config.arm["gpipe"].micro_batch) == ([5, 3], "search")


def test_measure_returns_the_receipt_that_it_wrote(tmp_path):
    receipt = measure(compose([*COMMANDS, f"out={tmp_path}"]))
    (written,) = map(load, tmp_path.glob("*.json"))
    assert (written.id, written.digest) == (receipt.id, receipt.digest)
    assert [(arm.name, arm.status) for arm in receipt.arms] == [("baseline", "ok"), ("candidate", "ok")]


def test_a_sweep_checks_runs_resumes_and_starts_afresh(tmp_path, tmp_path_factory, monkeypatch):
    # A sweep waits for every experiment that shares its temporary folder.
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("claims")))
    monkeypatch.setattr(tempfile, "tempdir", None)
    sweep = ["-m", *COMMANDS, "arms=[baseline]", "parity.max_wer=0.1,0.2", f"out={tmp_path}"]
    for flags, receipts in (["--dry-run"], 0), ([], 2), ([], 2), (["--fresh"], 4):
        assert run([*sweep, *flags]) == 0
        assert len(list(tmp_path.glob("*.json"))) == receipts
    jobs = [load(file).sweep for file in tmp_path.glob("*.json")]
    assert {(job.job, job.values["parity.max_wer"]) for job in jobs} == {(0, "0.1"), (1, "0.2")}


def test_a_users_config_extends_ours(tmp_path, capsys):
    (tmp_path / "experiment").mkdir()
    mine = "arms: [eager, compact, mine]\narm:\n  mine: {extends: compact, checkpoint: true}\n"
    (tmp_path / "experiment/mine.yaml").write_text(f"# @package _global_\ndefaults: [native, _self_]\n{mine}")
    assert run(["--config-dir", str(tmp_path), "experiment=mine", "--dry-run"]) == 0
    assert "eager, compact, mine" in capsys.readouterr().out


def test_list_names_the_experiments_and_claims_and_these_verify(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    assert main(["list"]) == 0
    assert {*EXPERIMENTS, *CLAIMS} <= {*re.findall(r"[\w-]+", capsys.readouterr().out)}
    assert main(["verify", *CLAIMS]) == 0
    assert [load(claim).evidence for claim in CLAIMS] == ["reported"] * 3


def test_the_module_runs_as_the_command():
    def command(*words):
        return subprocess.run([sys.executable, "-m", "gpu_receipts.experiments", *words], capture_output=True)

    assert command("--version").stdout.startswith(b"gpu-receipts ")
    assert command("doctor", "--help").stdout.startswith(b"usage: gpu-receipts doctor")
    refused = command("verify", "absent.json")
    assert refused.returncode == 2 and b"absent.json" in refused.stderr and b"Traceback" not in refused.stderr
