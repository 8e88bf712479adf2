"""A report's format follows from the name of its file."""

import os
import textwrap
from collections.abc import Callable
from pathlib import Path

from ..conclusion import of_report
from ..store import ReceiptError
from ..table import RATES, printable
from . import outline
from .collect import Collection
from .markdown import document
from .sheet import sheet

MAX_IN_A_PICTURE = 12


def writer(out: str) -> Callable[[Collection], bytes]:
    """Raises ReceiptError for a name that says no format, before any receipt is read."""
    kind = Path(out).suffix.lower()[1:]
    formats: dict[str, Callable[[Collection], bytes]] = {
        "html": _page,
        "md": lambda found: document(found.receipts, found.left_out).encode(),
        "csv": lambda found: sheet(found.receipts).encode(),
        "svg": lambda found: _picture(found, "svg"),
        "png": lambda found: _picture(found, "png"),
    }
    if kind not in formats:
        raise ReceiptError(f"--out: expected a name that ends in .{', .'.join(formats)}, found {out}")
    return formats[kind]


def write(out: str, content: bytes) -> None:
    path = Path(os.path.expanduser(out))  # noqa: PTH111 (Path.expanduser raises on ~name.html)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise ReceiptError(f"--out: cannot write {out}: {error.strerror}") from None


def _page(found: Collection) -> bytes:
    from .page import page  # Matplotlib takes most of a second to import

    return page(found.receipts, found.left_out).encode()


def _picture(found: Collection, kind: str) -> bytes:
    if len(found.receipts) > MAX_IN_A_PICTURE:
        raise ReceiptError(f"a picture holds up to {MAX_IN_A_PICTURE} receipts, found {len(found.receipts)}; use .html")
    from .curves import curves
    from .figures import keys_of, ladder
    from .render import picture

    keys = keys_of(found.receipts)
    charts = []
    for receipt in found.receipts:
        charts.append(chart := ladder(receipt, keys))
        lines = (printable(line(receipt)) for line in (outline.workload_title, outline.subtitle))
        chart.title = "\n".join(textwrap.shorten(line, 110, placeholder=" …") for line in lines)
        chart.x_title = f"{'seconds to the target' if receipt.study else RATES[receipt.unit]}, {receipt.evidence}"
        charts += [one for one in curves(receipt, receipt.study, keys) if one.rows] if receipt.study else []
    headline = [line for sentence in of_report(found.receipts) for line in textwrap.wrap(printable(sentence), 100)[:4]]
    return picture(charts, kind, headline)
