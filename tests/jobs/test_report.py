import csv
import io
import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs.simulation import HOSTILE, arm, receipt, saved, stopped
from markdown_it import MarkdownIt

from gpu_receipts.receipts.report import charts, collect
from gpu_receipts.receipts.report.markdown import document
from gpu_receipts.receipts.report.outline import subtitle
from gpu_receipts.receipts.report.page import page
from gpu_receipts.receipts.report.sheet import sheet
from gpu_receipts.receipts.schema import SweepJob
from gpu_receipts.receipts.table import printable
from gpu_receipts.receipts.verify import published

MEASURED = Path(__file__).parents[2] / "receipts/measured"
EVENTS = [[0, "forward", 0, 0, 0.0, 0.25], [1, "backward", 1, 0, 0.5, 1.0]]
DETAILS = {
    "timeline": {"seconds": 1.0, "events": EVENTS},
    "bubble": {"measured": 0.625, "ideal": 0.5},
    "memory_sweep": [
        {"micro_batches": 1, "unsupported": "too few"},
        {"micro_batches": 4, "peak_activation_bytes": [9]},
    ],
    "share_of_flops": {"opencl": 0.75, "cpu": 0.25},
    "seconds_per_step": {"step": 0.5},
    "projection": {"formula": "f", "rows": [{"devices": 4, "schedule": "1f1b", "tokens_per_s": 7e3, "speedup": 3.5}]},
}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    @property
    def shape(self):
        return [(tag, list(attributes)) for tag, attributes in self.tags]


def full(name="fast", **changes):
    """A receipt with every kind of figure, and `name` wherever a stranger may write."""
    fast = arm(name, 2000, details=DETAILS | {"verdict": name}, device=name, reason=name)
    sweep = SweepJob(id=name, job=0, values={name: name})
    values = {"id": name, "limits": [name], "warnings": [name], "token_budget": 10**6, "sweep": sweep}
    return receipt(arm("_plain", 1000, "baseline"), fast, stopped("_big", "oom"), **values | changes)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_the_page_draws_every_figure_to_scale_and_loads_nothing(call):
    assert call("report", saved(full(), "a.json"), *published(), "--out", "deep/report.HTML").status == 0
    source = Path("deep/report.HTML").read_text()
    parsed = Page(source)
    for title in ("Rate, ", "Loss", "Peak memory", "Activations", "Pipeline timelines", "tokens/s by fast", "Limits"):
        assert any(text.startswith(title) for text in parsed.texts), title
    bars = {a["class"]: a["style"] for tag, a in reversed(parsed.tags) if tag == "i" and "style" in a}
    widths = [float(bars[f"measured {role}"].strip("width:%")) for role in ("baseline", "candidate")]
    assert widths[1] / widths[0] == pytest.approx(2, rel=1e-3)
    assert {"projected", "reported candidate"} <= bars.keys()
    assert (bars["c0"], bars["c1"]) == ("width:75.00%", "width:25.00%")
    assert 'd="M500.0 0H1000.0V1H500.0z"' in source
    assert all(a.get("href", "#").startswith("#") and "src" not in a for _, a in parsed.tags)
    assert "url(" not in source


def test_workloads_never_share_a_section_and_claims_never_share_one_with_anything(call):
    made = [saved(receipt(arm("a"), batch_size=size, id=str(at)), f"{at}.json") for at, size in enumerate((8, 16, 8))]
    for kind in ("html", "csv"):
        call("report", *made, made[0], *published(), f"--out=r.{kind}")
    assert [tag for tag, _ in Page(Path("r.html").read_text()).tags].count("section") == 5
    groups = {row["receipt"]: row["workload"] for row in rows_of(Path("r.csv").read_text())}
    assert (groups["0"] == groups["2"], len({*groups.values()})) == (True, 5)


def test_every_row_of_the_sheet_says_what_kind_of_figure_it_holds():
    rows = [row for row in rows_of(sheet([full()])) if row["arm"] == "fast"]
    assert [(row["evidence"], row["tokens_per_s"], row["projected_seconds"]) for row in rows] == [
        ("measured", "2000.0", ""),
        ("projected", "", "502.0"),
        ("projected", "7000.0", ""),
    ]
    assert float(rows[0]["speedup_low"]) < float(rows[0]["speedup"]) == 2 < float(rows[0]["speedup_high"])


def stays_text(name):
    made, shown = full(name), printable(name)
    parsed = Page(page([made]))
    assert (parsed.shape, shown in parsed.texts) == (Page(page([full()])).shape, True)
    markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    parsed = Page(markdown.render(document([made])))
    assert (parsed.shape, shown.strip() in parsed.texts) == (Page(markdown.render(document([full()]))).shape, True)
    rows = rows_of(sheet([made]))
    assert rows[2]["arm"] in (shown, f"'{shown}")
    assert not [cell for row in rows for cell in row.values() if cell.lstrip().startswith(tuple("=+-@\t\r"))]


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_name_stays_text_in_every_report(name):
    stays_text(name)


@given(st.text("<>&\"'`*_[]()!#|\\~=+-@:/.1 \t\nx", min_size=1, max_size=12).filter(lambda name: name.strip(" ")))
def test_any_name_stays_text(name):
    stays_text(name)


def test_hostile_names_stay_text_in_the_terminal_and_in_a_picture(call):
    path = saved(receipt(*map(arm, HOSTILE), id=HOSTILE[3]), "a.json")
    out = call("compare", path, path).out
    assert all(printable(name) in out for name in HOSTILE)
    assert "\x1b" not in out
    assert call("report", path, "omni-native-training", "--out", "a.svg").status == 0
    assert not [node for node in ElementTree.parse("a.svg").iter() if node.tag.endswith("script")]
    assert call("report", path, "--out", "a.png").status == 0
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=5,
)


@given(st.data(), JSON)
def test_whatever_the_open_parts_of_a_receipt_hold_it_can_be_reported(data, value):
    made = full()
    made.arms[1].details = json.loads(json.dumps(made.arms[1].details))
    node = data.draw(st.sampled_from([made.arms[1].details, made.config]))
    key = data.draw(st.sampled_from(list(node)))
    while isinstance(node[key], dict | list) and data.draw(st.booleans()):
        node = node[key]
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    node[key] = value
    assert all("2.00x" in text or "2.0" in text for text in (page([made]), document([made]), sheet([made])))


@given(st.lists(st.floats(-1e40, 1e40), min_size=1, max_size=6))
def test_any_curve_stays_inside_its_plot(losses):
    drawn = Page(charts.lines([charts.Series("a", "c0", list(enumerate(losses)))], "step"))
    (points,) = (attributes["points"] for tag, attributes in drawn.tags if tag == "polyline")
    heights = [float(point.partition(",")[2]) for point in points.split()]
    assert all(charts.TOP <= height <= charts.HEIGHT - charts.BOTTOM for height in heights)


def test_a_folder_is_searched_past_hidden_files_and_what_wandb_leaves(call):
    for name in (".venv/lib/package.json", "runs/._a.json", "wandb/offline-run/files/media/summary_3.table.json"):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text("{}")
    saved(receipt(arm("a")), "runs/a.json")
    done = call("report", ".", "--out", "r.md")
    assert (done.status, done.out) == (0, "Report: r.md (receipts: 1)\n")


@pytest.mark.parametrize("render", [page, document])
def test_a_sweep_names_the_jobs_that_its_ranking_lacks(render):
    jobs = [
        receipt(arm("a"), complete=complete, sweep=SweepJob(id="sweep", job=job, values={"size": str(job)}))
        for job, complete in [(0, False), (0, True), (1, False)]
    ]
    assert "Job 1 did not finish, and is not ranked: size=1" in render(jobs)
    assert "Job 0 did not" not in render(jobs)


def test_a_bad_file_is_named_and_left_out_and_the_rest_are_reported(call, monkeypatch):
    monkeypatch.setattr(collect, "FILES_FOR_A_PROCESS", 2)
    Path("all/deeper").mkdir(parents=True)
    paths = [Path(saved(receipt(arm("a"), id=f"r{at}"), f"all/deeper/{at}.JSON")) for at in range(5)]
    paths[0].write_text(paths[0].read_text().replace("Card A", "Card Z"))
    paths[1].write_bytes(b"\xef\xbb\xbf" + paths[1].read_bytes().replace(b"\n", b"\r\n"))
    done = call("report", "all", "--out", "r.md")
    assert (done.status, "receipts: 4, 1 left out" in done.out) == (1, True)
    assert "0.JSON does not verify" in Path("r.md").read_text()
    assert "Card Z" not in Path("r.md").read_text()


@pytest.mark.parametrize(
    ("source", "out", "cause"),
    [
        (".", "r.html", "holds no *.json"),
        ("pipeline-1f1b", "r.pdf", ".html"),
        ("pipeline-1f1b", "/dev/null/r.md", "write"),
    ],
)
def test_a_report_that_cannot_be_made_is_refused(call, source, out, cause):
    assert cause in call("report", source, "--out", out).refusal
    assert not list(Path().iterdir())


def test_the_committed_receipts_make_a_page_without_torch():
    code = (
        "import sys; from gpu_receipts.experiments.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    )
    words = ["report", MEASURED.parent, "--out", "all.html"]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert done.stdout.endswith("0 False\n"), done.stderr
    ids = {json.loads(path.read_bytes())["id"] for path in MEASURED.parent.glob("*/*.json")}
    assert ids <= {*Page(Path("all.html").read_text()).texts}


def test_a_memory_cap_is_named_beside_the_hardware():
    made = receipt(arm("tuned"))
    assert "capped" not in subtitle(made)
    made.config["memory_limit_gib"] = 6.0
    assert "Card A, capped at 6 GiB" in subtitle(made)
