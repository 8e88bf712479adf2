"""The committed receipts. Slow checks take one of each kind, so that their time does not grow with the collection."""

import json
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "receipts"
COMMITTED = sorted(FOLDER.glob("*/*.json"))


def _one_of_each_kind():
    """From the smallest up, each receipt that fills a field which no smaller one of its family does."""
    seen = set()
    for path in sorted(COMMITTED, key=lambda path: path.stat().st_size):
        document = json.loads(path.read_bytes())
        parts = [document, *document["arms"], *(arm["details"] for arm in document["arms"])]
        filled = {(document["family"], key) for part in parts for key, value in part.items() if value}
        if filled - seen:
            seen |= filled
            yield path


KINDS = list(_one_of_each_kind())
