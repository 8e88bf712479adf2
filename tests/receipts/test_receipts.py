import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import simulation
from gate_evidence import AFTER, EVIDENCE
from hypothesis import example, given
from hypothesis import strategies as st

from gpu_receipts.experiments.cli import main
from gpu_receipts.receipts import store
from gpu_receipts.receipts.derive import derive
from gpu_receipts.receipts.evidence import Evidence, Parity
from gpu_receipts.receipts.families import family_of
from gpu_receipts.receipts.privacy import scrub, shareable
from gpu_receipts.receipts.schema import Arm, Environment, Model, Receipt, Sample, Timing
from gpu_receipts.receipts.verify import verify

MEASURED = Path(__file__).parents[2] / "receipts/measured"


def arm(name, role, seconds, **changes):
    values = {"samples": [Sample(tokens=1000, steps=2, seconds=seconds * factor) for factor in (1.0, 1.01, 0.99)]}
    values |= {"parity": Parity(**EVIDENCE, precision="fp32", after=[AFTER]), "peak_flops": 1e9, "setup_seconds": 10.0}
    values["closing_samples"] = values["samples"] * (role == "baseline")
    return Arm(name=name, role=role, status="ok", **values | changes)


def receipt_of(*arms, version=2):
    config = {"arms": [arm.name for arm in arms], "arm": {arm.name: {"role": arm.role} for arm in arms}}
    config["protocol"] = {"passes": 3, "rounds": 1, "parity_steps": 3, "resolution": 0.03}
    return derive(
        Receipt(
            schema_version=version,
            id="test",
            created="2026-01-01T00:00:00+00:00",
            family="native",
            evidence="measured",
            complete=True,
            config=config | {"workload": {"batch_size": 5, "seq_len": 100}},
            environment=Environment(),
            model=Model(architecture="llama", parameters=1, flops_per_token=100_000),
            reference=Evidence(**EVIDENCE),
            timing=Timing(order="processes", resolution=0.03) if version > 1 else None,
            token_budget=90_000,
            arms=list(arms),
        )
    )


@pytest.fixture(scope="module", params=[1, 2], ids=["format 1", "format 2"])
def stored(tmp_path_factory, request):
    path = tmp_path_factory.mktemp("receipts") / "a.json"
    store.write(receipt_of(arm("slow", "baseline", 1.0), arm("fast ✓", "candidate", 0.5), version=request.param), path)
    return path


def test_derived_figures(stored):
    fast = store.read(stored).arms[1]
    assert (fast.tokens_per_s, fast.speedup, fast.utilization, fast.verdict) == (2000, 2, 0.2, "faster")
    assert (fast.projection.seconds, fast.projection.speedup) == pytest.approx((55, 100 / 55))


def test_a_peak_above_the_cards_memory_is_flagged_and_unranked():
    spilled = arm("big", "candidate", 0.5, peak_memory_bytes=7, device_memory_bytes=6)
    big = receipt_of(arm("slow", "baseline", 1.0), spilled).arms[1]
    assert (big.spilled, big.tokens_per_s, big.speedup, big.verdict) == (True, 2000, None, None)


def test_without_a_passing_baseline_rates_stand_alone():
    wrong = Parity(**EVIDENCE | {"losses": [5.0, None, 4.0]}, precision="fp32")
    slow, fast = receipt_of(arm("slow", "baseline", 1.0, parity=wrong), arm("fast", "candidate", 0.5)).arms
    assert (slow.status, fast.tokens_per_s, fast.speedup) == ("parity_failed", 2000, None)


@given(st.sampled_from([None, 0, 4, "\t"]), st.booleans(), st.booleans(), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_a_receipt_saved_again_still_verifies(stored, indent, sort_keys, whole_numbers, encoding):
    """JavaScript and jq write 2.0 as 2."""
    number = (lambda text: int(float(text)) if float(text).is_integer() else float(text)) if whole_numbers else float
    text = json.dumps(
        json.loads(stored.read_text(), parse_float=number), indent=indent, sort_keys=sort_keys, ensure_ascii=False
    )
    stored.with_name("again.json").write_text(text, encoding, newline="\r\n")
    assert verify(store.read_document(stored.with_name("again.json"))) == []


def spelled_once(value):
    if isinstance(value, list):
        return list(map(spelled_once, value))
    if isinstance(value, dict):
        return {key: spelled_once(item) for key, item in value.items()}
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return float(value) if isinstance(value, int) and 2**53 <= abs(value) < 2**1023 else value


EDGES = [2.0, -0.0, 1e-4, 9.9e-5, -1e-7, 2.0**50 + 0.25, 2.0**53, 1e16, 2**53 + 1, 10**400, float("nan"), -float("inf")]
LEAVES = st.none() | st.booleans() | st.integers() | st.text() | st.lists(st.floats(-1e3, 1e3) | st.floats())
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=10)


ORDINARY = st.floats(-1e15, 1e15) | st.floats(-1e-4, 1e-4) | st.text('\\"{,:-0.e1]\n\0 ') | st.integers(-9, 9)
TEXTS = ["é", "\x7f", "😀\ud800", '\\",2.0]', "\\", ":0.00001,1e-7,", "\1\x1f/"]


@given(st.lists(VALUES | st.lists(ORDINARY) | st.dictionaries(st.text('ab"\\'), ORDINARY), max_size=4))
@example([form for edge in EDGES for form in (edge, [edge, 0.5], [0.5, edge])])
@example([*TEXTS, [0, {"b": True, "a": None}], [10.00001, 0.00001, -0.000012, 1e-10, 1e-100, 100.0, -10.0, 1e15]])
def test_the_digest_is_that_of_pythons_sorted_json(values):
    for value in values:
        text = json.dumps({"value": spelled_once(value)}, sort_keys=True, separators=(",", ":"))
        assert store.digest({"value": value, "digest": ""}) == "sha256:" + hashlib.sha256(text.encode()).hexdigest()


@given(VALUES, st.sampled_from([":", " \n:", ": "]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
@example([*EDGES, 5e-324, 0.1 + 0.2], ":", "utf-8")
@example({'":': '\\": \ud800'}, ":", "utf-8")
def test_a_file_reads_as_python_reads_it_unless_a_key_is_repeated(stored, value, colon, encoding):
    text, path = json.dumps({"value": [{"once": value}]}, separators=(",", colon)), stored.with_name("any.json")
    path.write_text(text, encoding)
    assert repr(store.read_document(path)) == repr(json.loads(text))
    path.write_text(text.replace('"once"', f'"\\u006fnce"{colon}0,"once"', 1), encoding)
    with pytest.raises(store.ReceiptError, match="twice"):
        store.read_document(path)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda r: r["arms"][1].update(tokens_per_s=2001.0), "tokens_per_s"),
        (lambda r: r["arms"][1].update(speedup=3.0), "speedup"),
        (lambda r: r["arms"][1].update(speedup_interval=[1.999, 2.001]), "speedup_interval"),
        (lambda r: r["arms"][1].update(utilization=0.9), "utilization"),
        (lambda r: r["arms"][1]["projection"].update(seconds=1.0), "projection.seconds"),
        (lambda r: r["arms"][1]["samples"][0].update(seconds=9.0), "tokens_per_s"),
        (lambda r: r["arms"][1]["parity"].update(losses=[5.0, 4.4, 4.25]), "parity.passed"),
        (lambda r: r["arms"][1]["parity"]["gradients"].update(w=[2.0, -1.0, 3.0]), "parity.passed"),
        (lambda r: r["arms"][1]["parity"].update(precision=None), "parity.passed"),
        (lambda r: r.update(reference=None), "parity.passed"),
        (lambda r: r.update(drift=0.5), "drift"),
        (lambda r: r["arms"].pop(), "the config asks for"),
        (lambda r: r["arms"][1]["samples"].pop(1), "samples: the protocol gives"),
        (lambda r: r["arms"][0].update(closing_samples=[]), "drift"),
        (lambda r: r["config"]["workload"].update(seq_len=64), "a step has 320"),
        (lambda r: r["config"]["protocol"].update(parity_steps=300), "the protocol gives 300 steps"),
        (lambda r: r["config"]["arm"]["slow"].update(role="peer"), "role: the config says peer"),
        (lambda r: r["config"]["arm"]["slow"].update(precision="bf16"), "the arm ran in bf16"),
        (lambda r: r.update(gate={"loss_tolerance": 1.0, "max_wer": 1.0}), "only outside commands"),
        (lambda r: r["arms"][1]["parity"].update(precision="fp8"), "is held to the limits of fp8"),
    ],
)
def test_an_edit_is_named_even_under_a_fresh_digest(stored, edit, named):
    document = store.read_document(stored)
    edit(document)
    assert verify(document)[0].startswith("digest")
    document["digest"] = store.digest(document)
    assert any(named in problem for problem in verify(document))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: "[]", "expected a JSON object"),
        (lambda text: text.replace('"schema_version": ', '"schema_version": 9'), "Upgrade"),
        (lambda text: text.replace('"tokens": 1000', '"tokens": "many"'), "arms.0.samples.0.tokens"),
        (lambda text: text.replace('"seconds": 1.0,', '"seconds": NaN,'), "arms.0.samples.0.seconds"),
        (lambda text: text.replace('"id":', '"id": "other", "id":'), "twice"),
        (lambda text: text.replace('"config": {', '"config": {"x": ' + "[" * 40 + "]" * 40 + ","), "nested"),
        (lambda text: "[" * 100_000, "nested"),
        (lambda text: text + " " * store.MAX_BYTES, "32 MiB"),
    ],
)
def test_what_is_not_a_receipt_is_refused_with_status_2(stored, tmp_path, capsys, spoil, cause):
    (tmp_path / "bad.json").write_text(spoil(stored.read_text()))
    assert main(["verify", str(tmp_path / "bad.json"), str(stored)]) == 2
    printed = capsys.readouterr()
    assert cause in printed.err
    assert "a.json: verified" in printed.out


def test_a_format_1_baseline_must_have_its_closing_run(tmp_path):
    store.write(receipt_of(arm("slow", "baseline", 1.0, closing_samples=[]), version=1), tmp_path / "a.json")
    assert "closing run" in verify(store.read_document(tmp_path / "a.json"))[0]


@pytest.mark.parametrize(
    ("name", "edit", "named"),
    [
        ("pipeline-cpu", lambda facts: facts["1f1b"]["gains"][0].update(ratio=9.0), "gains.0.ratio"),
        ("pipeline-cpu", lambda facts: facts["1f1b"]["gains"][0].update(verdict="slower"), "gains.0.verdict"),
        ("pipeline-cpu", lambda facts: facts["1f1b"]["bubble"].update(measured=0.001), "bubble.measured"),
        ("pipeline-cpu", lambda facts: facts["1f1b"]["bubble"].update(ideal=0.001), "bubble.ideal"),
        ("pipeline-cpu", lambda facts: facts["1f1b"]["stages"][1].update(idle_seconds=0.0), "stages.1.idle_seconds"),
        ("pipeline-projection-2-ranks", lambda facts: rows(facts)[0].update(error=0.0), "rows.0.error"),
        ("pipeline-projection-2-ranks", lambda facts: rows(facts)[0].update(step_seconds=9.0), "projection, "),
        ("hybrid-ladder-cpu", lambda facts: facts["opencl"].update(over_resident={"speedup": 9.0}), "over_resident"),
    ],
)
def test_an_edited_figure_in_the_details_is_named(name, edit, named):
    document = store.read_document(MEASURED / f"{name}.json")
    edit({one["name"]: one["details"] for one in document["arms"]})
    document["digest"] = store.digest(document)
    assert any(named in problem for problem in verify(document))


def rows(facts):
    return next(one["projection"]["rows"] for one in facts.values() if "projection" in one)


@pytest.mark.parametrize("path", sorted(MEASURED.glob("*.json")), ids=lambda path: path.stem)
def test_the_details_of_real_runs_have_their_familys_type(path):
    receipt = store.read(path)
    for one in receipt.arms:
        assert family_of(receipt).details.of(one).model_fields_set == one.details.keys()


def test_a_failed_write_keeps_the_last_receipt(stored, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    before = stored.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        store.write(receipt_of(), stored)
    assert stored.read_bytes() == before
    assert not list(stored.parent.glob(".*"))


def test_verify_imports_nothing_heavy(stored):
    script = "import sys; from gpu_receipts.experiments.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    words = subprocess.run(
        [sys.executable, "-c", script, "verify", stored], capture_output=True, text=True
    ).stdout.split()
    assert "verified" in words
    assert not {"torch", "hydra", "transformers", "matplotlib", "jinja2", "scipy.stats"} & {*words}
    assert ("numpy" in words) == (store.read(stored).schema_version > 1)  # for SciPy's quantiles


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("cannot open /home/ada/My Data/a.txt, sorry", "cannot open <path>, sorry"),
        ("No such file: 'C:\\Users\\Ada Lovelace\\a.txt'", "No such file: '<path>'"),
        ("g++ -I/home/ada/include ~/x.cpp", "g++ -I<path> <path>"),
        ("connect to 192.0.2.7:29500 or [2001:db8::7] failed", "connect to <address> or [<address>] failed"),
        ("401 for https://ada:pw@example.org/x from ada@example.org", "401 for <url> from <address>"),
        ("key hf_abcdefghijklmnopqrstuv", "key <secret>"),
        ("read /home/ada/Big Merger Notes.txt now", "read <path> now"),
        ("in C:\\Users\\Mary Ann de Vries\\x.txt and /home/x/run (acme)/y.txt", "in <path> and <path>"),
        ("lost clients/acme/minutes.txt", "lost <path>"),
        (r"in C:\Users\Ada O'Hara and \\nas\ada\x", "in <path> and <path>"),
        (r"in ..\ada\runs, %USERPROFILE%\ada or \Users\ada", "in <path>, <path> or <path>"),
        (r"lost clients\\acme\\minutes.txt", "lost <path>"),
        (r"loss (\d+.\d+)", None),
        ("Pool(host='proxy.example') to gpu17.corp.example:29500", "Pool(host='<host>') to <address>"),
        ("Qwen/Qwen2.5-0.5B failed at step.py:202", None),
        ("12 tokens/s on org/model with torch 2.11.0, at::mm, 12:30:05", None),
    ],
)
def test_scrub(text, scrubbed):
    assert scrub(text) == (scrubbed or text)


def test_format_1_has_no_fp16():
    made = simulation.receipt(simulation.arm("a")).model_dump() | {"schema_version": 1, "timing": None}
    made["arms"][0]["parity"]["precision"] = "fp16"
    with pytest.raises(store.ReceiptError, match="no fp16"):
        store.parse(made)


def test_all_that_a_factory_or_a_library_wrote_is_scrubbed():
    private = {"/home/ada/a": {"C:\\Users\\ada": 1}, "/home/ada/b": ["/home/ada"]}
    own = simulation.arm("own", features=["/home/ada/x"], details=private, choices=private, device="/home/ada")
    own.reason = "cannot read ada's diary, v2.txt or Ada's files, old/x"
    made = simulation.receipt(own, gpu="/home/ada", warnings=["/home/ada"], limits=["/home/ada"])
    shared = shareable(made, ["ada's diary, v2.txt", "Ada's files, old/"])
    assert "ada" not in shared.model_dump_json().lower()
    assert (shared.arms[0].features, made.arms[0].features) == (["<path>"], ["/home/ada/x"])
    assert shared.arms[0].details == {"<path>": {"<path>": 1}, "<path> 2": ["<path>"]}


@pytest.mark.parametrize(
    "wrong", [{"warnings": [0] * 10**5}, {"controls": {"fp32": {"update": dict.fromkeys(map(str, range(10**4)), 0)}}}]
)
def test_checking_stops_at_the_first_wrong_type(wrong):
    with pytest.raises(store.ReceiptError, match="does not fit the schema") as error:
        store.parse(simulation.receipt().model_dump() | wrong)
    assert "more" not in str(error.value)
