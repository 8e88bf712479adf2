import csv
import functools
import io
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from simulation import HOSTILE, arm, receipt, saved, stopped

from gpu_receipts.receipts import table
from gpu_receipts.receipts.conclusion import conclusion
from gpu_receipts.receipts.report import charts, collect, figures
from gpu_receipts.receipts.report import page as paging
from gpu_receipts.receipts.report.markdown import document
from gpu_receipts.receipts.report.outline import subtitle
from gpu_receipts.receipts.report.page import page
from gpu_receipts.receipts.report.render import inline
from gpu_receipts.receipts.report.sheet import sheet
from gpu_receipts.receipts.schema import SweepJob
from gpu_receipts.receipts.table import printable
from gpu_receipts.receipts.verify import load, published

pytestmark = pytest.mark.usefixtures("alone")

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


def outlines(source, group):
    """The style and the points of the first path in each group of that class, in the order of the page."""
    found = re.findall(rf'<g class="{group}"> <path d="([^"]*)"[^>]*style="([^"]*)"', source)
    return [(style, [(float(x), float(y)) for x, y in re.findall(r"[ML] (\S+) (\S+)", d)]) for d, style in found]


def extent(source, group, at=0):
    xs = [x for x, _ in outlines(source, group)[at][1]]
    return min(xs), max(xs)


def width(source, group):
    left, right = extent(source, group)
    return right - left


def test_the_page_draws_every_figure_to_scale_and_loads_nothing(call):
    assert call("report", saved(full(), "a.json"), *published(), "--out", "deep/report.HTML").status == 0
    source = Path("deep/report.HTML").read_text()
    parsed = Page(source)
    for title in ("Rate, ", "Loss", "Peak memory", "Activations", "Pipeline timelines", "tokens/s by fast", "Limits"):
        assert any(text.startswith(title) for text in parsed.texts), title
    assert width(source, "measured-candidate") / width(source, "measured-baseline") == pytest.approx(2, rel=1e-3)
    assert width(source, "measured-c0") / width(source, "measured-c1") == pytest.approx(3, rel=1e-3)
    assert "fill: var(--c0)" in outlines(source, "measured-candidate")[0][0]
    assert re.search(r"fill: url\(#.*stroke: var\(--projected\)", outlines(source, "projected-measured")[0][0])
    assert re.search(r"fill: none.*dasharray.*var\(--reported\)", outlines(source, "reported-candidate")[0][0])
    left, right = extent(source, "page")
    assert extent(source, "c1") == pytest.approx(((left + right) / 2, right))
    assert {"75%", "25%", "fast: 1,000 ms, 62% idle (ideal 50%)"} <= {*parsed.texts}
    assert not [tag for tag, attributes in parsed.tags if tag == "script" or "src" in attributes]
    ids = [f"#{attributes['id']}" for _, attributes in parsed.tags if "id" in attributes]
    links = [value for _, attributes in parsed.tags for name, value in attributes.items() if name.endswith("href")]
    assert len(ids) == len({*ids})
    assert {*links, *re.findall(r"url\(([^)]*)", source)} <= {*ids}


def test_a_page_past_its_budget_keeps_every_table_and_says_what_draws_the_rest(monkeypatch):
    monkeypatch.setattr(paging, "MANY_RECEIPTS", 2)
    monkeypatch.setattr(paging, "MAX_CHARTS_OF_MANY", 1)
    made = [receipt(arm("a"), id=f"r{at}", reference=None) for at in range(3)]
    few, many = page(made[:2]), page(made)
    assert (few.count("<svg"), few.count("<table"), "left out" in few, "--out" in few) == (6, 2, False, False)
    assert (many.count("<svg"), many.count("<table"), many.count("gpu-receipts report ITS_FILE --out")) == (3, 3, 2)
    assert "charts are left out of its last 2 " in many


def test_an_arm_keeps_its_colour_in_every_chart_of_every_receipt():
    other = receipt(arm("_plain", role="baseline"), arm("new", role="peer"), arm("fast"))
    keys, colours = figures.keys_of([full(), other]), {}
    for chart in [
        *figures.of_receipt(full(), keys),
        *figures.of_receipt(other, keys),
        *figures.of_sweep([full()], keys),
    ]:
        bars = [(row.name, row.colour) for row in chart.rows if isinstance(row, charts.Bar)]
        for name, colour, *_ in [*bars, *chart.key]:
            colours.setdefault(name, []).append(colour)
    assert [{*colours[name]} for name in ("_plain", "fast", "new")] == [{"baseline"}, {"c0"}, {"c1"}]
    assert len(colours["fast"]) > 8


@pytest.mark.parametrize(("peer", "claimed"), [(500, False), (1500, True)])
def test_a_peer_is_called_the_fastest_only_where_it_beats_the_baseline(peer, claimed):
    made = receipt(arm("plain", 1000, "baseline"), arm("fast", 2000), arm("b", peer, "peer"))
    assert ["fastest peer" in text for text in (conclusion(made), " ".join(table.notes(made)))] == [claimed] * 2


def test_every_report_opens_with_its_conclusion(call):
    path = saved(
        receipt(arm("plain", 1000, "baseline"), arm("fast", 2000), arm("b", 1600, "peer"), limits=["a limit"]), "a.json"
    )
    assert "That is 1.25 times the fastest peer, b" in call("report", path, "--out=r.md").out
    for kind in ("html", "md", "csv", "svg"):
        call("report", path, f"--out=r.{kind}")
    sentence = "native: fast is the fastest here, at 2.00 times the speed of plain"
    assert sentence in Path("r.html").read_text().partition("</h1>")[2].partition("</p>")[0]
    assert rows_of(Path("r.csv").read_text())[0]["conclusion"].startswith(sentence)
    assert sentence in Path("r.svg").read_text()
    shown, _, folded = Path("r.md").read_text().partition("<details>")
    assert (shown.startswith(f"**{sentence}"), "| fast | 2,000 |" in shown, "a limit" in folded) == (True, True, True)


def test_a_sweep_concludes_with_its_winner_and_a_claim_with_none():
    jobs = [receipt(arm("a", 1000 + 1000 * at), sweep=SweepJob(id="s", job=at, values={"n": str(at)})) for at in (0, 1)]
    jobs[1].config["arm"]["a"]["n"] = 1
    assert document(jobs).startswith("**native, a sweep of 2 jobs. Winner: a with n=1.**")
    assert "reported, not measured here" in document([load("pipeline-1f1b")]).splitlines()[0]


def test_markdown_of_any_number_of_receipts_fits_a_pull_request():
    one = receipt(arm("plain", 1000, "baseline"), arm("fast", 2000))
    text = document([one.model_copy(update={"id": f"r{at}"}) for at in range(400)])
    assert (len(text) < 65_536, len(text.partition("<details>")[0]) < 400) == (True, True)
    assert "more, whose tables are in the HTML report" in text


def test_a_chart_with_too_many_rows_says_so(monkeypatch):
    monkeypatch.setattr(charts, "MAX_ROWS", 2)
    ladder = figures.ladder(full())
    assert (ladder.title, len(ladder.rows)) == ("Rate, tokens/s, the first 2 of 3 rows", 2)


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


@functools.cache
def plain_shape(draw):
    with mock.patch.object(paging, "inline", draw):
        return Page(page([full()])).shape


def only_the_ladder(chart, number):
    return inline(chart, number) if chart.title.startswith("Rate") else ""


def stays_text(name, draw=inline):
    made, shown = full(name), printable(name)
    with mock.patch.object(paging, "inline", draw):
        source = page([made])
    parsed = Page(source)
    assert (parsed.shape, shown in parsed.texts) == (plain_shape(draw), True)
    assert shown in Page("".join(re.findall("<svg.*?</svg>", source))).texts
    markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    parsed = Page(markdown.render(document([made])))
    assert (parsed.shape, shown.strip() in parsed.texts) == (Page(markdown.render(document([full()]))).shape, True)
    rows = rows_of(sheet([made]))
    assert rows[2]["arm"] in (shown, f"'{shown}")
    assert not [cell for row in rows for cell in row.values() if cell.lstrip().startswith(tuple("=+-@\t\r"))]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [*HOSTILE, '速い क <g id="a"> #1b2430'])
def test_a_hostile_name_stays_text_in_every_report(name):
    stays_text(name)


@given(st.text("<>&\"'`*_[]()!#|\\~=+-@:/.1 \t\nx", min_size=1, max_size=12).filter(lambda name: name.strip(" ")))
def test_any_name_stays_text(name):
    stays_text(name, only_the_ladder)


def test_hostile_names_stay_text_in_the_terminal_and_in_a_picture(call):
    path = saved(receipt(*map(arm, HOSTILE), id=HOSTILE[3]), "a.json")
    out = call("compare", path, path).out
    assert all(printable(name) in out for name in HOSTILE)
    assert "\x1b" not in out
    assert call("report", path, "omni-native-training", "--out", "a.svg").status == 0
    assert not [node for node in ElementTree.parse("a.svg").iter() if node.tag.endswith("script")]
    assert {*map(printable, HOSTILE)} <= {*ElementTree.parse("a.svg").getroot().itertext()}
    assert call("report", path, "--out", "a.png").status == 0
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=5,
)


DRAWN = {}


def unless_drawn_before(chart, number):
    if repr(chart) not in DRAWN:
        DRAWN[repr(chart)] = inline(chart, number)
    return DRAWN[repr(chart)]


@mock.patch.object(paging, "inline", unless_drawn_before)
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
    series = charts.Series(("a", "c0", False), list(enumerate(losses)))
    drawn = inline(charts.Lines("Loss", "measured", [series], x_title="step", from_zero=False), 0)
    (plot,) = (attributes for tag, attributes in Page(drawn).tags if tag == "rect")
    ((_, points),) = outlines(drawn, "series")
    assert len(points) == len(losses)
    assert all(0 <= y - float(plot["y"]) <= float(plot["height"]) for _, y in points)


def test_a_folder_is_searched_past_hidden_files_and_what_wandb_leaves(call):
    for name in (".venv/lib/package.json", "runs/._a.json", "wandb/offline-run/files/media/summary_3.table.json"):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text("{}")
    saved(receipt(arm("a")), "runs/a.json")
    done = call("report", ".", "--out", "r.md")
    assert (done.status, done.out.splitlines()[0]) == (0, "Report: r.md (receipts: 1)")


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
    """Every chart is laid out, and the first of each kind is drawn."""
    code = """
import os, sys
from gpu_receipts.experiments.cli import main
from gpu_receipts.receipts.report import page
os.cpu_count, kinds, draw = lambda: 1, {}, page.inline
def first_of_its_kind(chart, number):
    return draw(chart, number) if kinds.setdefault(chart.title.split(": ")[-1][:8], number) == number else ""
page.inline = first_of_its_kind
print(main(sys.argv[1:]), "torch" in sys.modules)
"""
    words = ["report", MEASURED.parent, "--out", "all.html"]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert done.stdout.endswith("0 False\n"), done.stderr
    ids = {json.loads(path.read_bytes())["id"] for path in MEASURED.parent.glob("*/*.json")}
    source = Path("all.html").read_text()
    assert ids <= {*Page(source).texts}
    assert 'class="undrawn"' not in source


def test_a_memory_cap_is_named_beside_the_hardware():
    made = receipt(arm("tuned"))
    assert "capped" not in subtitle(made)
    made.config["memory_limit_gib"] = 6.0
    assert "Card A, capped at 6 GiB" in subtitle(made)
