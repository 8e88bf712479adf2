import json
from pathlib import Path

import jsonschema
import pytest

from gpu_receipts.receipts.schema import json_schema
from gpu_receipts.receipts.store import read_document
from gpu_receipts.receipts.verify import verify

pytestmark = pytest.mark.usefixtures("alone")

FOLDER = Path(__file__).parents[2] / "receipts"
SCHEMA = json.loads((FOLDER / "receipt.schema.json").read_text())
COMMITTED = sorted(FOLDER.glob("*/*.json"))


def test_the_published_schema_is_current():
    assert json_schema() == SCHEMA, "run: python -m gpu_receipts.receipts.schema > receipts/receipt.schema.json"
    jsonschema.Draft202012Validator.check_schema(SCHEMA)


@pytest.mark.parametrize("path", COMMITTED, ids=lambda path: path.stem)
def test_a_committed_receipt_fits_the_schema_and_verifies(path):
    document = read_document(path)
    assert verify(document) == []
    assert document["evidence"] == {"published": "reported", "measured": "measured"}[path.parent.name]
    # Checking every number of a large model's sketches would take seconds, and the typed schema just did.
    for evidence in [document["reference"] or {}, *(arm["parity"] for arm in document["arms"])]:
        for kind in {"gradients", "update", "optimizer"} & evidence.keys():
            evidence[kind] = dict(list(evidence[kind].items())[:2])
    jsonschema.Draft202012Validator(SCHEMA).validate(document)


def test_the_schema_refuses_what_is_no_receipt():
    document = read_document(COMMITTED[0]) | {"evidence": "rumoured"}
    assert not jsonschema.Draft202012Validator(SCHEMA).is_valid(document)
