"""The config: what is refused, what runs, and what a receipt keeps of it."""

import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_receipts.experiments.command import FAMILY
from gpu_receipts.experiments.command.launch import command_of, described
from gpu_receipts.experiments.command.sharing import differences
from gpu_receipts.experiments.config.composing import plain_values
from gpu_receipts.experiments.config.errors import InputError
from gpu_receipts.experiments.families import compose, parse_config

BARE = plain_values(["experiment=command"])


def configured(top=None, candidate=None, **baseline):
    arms = {"baseline": {"role": "baseline", "argv": ["{python}"]} | baseline}
    return parse_config(BARE | {"arm": arms | {"candidate": {"extends": "baseline"} | (candidate or {})}} | (top or {}))


def test_the_bare_experiment_shows_its_usage():
    with pytest.raises(InputError, match=r"arm.baseline.argv=\[python,train.py\]"):
        compose(["experiment=command"])


def test_arms_from_the_command_line():
    config = compose(["experiment=command", "arm.baseline.argv=[a,8]", "arm.candidate.argv=[a,--bf16,'x y']"])
    assert described(config) == ["baseline: a 8", "candidate: a --bf16 'x y'"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"argv": "python train.py"}, "argv is a list"),
        ({"argv": []}, "at least 1 item"),
        ({"argv": ["python train.py"]}, "each argument is an item of its own"),
        ({"argv": ["no-such-program"]}, "neither a file nor on PATH"),
        ({"argv": [__file__]}, "put its interpreter first"),
        ({"argv": ["{python}", True]}, "argv.1: should be a valid string"),
        ({"argv": ["{python}", "a\0"]}, "NUL"),
        ({"argv": ["{python}", "--in={clpi}"]}, "no placeholder {clpi}"),
        ({"argv": ["{python}", "{clip}"], "top": {"inputs": {"clip": None}}}, "needs inputs.clip=FILE"),
        ({"top": {"inputs": {"clip": "missing.wav"}}}, "inputs.clip: cannot read missing.wav"),
        ({"top": {"inputs": {"clip": "/dev/null"}}}, "neither a file nor a folder"),
        ({"top": {"inputs": {"steps": "."}}}, "built in"),
        ({"top": {"device": "cpu"}}, "device means nothing to an outside program"),
        ({"top": {"parity": {"loss_tolerance": 0.1, "max_wer": 5}}}, "parity.max_wer"),
        ({"env": {"A=B": "c"}}, "env"),
        ({"pattern": "("}, "not a regular expression"),
        ({"pattern": "(?P<token>1)"}, "no group named token"),
        ({"pattern": "(?P<loss>1)"}, "found neither"),
        ({"pattern": "(?P<tokens>1)", "work": 5}, "found both"),
        ({"pattern": "(?P<step>1) (?P<tokens>1)"}, "needs work=N"),
        ({"work": 7.5}, "unit=audio_seconds"),
    ],
)
def test_bad_settings_are_refused_before_anything_runs(settings, cause):
    with pytest.raises(InputError, match=cause):
        FAMILY.bench(configured(**settings))


def test_placeholders_options_and_inheritance():
    config = configured(
        {"inputs": {"data": "my {steps}.txt", "clip": None}, "steps_per_pass": 2},
        {"options": {"fast": True, "lr": None}, "env": {"B": None}},
        argv=["{python}", "{data}", "{{data}}", '{"a": {b}}', "--out={scratch}/x"],
        options={"-n": "{steps}", "clip": "{clip}", "fast": False, "lr": 0.5},
        env={"A": False, "B": 1},
    )
    start = [sys.executable, "my {steps}.txt", "{data}", '{"a": {b}}', "--out=S/x", "-n", "17"]
    baseline, candidate = (command_of(config, name, "S") for name in config.arms)
    assert (baseline.argv, baseline.env) == ([*start, "--lr", "0.5"], {"A": "false", "B": "1"})
    assert (candidate.argv, candidate.env) == ([*start, "--fast"], {"A": "false"})
    assert differences(*map(config.stored()["arm"].get, ["candidate", "baseline"])) == ["fast", "no lr", "no B"]


@pytest.mark.parametrize(
    ("words", "stored"),
    [
        (["/home/ada/my work/train.py", "/home/ada", "~/x"], ["<path>/train.py", "<path>", "<path>"]),
        (["--out=/home/ada/run", "a.b=c=/home/ada"], ["--out=<path>", "a.b=c=<path>"]),
        (["--api-key", "hunter2", "--hf_token=abc"], ["--api-key", "<secret>", "--hf_token=<secret>"]),
        (["https://ada:pw@example.org/m", "10.1.2.3:80"], ["<url>", "<address>"]),
        (["-c", "open('/home/ada/x')"], ["-c", "open('<path>')"]),
        (["{scratch}/a/b.wav", "./a/b.py", "--c=a/b.yaml"], None),
        ([sys.executable], ["{python}"]),
        (["./train.py", "data/a.txt", "{scratch}/o.wav", "org/model", "--max-tokens", "8", "--tokenizer", "t"], None),
    ],
)
def test_what_a_receipt_keeps_of_a_command(words, stored):
    assert configured(argv=["run", *words]).stored()["arm"]["baseline"]["argv"][1:] == (stored or words)


def test_a_count_or_a_rate_in_a_pattern_is_no_path():
    pattern = r"step \d+/500 \S+/s (?P<loss>\S+) .*/500/ada"
    stored = configured(pattern=pattern, work=1).stored()["arm"]["baseline"]["pattern"]
    assert stored == pattern.replace("/500/ada", "<path>")


def test_every_setting_is_kept_private():
    private = "/home/ada/x"
    settings = {"options": {"password": 1234, "o": private}, "env": {"HF_TOKEN": "ada", "P": f"lib:{private}"}}
    config = configured({"inputs": {"a": "ada.txt"}}, output_files=[private], pattern=private, work=1, **settings)
    assert not any(word in json.dumps(config.stored()) for word in ("ada", "1234"))


@given(st.lists(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])), min_size=1, max_size=5))
def test_any_stored_command_is_a_valid_config_again(argv):
    stored = json.loads(json.dumps(configured(argv=argv).stored()))
    assert len(parse_config(stored).arm["candidate"].argv) == len(argv)
