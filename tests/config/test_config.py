import json
from importlib.resources import files

import pytest
from support import small_model

from gpu_receipts.experiments.cli import main
from gpu_receipts.experiments.families import compose, parse_config


def options(group):
    return sorted(path.name.removesuffix(".yaml") for path in (files("gpu_receipts.conf") / group).iterdir())


@pytest.mark.parametrize("choice", [f"{group}={name}" for group in ("model", "protocol") for name in options(group)])
def test_every_group_option_composes_and_its_stored_form_parses(choice):
    config = compose([choice])
    assert parse_config(json.loads(json.dumps(config.stored()))) == config


def test_each_rung_of_the_ladder_adds_one_thing():
    config = compose(["experiment=native-ladder"])
    rungs = [config.arm[name].switches() for name in config.arms if name != "tuned"]
    for name, below, rung in zip(config.arms[1:], rungs, rungs[1:], strict=False):
        changed = {key for key in rung if rung[key] != below.get(key)}
        assert len(changed) == 1 or changed == {"compile", "kernels"}, name


def test_an_arm_inherits_settings_and_not_its_role():
    config = compose(
        ["+arm.mine.extends=eager", "+every_arm.micro_batch=2", "+arm.mine.micro_batch=4", "arms=[eager,mine]"]
    )
    assert [(arm.role, arm.micro_batch) for arm in config.arm.values()] == [("baseline", 2), ("candidate", 4)]


def test_pretrained_weights_get_a_fine_tuning_rate():
    pretrained = ["model.source=a/b", "model.pretrained=true"]
    assert [compose(extra).workload.lr for extra in ([], pretrained, [*pretrained, "workload.lr=0.5"])] == [
        3e-4,
        2e-5,
        0.5,
    ]


def test_the_schedule_warms_up_and_decays():
    workload = compose(["workload.lr=1", "workload.warmup_steps=2", "workload.total_steps=12"]).workload
    assert [workload.lr_at(step) for step in (0, 1, 2, 7, 12, 99)] == pytest.approx([0.5, 1, 1, 0.55, 0.1, 0.1])


def refusal(capsys, *arguments):
    assert main(["run", *map(str, arguments)]) == 2
    message = capsys.readouterr().err
    assert len(message.splitlines()) == 1
    return message


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("workload.batch_sise=4", "batch_sise"),
        ("+workload.batch_sise=4", "workload.batch_sise: there is no such key"),
        ("workload.batch_size=0", "workload.batch_size"),
        ("workload.seq_len=long", "'long'"),
        ("protocol.warmup_steps=1000000000", "10000"),
        ("workload.lr=nan", "workload.lr"),
        ("model=tinny", "smollm2-135m"),
        ("experiment=nativ", "native"),
        ("arms=[eager,tunned]", "Did you mean tuned?"),
        ("arms=eager", "arms=[a,b]"),
        ("arms=[]", "arms"),
        ("arms=[eager,eager]", "twice"),
        ("arms=[eager", "arms=[eager"),
        ("+arm.tuned.role=baseline", "one baseline"),
        ("+arm.eager.extends=tf32", "extends itself"),
        ("+arm.eager.kernels=[norm]", "model=compact"),
        ("+arm.eager.micro_batch=99", "over workload.batch_size"),
        ("+arm.eager.micro_batch=half", "arm.eager.micro_batch"),
        ("+arm.hf-liger.loss=fused", "a peer takes"),
        ("+arm.tuned.kept_layers=1", "kept_layers needs checkpoint"),
        ("model.pretrained=true", "model.source"),
        ("model.shape.num_key_value_heads=3", "multiple of num_key_value_heads"),
        ("model.source=./nowhere", "./nowhere"),
        ("data.path=nowhere.txt", "no such file"),
        ("device=cpu memory_limit_gib=6", "caps GPU memory"),
        ("out=/dev/null/x", "cannot write"),
    ],
)
def test_bad_usage_is_one_line_with_status_2(overrides, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal(capsys, *overrides.split())
    assert not list(tmp_path.iterdir())


def test_a_model_with_remote_code_is_refused_and_not_run(capsys, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "remote code" in refusal(capsys, f"model.source={tmp_path}")
    assert not (tmp_path / "ran").exists()


def test_a_model_must_have_enough_positions_and_a_tokenizer(capsys, tmp_path):
    small_model("gpt2", n_positions=16).config.save_pretrained(tmp_path)
    assert "only 16 positions" in refusal(capsys, f"model.source={tmp_path}")
    assert "data.tokenizer" in refusal(
        capsys, f"model.source={tmp_path}", "workload.seq_len=16", f"data.path={__file__}", "data.format=text"
    )


def test_hydras_own_flags_work(capsys, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\ndefaults: [native, _self_]\narms: [my-arm]")
    assert main(["run", "--config-dir", str(tmp_path), "experiment=mine", "--cfg", "job"]) == 0
    assert "- my-arm" in capsys.readouterr().out
