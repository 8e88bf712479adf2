"""Real programs through the command line, from `run` to `reproduce`."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support import command, only_receipt

from gpu_receipts.experiments.cli import main
from gpu_receipts.experiments.command import bench, memory
from gpu_receipts.experiments.command.program import Reading
from gpu_receipts.receipts import store
from gpu_receipts.receipts.verify import verify

PRELUDE = "import json, os, sys, time\ndef say(**line): print(json.dumps(line))\n"


@pytest.fixture(autouse=True)
def folder(alone, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def python(code, *arguments, **settings):
    """An arm whose script is in the current folder."""
    script = Path(f"program{len(list(Path().glob('*.py')))}.py")
    script.write_text(PRELUDE + code)
    return {"argv": ["{python}", "-IS", str(script), *arguments], **settings}


def steps(seconds=0.002, more="", before=""):
    """Reports its own seconds, so its figures are exact."""
    return python(f"{before}\nfor n in range(10): say(tokens=100, seconds={seconds}, {more})")


def experiment(arms, **top):
    """The first arm is the baseline. JSON is YAML."""
    first = next(iter(arms))
    values = {
        "defaults": ["command", "_self_"],
        "arms": list(arms),
        "protocol": {"min_pass_s": 0, "budget_s": 0},
        **top,
    }
    values["arm"] = arms | {first: arms[first] | {"role": "baseline"}}
    Path("experiment").mkdir(exist_ok=True)
    Path("experiment/mine.yaml").write_text("# @package _global_\n" + json.dumps(values))
    return ["run", "--config-dir", ".", "experiment=mine"]


def run(arms, *overrides, status=0, **top):
    assert main([*experiment(arms, **top), *overrides]) == status
    receipt, path = only_receipt("runs")
    assert verify(store.read_document(path)) == []
    return {arm.name: arm for arm in receipt.arms}, receipt, path


def gone(pid):
    for _ in range(400):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_losses_logged_at_other_steps_are_not_compared():
    def logging(every):
        code = f"for n in range(1, 11): print(n * {every}, 2.5 / n, n / 1024)"
        return python(code, pattern=r"(?P<step>\d+) (?P<loss>\S+) (?P<total_seconds>\S+)", work=8)

    arms, _, _ = run({"plain": logging(2), "same": logging(2), "other": logging(3)}, status=1)
    assert [(arm.status, arm.tokens_per_s) for arm in arms.values()] == [("ok", 16_384)] * 2 + [("failed", None)]
    assert "at other steps" in arms["other"].reason


def test_a_loss_that_never_changes_is_no_evidence():
    arms, receipt, _ = run({"a": steps(more="loss=-1"), "b": steps(more="loss=-1")})
    assert [(arm.unchecked, arm.parity.passed) for arm in arms.values()] == [(True, None)] * 2
    assert "loss is always -1" in receipt.warnings[0]


def test_peak_memory_covers_the_programs_workers_unless_it_states_its_own():
    holds = "if not os.fork(): held = b'x' * 2**27; time.sleep(0.8); os._exit(0)\nos.wait()"
    arms, *_ = run({"stated": steps(more="peak_memory_bytes=1000 - n"), "large": steps(before=holds)})
    assert arms["stated"].peak_memory_bytes == 1000
    assert 2**27 < arms["large"].peak_memory_bytes == arms["large"].details["host_memory_bytes"] < 2**28


@pytest.mark.parametrize(
    ("users", "peak"),
    [({os.getpid(): 300, os.getppid(): 9000}, 300), ({os.getpid(): None}, 500), ({2**30: 300}, 500), ({}, 500)],
)
def test_gpu_memory_is_the_programs_own_where_the_driver_can_tell(monkeypatch, users, peak):
    used = iter([1000, 1500])
    listed = [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in users.items()]
    monkeypatch.setattr(memory.nvidia, "visible", lambda: [SimpleNamespace(handle=0)])
    monkeypatch.setattr(memory.pynvml, "nvmlDeviceGetMemoryInfo", lambda handle: SimpleNamespace(used=next(used)))
    monkeypatch.setattr(memory.pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda handle: listed)
    (peaks := memory.Peaks()).launching()
    peaks.look(os.getpid())
    assert peaks.gpu == peak


def test_speed_ups_parity_and_unchecked_arms(capsys):
    arms, receipt, path = run(
        {
            "plain": steps(0.004, "loss=5 - n / 10"),
            "fast": steps(0.002, "loss=5.01 - n / 10"),
            "wrong": steps(0.001, "loss=5"),
            "nan": steps(0.001, "loss=float('nan')"),
            "silent": steps(0.001),
        },
        status=1,
    )
    assert [(arm.status, arm.speedup, arm.parity.passed, arm.unchecked) for arm in arms.values()] == [
        ("ok", 1, True, False),
        ("ok", 2, True, False),
        ("parity_failed", None, False, False),
        ("parity_failed", None, False, False),
        ("ok", 4, None, True),
    ]
    assert (arms["fast"].tokens_per_s, arms["fast"].verdict, arms["fast"].clock) == (50_000, "faster", "program")
    assert (len(arms["plain"].samples), len(arms["plain"].closing_samples), receipt.drift) == (7, 7, 0)
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("unchecked", "Timed by the program itself", "wrong: loss 10 is off by 0.22"))

    assert main(["report", str(path), "--out", "report.md"]) == 0
    assert "unchecked" in Path("report.md").read_text()
    for edit in ('"passed": null', '"passed": true'), ('"loss_tolerance": 0.015', '"loss_tolerance": 0.5'):
        document = json.loads(path.read_text().replace(*edit))
        assert verify(document | {"digest": store.digest(document)})


def test_transcripts_and_streams_leave_no_text_in_the_receipt(capsys):
    def engine(text, seconds):
        stream = "say(packet=True); say(start=True); say(packet=True); say(packet=True)"
        return python(f"for n in range(10): {stream}; say(audio_seconds=2, seconds={seconds}, text={text!r})")

    said = "pelican " * 19
    engines = {"a": engine(said + "end", 0.004), "b": engine(said.upper() + "ends.", 0.002), "c": engine("no", 0.002)}
    arms, _, path = run(engines, unit="audio_seconds", status=1)
    assert [(arm.rtfx, arm.parity.errors["wer"], arm.speedup) for arm in arms.values()] == [
        (500, 0, 1),
        (1000, 0.05, 2),
        (1000, 1, None),
    ]
    assert (arms["b"].stream.packets, arms["b"].stream.real_time_factor) == (14, 0.001)
    assert "pelican" not in path.read_text().lower()
    assert "first packet after" in capsys.readouterr().out


def test_a_pattern_reads_an_endless_script_that_never_flushes(monkeypatch):
    """The script goes on only once its line has been heard, so a line that a buffer held back would stop it."""
    read = Reading.read
    monkeypatch.setattr(Reading, "read", lambda self, line: Path(line.text.split()[0]).touch() or read(self, line))
    code = """for n in range(10**9):
    time.sleep(0.005)
    print(heard := f'{os.getpid()}-{n}', f'loss={3 - n / 10}', file=sys.%s)
    while not os.path.exists(heard): time.sleep(0.005)"""
    settings = {"pattern": r"loss=(?P<loss>\S+)", "work": 64}
    both = {"out": python(code % "stdout", **settings), "err": python(code % "stderr", **settings)}
    arms, *_ = run(both, "protocol.passes=2", "protocol.warmup_steps=1", "protocol.timeout_s=60", steps_per_pass=1)
    for arm in arms.values():
        assert (arm.clock, arm.parity.losses, arm.parity.passed) == ("harness", [3, 2.9, 2.8], True)
        assert [sample.tokens for sample in arm.samples] == [64, 64]


def test_a_program_launched_for_each_step_and_judged_by_its_files():
    def writes(content):
        code = f"open('launches', 'a').write('.'); open(sys.argv[1], 'wb').write({content!r})"
        return python(code, "out.bin", output_files=["out.bin"])

    programs = {"a": writes(b"\0\r\n"), "same": writes(b"\0\r\n"), "other": writes(b"\0\n")}
    programs["lazy"] = python("", output_files=["out.bin"])
    programs["fresh"] = python(
        "open(sys.argv[1], 'xb').write(b'\\0\\r\\n')", "{scratch}/o", output_files=["{scratch}/o"]
    )
    overrides = "every_arm.relaunch=true", "every_arm.work=5", "protocol.passes=2", "protocol.warmup_steps=1"
    arms, *_ = run(programs, *overrides, status=1)
    assert [arm.status for arm in arms.values()] == ["ok", "ok", "parity_failed", "failed", "ok"]
    assert "an older file is there" in arms["lazy"].reason
    assert (len(Path("launches").read_text()), len(arms["same"].samples), arms["same"].clock) == (12, 2, "harness")


def test_there_is_no_shell_and_the_environment_is_the_users(monkeypatch):
    monkeypatch.setenv("THEIRS", "kept")
    words = ["$(touch x); `touch x` > x", "*", "a b", "", "é"]
    arm = steps(before="json.dump([sys.argv[1:], os.environ['THEIRS'], os.environ['OWN']], open('seen', 'w'))")
    run({"a": {"argv": arm["argv"] + words, "env": {"OWN": 3}}})
    assert json.loads(Path("seen").read_text()) == [words, "kept", "3"]
    assert not Path("x").exists()


def test_only_harmless_variables_are_stored_and_no_launch_joins_the_users_wandb_run(monkeypatch):
    for name, value in {"WANDB_RUN_ID": "theirs", "NCCL_CLUSTER": "made-up", "NCCL_ALGO": "Ring"}.items():
        monkeypatch.setenv(name, value)
    arm = steps(before="print(os.environ['WANDB_RUN_ID'], file=open('ids', 'a'))")
    first = {"env": {"GITHUB_PAT": "made-up", "OMP_NUM_THREADS": 2}, "argv": ["env", "B=made-up", *arm["argv"]]}
    arms, receipt, path = run({"a": first, "b": {"extends": "a", "env": {"GITHUB_PAT": "made-up too"}}})
    assert receipt.config["arm"]["a"]["env"] == {"GITHUB_PAT": "<secret>", "OMP_NUM_THREADS": "2"}
    assert receipt.environment.variables.items() >= {("NCCL_CLUSTER", "<secret>"), ("NCCL_ALGO", "Ring")}
    assert ("made-up" in path.read_text(), arms["b"].features) == (False, ["another GITHUB_PAT"])
    assert len({*Path("ids").read_text().split()} - {"theirs"}) == 3


def test_each_failure_is_a_row_with_its_cause_and_the_rest_still_run(capsys):
    Path("broken").write_bytes(b"\0")
    Path("broken").chmod(0o755)
    programs = {
        "plain": steps(),
        "crash": python("say(tokens=1); raise ValueError('a private ' + 'sentence')"),
        "late": python("for n in range(10): say(tokens=1, seconds=0.001)\nsys.exit(3)"),
        "killed": python("os.kill(os.getpid(), 15)"),
        "garbled": python("print('loading\\r\\n\\n{\"tokens\": 1,')"),
        "burst": python("os.write(1, b'{\"tokens\": 1}\\n' * 10)"),
        "flood": python("while True: os.write(1, b'x' * 65536)"),
        "broken": {"argv": ["./broken"]},
        "memory": python("sys.exit('torch.OutOfMemoryError: CUDA out of memory')"),
        "declines": python("say(unsupported='needs a GPU'); time.sleep(1000)"),
        "last": steps(),
    }
    arms, _, path = run(programs, status=1)
    causes = {"crash": "status 1 in step 2", "late": "status 3", "killed": "signal 15", "burst": "Flush each line"}
    causes |= {"garbled": "line 3 of standard output is not valid JSON", "flood": "1 MiB", "broken": "not be started"}
    for name, cause in causes.items():
        assert (arms[name].status, cause in arms[name].reason) == ("failed", True), arms[name].reason
    assert [arms[name].status for name in ("memory", "declines", "last")] == ["oom", "unsupported", "ok"]
    assert "private sentence" not in path.read_text()
    assert "private sentence" in capsys.readouterr().err
    assert "private sentence" in next(Path("runs/logs").glob("*crash*")).read_text()


SPAWNS = """import subprocess
workers = [subprocess.Popen(['sleep', '1000'], start_new_session=own) for own in (False, True)]
time.sleep(%s)
open('next', 'w').write(' '.join(str(pid) for pid in [os.getpid(), *(worker.pid for worker in workers)]))
os.rename('next', 'pids')
"""


def test_the_time_limit_ends_the_program_and_its_workers():
    arms, *_ = run({"a": python(SPAWNS % 0 + "time.sleep(1000)")}, "protocol.timeout_s=1.5", status=1)
    assert "timed out at protocol.timeout_s=1.5" in arms["a"].reason
    assert all(gone(int(pid)) for pid in Path("pids").read_text().split())


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_harness_keeps_finished_arms_and_leaves_no_process(sign):
    arguments = experiment({"a": steps(), "b": python(SPAWNS % 1.6 + "time.sleep(1000)")})
    harness = subprocess.Popen(command(*arguments), preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    while not Path("pids").exists() and harness.poll() is None:
        time.sleep(0.05)
    os.kill(harness.pid, sign)
    harness.wait()
    assert all(gone(int(pid)) for pid in Path("pids").read_text().split())
    receipt, _ = only_receipt("runs")
    assert (receipt.complete, [arm.name for arm in receipt.arms]) == (False, ["a"])


def test_later_rounds_are_checked_too():
    def wanders(name):
        return steps(more=f"output=os.path.getsize('{name}')", before=f"open('{name}', 'a').write('.')")

    arms, receipt, _ = run({"a": wanders("a"), "b": wanders("b")}, "protocol.rounds=2", status=1)
    assert (arms["a"].status, len(arms["a"].samples), arms["b"].status) == ("ok", 14, "failed")
    assert "in round 2: parity failed" in arms["b"].reason
    assert any("does not agree with its own first run" in warning for warning in receipt.warnings)


def test_an_unfair_comparison_is_warned_of():
    Path("data").write_text("a")
    other = python("open('data', 'w').write('bb'); say(tokens=7)", relaunch=True)
    _, receipt, _ = run({"a": steps(), "b": other}, "protocol.min_pass_s=60", inputs={"data": "data"})
    for warning in ("shorter than", "not all timed in the same way", "b counted 7 tokens", "inputs.data changed"):
        assert any(warning in text for text in receipt.warnings), warning


def test_evidence_never_outgrows_the_receipt(monkeypatch):
    monkeypatch.setattr(bench, "ROOM_BYTES", 5000)
    arms, *_ = run({"a": steps(), "b": steps(before="for n in range(100): say(output=n)")}, status=1)
    assert (arms["a"].status, "more evidence than fits" in arms["b"].reason) == ("ok", True)


def test_commands_run_again_only_when_shown_and_allowed(capsys, tmp_path):
    Path("data.txt").write_text("private words")
    mark = "open('ran', 'w')"
    plain, fast = steps(0.004, "output=open(sys.argv[1]).read()", mark), steps(0.002, "output='private words'", mark)
    plain = {"argv": [*plain["argv"], "{data}"], "env": {"MY_TOKEN": "hunter2", "OMP_PLACES": "a b"}}
    fast["argv"][2] = script = str(tmp_path / fast["argv"][2])
    _, old, path = run({"plain": plain, "fast": fast}, inputs={"data": str(tmp_path / "data.txt")})
    assert not any(text in path.read_text() for text in (str(tmp_path), "hunter2", "private words"))
    Path("ran").unlink()
    capsys.readouterr()

    def reproduce(*words):
        status = main(["reproduce", str(path), "out=again", *words])
        return status, "".join(capsys.readouterr())

    status, said = reproduce("--allow-commands")
    assert status == 2
    assert all(key in said for key in ("inputs.data=", "arm.plain.env.MY_TOKEN=", "arm.fast.argv.2="))
    supplied = ["inputs.data=data.txt", "arm.plain.env.MY_TOKEN=mine", f"arm.fast.argv.2={Path(script).name}"]
    status, said = reproduce(*supplied)
    assert status == 2
    assert all(
        text in said for text in ("--allow-commands", "OMP_PLACES='a b'", "program0.py data.txt", Path(script).name)
    )
    Path("other.txt").write_text("other words")
    status, said = reproduce(*supplied, "inputs.data=other.txt", "--allow-commands")
    assert (status, "inputs.data" in said) == (2, True)
    assert not Path("ran").exists()

    status, said = reproduce(*supplied, "--allow-commands")
    assert (status, "reproduced" in said, "program0.py data.txt" in said) == (0, True, True)
    new, new_path = only_receipt("again")
    assert (new.origin.id, new.arms[1].speedup, Path("ran").exists()) == (old.id, 2, True)
    assert main(["compare", str(path), str(new_path), "--threshold", "5"]) == 0


def test_a_receipts_words_are_shown_whole_and_never_interpreted(capsys, monkeypatch):
    monkeypatch.setenv("KEPT_OUT", "from the environment")
    arm = steps(before="open('seen', 'w').write(''.join(sys.argv[1:]))")
    *_, path = run({"a": arm})
    word = "\x1b[2K\r[red]${oc.env:KEPT_OUT}" + "x" * 500 + "end"
    receipt = store.read(path)
    receipt.config["arm"]["a"]["argv"].append(word)
    store.write(receipt, path)
    capsys.readouterr()
    assert main(["reproduce", str(path)]) == 2
    assert word.encode("unicode_escape").decode() in capsys.readouterr().out
    assert main(["reproduce", str(path), "--allow-commands"]) == 0
    assert Path("seen").read_bytes() == word.encode()


def test_a_receipts_pattern_is_not_compiled_without_the_flag(capsys):
    *_, path = run({"a": steps()})
    receipt = store.read(path)
    receipt.config["arm"]["a"]["pattern"] = "("
    store.write(receipt, path)
    for flags, cause in (([], "add --allow-commands"), (["--allow-commands"], "not a regular expression")):
        assert (main(["reproduce", str(path), *flags]), cause in capsys.readouterr().err) == (2, True)


def test_a_sweep_over_an_option():
    arm = python("for n in range(10): say(tokens=100, seconds=float(sys.argv[-1]), loss=1)", options={"s": 0.008})
    arguments = experiment({"a": arm, "b": {"extends": "a", "options": {"s": 0.004}}}, inputs={"unused": None})
    assert main([*arguments, "-m", "arm.b.options.s=0.004,0.002"]) == 0
    assert sorted(store.read(path).arms[1].speedup for path in Path("runs").glob("*.json")) == [2, 4]
