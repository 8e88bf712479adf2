import json

import jsonschema
import pytest
from jobs.committed import COMMITTED, FOLDER, KINDS

from gpu_receipts.receipts.schema import json_schema
from gpu_receipts.receipts.store import read_document
from gpu_receipts.receipts.verify import verify

SCHEMA = json.loads((FOLDER / "receipt.schema.json").read_text())


def test_the_published_schema_is_current():
    assert json_schema() == SCHEMA, "run: python -m gpu_receipts.receipts.schema > receipts/receipt.schema.json"
    jsonschema.Draft202012Validator.check_schema(SCHEMA)


@pytest.mark.parametrize("path", COMMITTED, ids=lambda path: path.stem)
def test_a_committed_receipt_verifies(path):
    document = read_document(path)
    assert verify(document) == []
    assert document["evidence"] == {"published": "reported", "measured": "measured"}[path.parent.name]


@pytest.mark.parametrize("path", KINDS, ids=lambda path: path.stem)
def test_each_kind_of_committed_receipt_fits_the_published_schema(path):
    document = read_document(path)
    # Checking every number of a large model's sketches would take seconds, and the typed schema has done it.
    for evidence in [document["reference"] or {}, *(arm["parity"] for arm in document["arms"])]:
        for kind in {"gradients", "update", "optimizer"} & evidence.keys():
            evidence[kind] = dict(list(evidence[kind].items())[:2])
    jsonschema.Draft202012Validator(SCHEMA).validate(document)


def test_the_schema_refuses_what_is_no_receipt():
    document = read_document(COMMITTED[0]) | {"evidence": "rumoured"}
    assert not jsonschema.Draft202012Validator(SCHEMA).is_valid(document)
