"""A report as one HTML page that needs no script and loads nothing."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from .. import compare, conclusion, ranking, table
from ..schema import Receipt
from . import figures, outline
from .charts import PALETTE, Chart
from .collect import in_processes
from .render import inline

# A chart costs as much as verifying three or four receipts, so a page that has many to verify draws few.
MAX_CHARTS, MANY_RECEIPTS, MAX_CHARTS_OF_MANY = 240, 250, 12
CHARTS_FOR_A_PROCESS = 12
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=lambda value: value if hasattr(value, "__html__") else table.printable(value),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals |= {"compare": compare, "outline": outline, "ranking": ranking, "table": table, "palette": PALETTE}
TEMPLATES.globals["conclusion"] = conclusion


def page(receipts: Sequence[Receipt], left_out: Sequence[tuple[str, str]] = ()) -> str:
    """Sweeps and receipts have their charts, from the top of the page, until the budget of charts is spent."""
    sweeps, workloads = outline.sweeps(receipts), outline.workloads(receipts)
    entries: list[Receipt | list[Receipt]] = [*sweeps.values(), *(one for group in workloads for one in group)]
    budget, charts, places = MAX_CHARTS if len(receipts) <= MANY_RECEIPTS else MAX_CHARTS_OF_MANY, list[Chart](), {}
    keys = figures.keys_of(receipts)
    for entry in entries:
        if (first := len(charts)) < budget:
            charts += figures.of_receipt(entry, keys) if isinstance(entry, Receipt) else figures.of_sweep(entry, keys)
            places[id(entry)] = slice(first, len(charts))
    drawn = list(zip(charts, in_processes(inline, CHARTS_FOR_A_PROCESS, charts, range(len(charts))), strict=True))
    return TEMPLATES.get_template("page.html").render(
        {"receipts": receipts, "left_out": left_out, "sweeps": sweeps, "workloads": workloads, "arm_table": _arms},
        titles=[*sweeps, *(outline.workload_title(group[0]) for group in workloads)],
        charts_of=lambda entry: drawn[places[id(entry)]] if id(entry) in places else None,
        undrawn=len(entries) - len(places),
    )


def _arms(receipt: Receipt) -> list[list[str]]:
    """The headings, and then a row for each arm. A column that no arm fills is left out."""
    rows = [[*table.columns(receipt), "of its precision's peak", "energy"]]
    for arm in receipt.arms:
        peak = f"{arm.utilization:.1%}" if arm.utilization else ""
        rows.append([*table.cells(arm), peak, f"{arm.energy_joules:,.0f} J" if arm.energy_joules else ""])
    used = [at for at in range(len(rows[0])) if any(row[at] for row in rows[1:])]
    return [[row[at] for at in used] for row in rows]
