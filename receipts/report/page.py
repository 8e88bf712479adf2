"""A report as one HTML page that needs no script and loads nothing."""

from collections.abc import Sequence
from pathlib import Path

from .. import ranking, table
from ..compare import software, workload
from ..schema import Receipt
from . import charts, figures, outline
from .charts import items, tag, text

OPEN_UP_TO = 24  # with more receipts than this, each starts folded


def page(receipts: Sequence[Receipt], left_out: Sequence[tuple[str, str]] = ()) -> str:
    unfolded = len(receipts) <= OPEN_UP_TO
    sections = [
        (name, _sweep(jobs, outline.unfinished(name, receipts))) for name, jobs in outline.sweeps(receipts).items()
    ]
    for group in outline.workloads(receipts):
        sections.append((outline.workload_title(group[0]), "".join(_receipt(one, unfolded) for one in group)))
    links = "".join(f'<li><a href="#s{at}">{text(title)}</a></li>' for at, (title, _) in enumerate(sections, 1))
    contents = f"<details{' open' * unfolded}><summary>Contents</summary><ol>{links}</ol></details>"
    key = "".join(f'<li><i class="{kind}"></i>{tag(kind)} {text(what)}</li>' for kind, what in outline.EVIDENCE.items())
    body = "\n".join(
        f'<section id="s{at}"><h2><span>{at}</span> {text(title)}</h2>{content}</section>'
        for at, (title, content) in enumerate(sections, 1)
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{outline.TITLE}</title>
<style>{Path(__file__).with_name("style.css").read_text(encoding="utf-8")}</style>
</head>
<body>
<header>
<h1>{outline.TITLE}</h1>
<p>{len(receipts):,} receipt{"s" * (len(receipts) != 1)}. {outline.APART}</p>
<ul class="key">{key}</ul>
{items((f"Left out: {line}" for line in outline.left_out(left_out)), "warnings")}
{f"<nav>{contents}</nav>" if len(sections) > 2 else ""}
</header>
<main>{body}</main>
</body>
</html>
"""


def _sweep(jobs: Sequence[Receipt], unfinished: Sequence[str]) -> str:
    parts = [items(unfinished, "warnings"), f'<div class="figures">{figures.of_sweep(jobs)}</div>']
    for one in ranking.rank(jobs):
        if one.entries:
            parts.append(f"<h3>{text(outline.workload_title(one.entries[0].receipt))}</h3>")
            parts += [
                charts.table(ranking.headings(jobs), one.rows(), "ranking"),
                f"<p><b>{text(one.outcome())}</b></p>",
            ]
    return f'<div class="card">{"".join(parts)}</div>'


def _receipt(receipt: Receipt, unfolded: bool) -> str:
    headings, rows = table.columns(receipt), [table.cells(arm) for arm in receipt.arms]
    headings += ["of its precision's peak", "energy"]
    for row, arm in zip(rows, receipt.arms, strict=True):
        row.append(f"{arm.utilization:.1%}" if arm.utilization else "")
        row.append(f"{arm.energy_joules:,.0f} J" if arm.energy_joules else "")
    used = [at for at in range(len(headings)) if any(row[at] for row in rows)]
    facts = {**workload(receipt), **software(receipt), "digest": receipt.digest}
    limits = items(receipt.limits)
    return "".join(
        [
            f'<details class="card"{" open" * unfolded}><summary><b>{text(receipt.id)}</b> {tag(receipt.evidence)}',
            f"<small>{text(outline.subtitle(receipt))}</small></summary>",
            items(table.warnings(receipt), "warnings"),
            f'<div class="figures">{figures.of_receipt(receipt)}</div>',
            charts.table([headings[at] for at in used], ([row[at] for at in used] for row in rows)),
            items(outline.notes(receipt)),
            limits and f"<h3>Limits</h3>{limits}",
            "<details><summary>Workload and software</summary>",
            items((f"{key}: {value}" for key, value in facts.items()), "facts"),
            "</details></details>",
        ]
    )
