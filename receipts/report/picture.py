"""The ladders of a few receipts as one SVG or PNG picture, for a README or a slide."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ..schema import Receipt
from ..table import RATES, printable
from . import outline
from .figures import rungs

ROLES = {"baseline": "#8793a3", "candidate": "#2166c4", "peer": "#1d9a8a", "unranked": "#d9534f"}
UNMEASURED: dict[str, dict[str, Any]] = {
    "projected": {"facecolor": "none", "edgecolor": "#7d4bc2", "hatch": "///"},
    "reported": {"facecolor": "none", "edgecolor": "#a85d00", "linestyle": "--"},
}
STYLE: Any = {"text.parse_math": False, "font.size": 9, "svg.hashsalt": "gpu-receipts"}


def picture(receipts: Sequence[Receipt], kind: str) -> bytes:
    """`kind` is svg or png. Each receipt has a scale of its own."""
    heights = [0.28 * len(receipt.arms) + 1.0 for receipt in receipts]
    file = io.BytesIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(8.5, min(sum(heights), 200) + 0.3), layout="constrained")
        panels = figure.subplots(len(receipts), squeeze=False, height_ratios=heights)[:, 0]
        roles = {role for axes, receipt in zip(panels, receipts, strict=True) for role in _ladder(axes, receipt)}
        key = [Patch(color=colour, label=role) for role, colour in ROLES.items() if role in roles]
        figure.legend(handles=key, loc="outside lower center", ncols=len(ROLES), frameon=False)
        figure.savefig(file, format=kind, dpi=160, metadata={"Date": None} if kind == "svg" else None)
    return file.getvalue()


def _ladder(axes: Any, receipt: Receipt) -> set[str]:
    """Returns the roles whose colours it used."""
    rows, roles = rungs(receipt), set()
    longest = max((row.value or 0.0 for row in rows), default=0.0) or 1.0
    for at, row in enumerate(rows):
        evidence, role = row.style.split()
        axes.barh(at, row.value or 0, 0.68, **UNMEASURED.get(evidence, {"color": ROLES[role]}))
        roles |= {role} if row.value and evidence == "measured" else set()
        if row.interval:
            axes.plot(row.interval, [at, at], color="#1b2430", marker="|", linewidth=1)
        axes.text(1.02, at, row.label, transform=axes.get_yaxis_transform(), va="center")
    axes.set_yticks(range(len(rows)), [printable(row.name)[:32] for row in rows])
    reach = max([longest, *(row.interval[1] for row in rows if row.interval)])
    axes.set(xlim=(0, min(reach * 1.02, longest * 1.3)), ylim=(max(len(rows), 1) - 0.4, -0.6))
    axes.set_xlabel(f"{RATES[receipt.unit]}, {receipt.evidence}")
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.locator_params(axis="x", nbins=5)
    title = [outline.workload_title(receipt), outline.subtitle(receipt)]
    axes.set_title("\n".join(printable(part)[:90] for part in title), loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    return roles
