"""A report in Markdown."""

import re
from collections.abc import Iterable, Sequence

from .. import ranking, table
from ..schema import Receipt
from . import outline

MARKUP = re.compile(r"[\\`*_\[\]|#!]|(?<=www)\.|:(?=//)|^[-+]|(?<=\d)[.)](?= )")


def document(receipts: Sequence[Receipt], left_out: Sequence[tuple[str, str]] = ()) -> str:
    key = " ".join(f"**{kind}**: {meaning}." for kind, meaning in outline.EVIDENCE.items())
    blocks = [f"# {outline.TITLE}", f"{key} {outline.APART}", _list(outline.left_out(left_out), "**Left out:** ")]
    for name, jobs in outline.sweeps(receipts).items():
        blocks += [f"## {text(name)}", _list(outline.unfinished(name, receipts), "**Warning:** ")]
        for one in ranking.rank(jobs):
            blocks.append(f"### {text(outline.workload_title(one.entries[0].receipt))}" if one.entries else "")
            blocks += [_table(ranking.headings(jobs), one.rows()), text(one.outcome())]
    for group in outline.workloads(receipts):
        blocks.append(f"## {text(outline.workload_title(group[0]))}")
        for receipt in group:
            blocks += [
                f"### {text(receipt.id)}",
                f"**{receipt.evidence}**: {text(outline.subtitle(receipt))}",
                arm_table(receipt),
                _list(outline.notes(receipt)),
                _list(table.warnings(receipt), "**Warning:** "),
                _list(receipt.limits, "Limit: "),
            ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def arm_table(receipt: Receipt) -> str:
    rows = ([*table.cells(arm), receipt.evidence if arm.rate else ""] for arm in receipt.arms)
    return _table([*table.columns(receipt), "evidence"], rows)


def text(value: object) -> str:
    """With all that could become markup, a link or a table's cell escaped."""
    escaped = MARKUP.sub(r"\\\g<0>", table.printable(value).strip())
    return re.sub(r"[&<>~$@]", lambda found: {"<": "&lt;", ">": "&gt;"}.get(found[0], f"&#{ord(found[0])};"), escaped)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [map(text, headings), ["---"] * len(headings), *(map(text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _list(items: Iterable[str], lead: str = "") -> str:
    return "\n".join(f"- {lead}{text(item)}" for item in items)
