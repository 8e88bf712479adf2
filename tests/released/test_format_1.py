"""Receipts that the first release wrote must work for good. This folder uses released names only."""

import csv
import json
import re
from collections.abc import Mapping
from pathlib import Path

import pytest
from simulation import resealed

from gpu_receipts.experiments.cli import main
from gpu_receipts.receipts.verify import ReceiptError, load

HERE = Path(__file__).parent
# Each arm's status, rate, speed-up, the two ends of its interval, verdict and parity.
FIGURES = {
    "native": {
        "eager": ("ok", 6084.29, 1, 1, 1, "baseline", True),
        "tf32": ("unsupported", None, None, None, None, None, None),
        "compact": ("ok", 11088.8, 1.82253, 0.622125, 5.33915, "no difference", True),
        "mine": ("ok", 11662.5, 1.91682, 0.651504, 5.63956, "no difference", True),
        "broken": ("parity_failed", None, None, None, None, None, False),
    },
    "hybrid": {
        "naive": ("ok", 634.344, 1, 1, 1, "baseline", True),
        "resident": ("ok", 18622.7, 29.3575, 10.9878, 78.4380, "faster", True),
        "hybrid": ("ok", 26890.0, 42.3903, 15.8657, 113.259, "faster", True),
        "torch-cpu": ("ok", 11473.3, 18.0869, 6.76948, 48.3250, "faster", True),
    },
    "pipeline": {
        "sequential": ("ok", 887.776, 1, 1, 1, "baseline", True),
        "1f1b": ("ok", 1578.59, 1.77814, 0.653576, 4.83764, "no difference", True),
        "single": ("ok", 5348.86, 6.02501, 2.21457, 16.3918, "faster", True),
    },
    "command": {
        "baseline": ("ok", 30724.6, 1, 1, 1, "baseline", True),
        "candidate": ("ok", 30744.1, 1.00063, 0.976820, 1.02503, "no difference", True),
        "astray": ("parity_failed", 30751.0, None, None, None, None, False),
        "silent": ("ok", 30805.7, 1.00264, 0.978776, 1.02708, "no difference", None),
    },
    "stream": {
        "baseline": ("ok", 44.7648, 1, 1, 1, "baseline", True),
        "candidate": ("ok", 34.3382, 0.767081, 0.494999, 1.18871, "no difference", True),
        "astray": ("parity_failed", 31.9307, None, None, None, None, False),
    },
    "failed": {
        "baseline": ("failed", 16040.7, None, None, None, None, True),
        "candidate": ("ok", 18575.1, None, None, None, None, True),
        "astray": ("failed", None, None, None, None, None, None),
        "silent": ("ok", 20268.1, None, None, None, None, None),
    },
    "incomplete": {
        "eager": ("ok", 6167.61, 1, 1, 1, "baseline", True),
        "bf16": ("ok", 4491.36, 0.728217, 0.660205, 0.803236, "slower", True),
    },
    "reported": {
        "baseline": ("ok", 82, 1, None, None, None, None),
        "optimized": ("ok", 1900, 23.1707, None, None, None, None),
    },
    "projected": {
        "baseline": ("ok", 42213, 1, None, None, None, None),
        "optimized": ("ok", 53968, 1.27847, None, None, None, None),
    },
}
UNMEASURED = ["reported", "projected"]


def path(name):
    return str(HERE / "fixtures" / f"{name}.json")


def six_digits(values):
    return tuple(float(f"{value:.6g}") if isinstance(value, float) else value for value in values)


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `gpu-receipts` beside own_arm.py and program.py. Returns the status, and the output on one line."""
    monkeypatch.chdir(HERE)

    def run(*words):
        status = main(list(map(str, words)))
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


def assert_reads_as(found, stored, free_form=False):
    """Records are read by attribute. `details`, `config` and the like are read as mappings, at every depth."""
    if isinstance(stored, dict):
        mapping = free_form or isinstance(found, Mapping)
        for key, value in stored.items():
            inner = found[key] if mapping else getattr(found, key)
            assert_reads_as(inner, value, mapping or key in ("details", "config"))
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_reads_as(*pair, free_form)
    else:
        assert found == stored


@pytest.mark.parametrize("name", FIGURES)
def test_it_loads_with_its_figures_and_every_stored_field(name):
    receipt = load(path(name))
    assert receipt.schema_version == 1 and [arm.name for arm in receipt.arms] == list(FIGURES[name])
    for arm in receipt.arms:
        interval = arm.speedup_interval or (None, None)
        found = arm.status, arm.rate, arm.speedup, *interval, arm.verdict, arm.parity.passed
        assert six_digits(found) == FIGURES[name][arm.name]
    assert_reads_as(receipt, json.loads(Path(path(name)).read_text()))


def test_fields_that_a_file_leaves_out_can_still_be_read():
    receipt = load(Path(path("native")))
    arm, sample = receipt.baseline, receipt.baseline.samples[0]
    assert [receipt.gate, receipt.claim, receipt.origin, receipt.sweep, arm.clock, arm.rtfx, arm.stream] == [None] * 7
    assert (arm.untimed, arm.unchecked, arm.parity.outputs, arm.parity.transcripts) == (False, False, [], [])
    assert (sample.audio_seconds, sample.packets, receipt.data.inputs) == (None, [], {})
    assert (sample.work, sample.rate) == (sample.tokens, sample.tokens / sample.seconds)
    assert dict(arm.details) == {"micro_batch": 2, "threads": 1} and arm.details.get("bubble") is None


@pytest.mark.parametrize("name", FIGURES)
def test_it_verifies(command, name):
    status, text = command("verify", path(name))
    assert status == 0 and "verified" in text
    assert ("the run is incomplete" in text) == (name == "incomplete")
    assert (f"its figures are {name}" in text) == (name in UNMEASURED)


@pytest.mark.parametrize(
    ("name", "figure", "value"),
    [("native", "speedup", 3.0), ("pipeline", "verdict", "slower"), ("stream", "rtfx", 9.0)],
)
def test_its_figures_are_still_recomputed(command, tmp_path, name, figure, value):
    document, edited = json.loads(Path(path(name)).read_text()), tmp_path / "edited.json"
    document["arms"][2][figure] = value
    edited.write_text(json.dumps(document))
    status, text = command("verify", edited)
    assert status == 1 and "digest" in text and f"{document['arms'][2]['name']}.{figure}" in text
    with pytest.raises(ReceiptError, match="does not verify"):
        load(edited)


@pytest.mark.parametrize("name", FIGURES)
def test_it_compares_with_itself(command, name):
    status, text = command("compare", path(name), path(name), "--threshold", 5)
    if name in UNMEASURED:
        assert status == 2 and name in text
    else:
        assert status == (name == "incomplete") and "1.00x" in text
        assert all(arm in text for arm in FIGURES[name])


def test_other_workloads_are_never_ranked_together(command):
    status, text = command("compare", path("native"), path("pipeline"))
    assert status == 2 and "different workloads" in text


@pytest.mark.parametrize("ending", ["html", "md"])
def test_a_page_shows_every_receipt_and_speed_up(command, tmp_path, ending):
    assert command("report", HERE / "fixtures", "--out", tmp_path / f"report.{ending}")[0] == 0
    text = (tmp_path / f"report.{ending}").read_text().replace("\\", "")
    for name, arms in FIGURES.items():
        assert load(path(name)).id in text and all(arm in text for arm in arms)
    for shown in "1.82x", "29.36x", "6.03x", "0.77x", "0.73x", "11,089", "no difference", "reported", "projected":
        assert shown in text


def test_a_sheet_has_a_row_for_every_arm_and_projection(command, tmp_path):
    assert command("report", *map(path, FIGURES), "--out", tmp_path / "report.csv")[0] == 0
    rows = list(csv.DictReader((tmp_path / "report.csv").read_text().splitlines()))
    for name, arms in FIGURES.items():
        receipt = load(path(name))
        found = {row["arm"]: row for row in rows if row["receipt"] == receipt.id and not row["projection"]}
        assert found.keys() == arms.keys()
        for arm, row in found.items():
            numbers = row["tokens_per_s"] or row["rtfx"], row["speedup"], row["speedup_low"], row["speedup_high"]
            assert six_digits(float(x) if x else None for x in numbers) == arms[arm][1:5]
            assert (row["status"], row["evidence"]) == (arms[arm][0], receipt.evidence)
    assert {"compact", "single"} <= {row["arm"] for row in rows if row["projection"]}


def test_pictures_are_drawn(command, tmp_path):
    assert command("report", HERE / "fixtures", "--out", tmp_path / "all.svg")[0] == 0
    assert all(arm in (tmp_path / "all.svg").read_text() for arm in ("compact", "resident", "1f1b", "optimized"))
    assert command("report", path("native"), "--out", tmp_path / "one.png")[0] == 0
    assert (tmp_path / "one.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def again(command, forked, tmp_path):
    """Reproduces a fixture, and checks all that does not depend on the clock. Returns the new arms by name."""

    def run(name, arms, *words):
        chosen = f"arms=[{','.join(arms)}]"
        status, text = command("reproduce", path(name), "protocol=quick", chosen, f"out={tmp_path}", *words)
        answer = re.search("Result: (reproduced|differs|not comparable)", text)
        assert answer and status == (answer[1] == "differs"), text
        old, (new,) = load(path(name)), map(load, tmp_path.glob("*.json"))
        assert (new.origin.id, new.origin.digest, new.origin.relation) == (old.id, old.digest, "rerun")
        assert new.complete and new.data.sha256 == old.data.sha256
        assert [(arm.name, arm.status, arm.parity.passed) for arm in new.arms] == [(arm, "ok", True) for arm in arms]
        assert_reads_as(new.config.get("workload"), old.config.get("workload"), free_form=True)
        return {arm.name: arm for arm in new.arms}

    return run


def test_a_native_receipt_runs_again_with_a_users_own_trainer_and_meter(again):
    arms = again("native", ["compact", "mine"], "arm.mine.factory=own_arm:build")
    mine = arms["mine"]
    assert "model=compact" in arms["compact"].features
    assert (mine.features, mine.device, mine.parity.precision) == (["by hand"], "Abacus", "fp32")
    assert (mine.peak_memory_bytes, mine.device_memory_bytes) == (4096, 2**20) and mine.energy_joules > 0
    assert_reads_as(mine.details, dict(load(path("native")).arms[3].details), free_form=True)


def test_a_hybrid_receipt_runs_again(again):
    assert again("hybrid", ["torch-cpu"])["torch-cpu"].role == "peer"


def test_a_pipeline_receipt_runs_again(again):
    details = again("pipeline", ["1f1b"], "pipeline.share_device=true")["1f1b"].details
    assert (details["schedule"], details["partition"]) == ("1f1b", [1, 1])


@pytest.mark.parametrize("name", ["command", "stream"])
def test_outside_commands_run_again_only_under_the_flag(again, command, name):
    status, text = command("reproduce", path(name))
    assert status == 2 and "program.py" in text and "--allow-commands" in text
    candidate = again(name, ["baseline", "candidate"], "--allow-commands", "--other-data")["candidate"]
    assert candidate.speedup > 0 and (candidate.stream is not None) == (name == "stream")


@pytest.mark.parametrize(
    ("name", "words", "refusal"),
    [
        ("native", [], "arm.mine.factory=MODULE:FUNCTION"),
        ("incomplete", ["data.path=absent.txt"], "absent.txt"),
        ("reported", ["device=cpu", "data.path=absent.txt"], "absent.txt"),
        ("projected", [], "no stand-in"),
    ],
)
def test_reproduce_says_what_it_lacks(command, name, words, refusal):
    status, text = command("reproduce", path(name), *words)
    assert status == 2 and refusal in text


@pytest.mark.parametrize("source", ["timeline", "stages"])
def test_a_bubble_does_not_verify_without_what_it_was_taken_from(call, source):
    forged = resealed(Path(__file__).parent / "fixtures/pipeline.json", lambda made: made.arms[0].details.pop(source))
    done = call("verify", forged)
    assert done.status == 1
    assert "details.bubble" in done.out + done.err
